"""Tracing code that becomes an attribute of one op: a branch, a loop's body, or a custom gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from farside.array_api.tensor import wrap
from farside.core.errors import InvalidArgumentError
from farside.graph.ops import CUSTOM_GRADIENT
from farside.graph.program import Program, encode
from farside.ops.collectives import COMPONENT_INDEX
from farside.ops.state import TO_DEVICE
from farside.ops.table import OPS
from farside.ops.variables import READ, READS
from farside.runtime import SCOPE, Call, Device, Handle, VirtualDevice, apply, dispatch_call, resolve_device, within
from farside.tracing.trace import Trace, current_trace, draw_number
from farside.tracing.values import ANYWHERE

_STRIDE = 0x5851F42D4C957F2D  # odd, so that different draws of a stream start their iterations far apart


class Body(Trace):
    """A trace whose ops all run on one device, which is chosen afterwards unless it is virtual."""

    def __init__(self, name: str, near: Sequence[Device]) -> None:
        self._outer = SCOPE.get()
        devices = (self._outer.device, *near)
        self.device = next((device for device in devices if isinstance(device, VirtualDevice)), ANYWHERE)
        super().__init__(name, self.device)
        self.demanded: set[Device] = set()  # the devices that its code names
        self.iteration: Handle | None = None

    def tracing(self) -> Any:
        return self.recording(device=self.device if self.device is not ANYWHERE else None)

    def finish(self, results: Sequence[Handle]) -> Program:
        self.iteration = None  # It refers back to this, and a cycle would keep captured tensors alive.
        return super().finish(results)

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        if call.op is not COMPONENT_INDEX:
            return super()._intercept(call)
        # Asked for outside, it does not count as a collective, so the components are free to take different paths.
        call = dataclasses.replace(call, device=call.device or SCOPE.get().device or self.device)
        with within(self._outer):
            return dispatch_call(call)

    def place(self, call: Call) -> Device:
        return self.device

    def _placed(self, call: Call, count: int) -> tuple[Device, Sequence[Device]]:
        named = SCOPE.get().device
        if named is not self.device:  # Gradient rules and replays, which work in that scope, name devices in passing.
            if call.op is TO_DEVICE and call.device is not None:
                named = resolve_device(call.device)
            if named is not None and named is not ANYWHERE:
                self.demanded.add(named)
        ask = self.device._output_devices if isinstance(self.device, VirtualDevice) and not call.op.pinned else None
        if ask and ask(dataclasses.replace(call, device=self.device, target=None)):
            raise InvalidArgumentError(f"{self.name} runs on one device, so do this before or after it")
        return self.device, [self.device] * count

    def _frozen(self, handle: Handle) -> Handle:
        return handle  # The op is issued at once.

    def _next_draw(self, stream: Any) -> Handle:
        with within(self._outer):
            number = draw_number(stream)
        draw = self._handle(number.spec, self.device, "")
        self.captures[draw.value], self._captured[number] = number, draw.value
        if self.iteration is None:
            return draw
        return apply(OPS["add"], (apply(OPS["multiply"], (draw, _STRIDE), {})[0], self.iteration), {})[0]


def joined(bodies: Sequence[Body], programs: Sequence[Program]) -> tuple[list[Handle], list[Program]]:
    """All that any of the bodies has captured, and their programs made to take that after their arguments."""
    captures = list(dict.fromkeys(handle for body in bodies for handle in body.captures.values()))
    return captures, [
        program.replace(inputs=[*body.arguments, *map(body.capture, captures)])
        for body, program in zip(bodies, programs, strict=True)
    ]


def only_read(program: Program, position: int) -> bool:
    variable = program.inputs[position]
    return all(node.op in READS for node in program.nodes if variable in node.inputs)


def with_snapshot(program: Program, position: int) -> Program:
    """The program that takes a value in place of a variable which it only reads."""
    variable, nodes = program.inputs[position], list(program.nodes)
    for number, node in enumerate(nodes):
        if variable in node.inputs:
            attrs = dict(node.attrs)
            nodes[number] = dataclasses.replace(
                node, op=TO_DEVICE if node.op is READ else OPS[attrs.pop("op")], attrs=attrs
            )
    return program.replace(nodes=nodes, variables=program.variables - {variable})


def attach_gradient(
    name: str, backward: Callable[..., Any], values: list[Handle], inputs: list[Handle], outsiders: list[Handle]
) -> Sequence[Handle]:
    """`custom_gradient` inside a trace. The gradient function is traced now, while the values that it uses exist."""
    body = Body(f"the gradient function of {name}", [value.device for value in values])
    with body.tracing():
        gradients = backward(*[wrap(body.argument(value.spec, body.device)) for value in values])
        program = body.finish([gradient._handle() for gradient in gradients if gradient is not None])
    inputs_of_op = [*values, *inputs, *outsiders, *body.captures.values()]
    variables = []
    for n in range(-len(body.captures), 0):
        if program.inputs[n] in program.variables:
            if isinstance(current_trace(), Body) and only_read(program, n):  # The variable may be on another device.
                (inputs_of_op[n],) = dispatch_call(Call(READ, (inputs_of_op[n],), {}))
                program = with_snapshot(program, n)
            else:
                variables.append(len(inputs_of_op) + n)
    attrs = {
        "variables": tuple(variables),
        "name": name,
        "results": len(values),
        "gives": tuple([gradient is not None for gradient in gradients]),
        "outsiders": len(outsiders),
        "backward": encode(program),
    }
    return dispatch_call(Call(CUSTOM_GRADIENT, tuple(inputs_of_op), attrs))
