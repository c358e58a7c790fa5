"""A trace: the last interceptor of its scope, which writes each op into a program instead of running it."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from farside.array_api.tensor import wrap
from farside.array_api.variable import Variable
from farside.core.assigned import assigned
from farside.core.call_site import current_site
from farside.core.errors import FailedPreconditionError, FarsideError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.graph.ops import CUSTOM_GRADIENT, ITERATION
from farside.graph.passes import without_dead_nodes
from farside.graph.program import Node, Program, encode
from farside.ops.binding import bind
from farside.ops.collectives import COMPONENT_INDEX
from farside.ops.state import TO_DEVICE
from farside.ops.table import OPS, infer_outputs
from farside.ops.variables import CREATE, READ, READS, UPDATES
from farside.runtime import (
    LOCAL,
    SCOPE,
    Call,
    Device,
    Handle,
    LocalHandle,
    RemoteDevice,
    VirtualDevice,
    apply,
    check_copy,
    check_in_place,
    dispatch_call,
    place_traced,
    resolve_device,
    within,
)
from farside.tracing.snapshots import only_read, with_snapshot
from farside.tracing.values import ANYWHERE, MAX_CONSTANT_BYTES, OPEN, Values

_STRIDE = 0x5851F42D4C957F2D  # odd, so that different draws of a stream start their iterations far apart

# The line that first traced the op which is being replayed.
REPLAYED_SITE: ContextVar[str] = ContextVar("farside.replayed_site", default="")


class Trace(Values):
    def __init__(self, name: str, default: Device | None = None) -> None:
        super().__init__(name, default)
        self._stream_token = object()
        self.nodes: list[Node] = []
        self.variables: set[int] = set()
        self.written: dict[int, Variable] = {}
        self.crosses = False  # some op takes values onto or off a virtual device
        self._own_draws: dict[int, tuple[weakref.ref[Any], int]] = {}

    def recording(self, *, beside: Sequence[Trace] = (), **scope: Any) -> assigned:
        """No enclosing tape sees the ops. Values of the traces `beside` can be captured, though those are over."""
        self._beside = beside
        return assigned({OPEN: (self, *beside, *OPEN.get()), SCOPE: SCOPE.get().replace(interceptors=(self,), **scope)})

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        site = REPLAYED_SITE.get() or current_site()
        try:
            return self._add(call, site)
        except FarsideError as error:
            error.op, error.call_site = error.op or call.op.name, error.call_site or site
            raise

    def _add(self, call: Call, site: str) -> tuple[Handle, ...]:
        op = call.op
        inputs = tuple([self.value_of(handle) for handle in call.inputs])
        if op is CREATE:
            raise FailedPreconditionError(
                f"{self.name} is traced once and called many times, so it cannot make a variable; "
                "make the variable outside, and use it here or pass it in"
            )
        specs = [self.specs[value] for value in inputs]
        results, multiple = infer_outputs(op, specs, call.attrs)
        if call.target is not None:
            if not self._owns(call.inputs[0]):
                raise FailedPreconditionError(
                    f"{self.name} changes in place a tensor from outside, and those are frozen when it is traced; "
                    "make that tensor a Variable, or return the new value"
                )
            check_in_place(call, results)
        device, homes = self._placed(call, len(results))
        outputs = tuple([self._handle(spec, home, site) for spec, home in zip(results, homes, strict=True)])
        values = [handle.value for handle in outputs]
        if not isinstance(device, VirtualDevice) and (folded := self._folded(call, inputs, results, multiple)):
            self.constants.update(zip(values, folded, strict=True))
            return outputs
        positions = (0,) if op in READS or op in UPDATES else call.attrs.get("variables", ()) if op.stateful else ()
        self.variables.update(inputs[position] for position in positions)
        self._note_variables([call.inputs[position] for position in positions])
        writes = {self.value_of(variable._resource): variable for variable in call.writes}
        self.written.update(writes)
        self.nodes.append(Node(op, inputs, dict(call.attrs), values, site, device, tuple(writes)))
        return outputs

    def _folded(self, call: Call, inputs: Sequence[int], results: Sequence[TensorSpec], multiple: bool) -> Any:
        op = call.op
        if op.stateful or op.version or not all(value in self.constants for value in inputs):
            return None
        if any(spec.nbytes is None or spec.nbytes > MAX_CONSTANT_BYTES for spec in results):
            return None
        kernel = bind(op, [self.specs[value] for value in inputs], call.attrs, results, multiple)
        # An op that fails is left in the program, to fail when and if it runs.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            arrays = kernel(*[self.constants[value] for value in inputs])
            return arrays if multiple else [arrays]
        return None

    # Placement

    def place(self, call: Call) -> Device:
        """Where the op would run outside a trace."""
        return place_traced(call, SCOPE.get(), self.default)

    def _placed(self, call: Call, count: int) -> tuple[Device, Sequence[Device]]:
        """The device of an op, and those of its outputs."""
        if call.op is CUSTOM_GRADIENT:
            return call.inputs[0].device, [handle.device for handle in call.inputs[:count]]
        device = self.place(call)
        for handle in call.inputs:
            source = handle.device
            if isinstance(source, VirtualDevice):
                self.crosses = self.crosses or source is not device
            elif source is not device and ANYWHERE not in (source, device) and not isinstance(device, VirtualDevice):
                remote = device if isinstance(device, RemoteDevice) else source
                assert isinstance(remote, RemoteDevice)
                check_copy(call, handle, device, SCOPE.get(), remote.context)
        if homes := _crossing(call, device):
            self.crosses = True
            return device, homes
        return device, [device] * count

    # Work that is not an op

    def _next_draw(self, stream: Any) -> Handle:
        """The draw's number is an input of the program, so that each call draws afresh."""
        handle = self._handle(ITERATION, LOCAL, current_site(), literal=True)
        if stream._made_in is self._stream_token:
            self._own_draws[handle.value] = (weakref.ref(stream), stream._advance())
        else:
            self.captures[handle.value] = stream
        return handle

    def _attach_gradient(
        self, name: str, backward: Callable[..., Any], values: list[Handle], inputs: list[Handle], others: list[Handle]
    ) -> Sequence[Handle]:
        """The gradient function is traced now, while the values that it uses exist."""
        body = Body(f"the gradient function of {name}", [value.device for value in values])
        with body.tracing():
            gradients = backward(*[wrap(body.argument(value.spec, body.device)) for value in values])
            program = body.finish([gradient._handle() for gradient in gradients if gradient is not None])
        inputs_of_op = [*values, *inputs, *others, *body.captures.values()]
        variables = []
        for n in range(-len(body.captures), 0):
            if program.inputs[n] in program.variables:
                if isinstance(self, Body) and only_read(program, n):  # The variable may be on another device.
                    (inputs_of_op[n],) = dispatch_call(Call(READ, (inputs_of_op[n],), {}))
                    program = with_snapshot(program, n)
                else:
                    variables.append(len(inputs_of_op) + n)
        attrs = {
            "variables": tuple(variables),
            "name": name,
            "results": len(values),
            "gives": tuple([gradient is not None for gradient in gradients]),
            "outsiders": len(others),
            "backward": encode(program),
        }
        return dispatch_call(Call(CUSTOM_GRADIENT, tuple(inputs_of_op), attrs))

    def finish(self, results: Sequence[Handle]) -> Program:
        """The program that gives these results. Call it while recording, once the function has returned."""
        for value, (reference, number) in self._own_draws.items():
            if (stream := reference()) is None:  # Each call would have made the stream afresh from its seed.
                self.constants[value] = np.array(number, ITERATION.dtype)
            else:
                self.captures[value] = stream
        outputs = [self.value_of(handle) for handle in results]
        made = {value for node in self.nodes if node.op is not CUSTOM_GRADIENT for value in node.outputs}
        for position, handle in enumerate(results):
            if outputs[position] not in made:  # It needs an op, to be a tensor of its own on its device.
                value = self._number(self.specs[outputs[position]])
                self.nodes.append(Node(TO_DEVICE, (outputs[position],), {}, (value,), current_site(), handle.device))
                outputs[position] = value
        inputs = [*self.arguments, *self.captures]
        return without_dead_nodes(
            Program(inputs, self.constants, self.nodes, outputs, self.specs, frozenset(self.variables))
        )


class Body(Trace):
    """A trace of code that becomes an attribute of one op: a branch, a loop's body, or a custom gradient.

    Its ops all run on one device, which is chosen afterwards unless it is virtual.
    """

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
        if not call.op.pinned and _crossing(dataclasses.replace(call, target=None), self.device):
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


def _crossing(call: Call, device: Device) -> Sequence[Device] | None:
    """The devices of an op's outputs, if it takes values onto or off the virtual device that it is placed on."""
    if not isinstance(device, VirtualDevice):
        return None
    return device._output_devices(dataclasses.replace(call, device=device))


def current_trace() -> Trace | None:
    """The trace that an op issued now would end up in."""
    last = SCOPE.get().last_interceptor()
    return last if isinstance(last, Trace) else None


def draw_number(stream: Any) -> Handle:
    """Advance a random stream by one draw."""
    number = stream._next_key(None)[1]
    return number if isinstance(number, Handle) else LocalHandle(np.array(number, ITERATION.dtype), literal=True)
