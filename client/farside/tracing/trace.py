"""A trace: the last interceptor of its scope, which writes each op into a program instead of running it."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from farside.array_api.variable import Variable
from farside.core.assigned import assigned
from farside.core.call_site import current_site
from farside.core.dtypes import FLOATING, Array
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.graph.ops import CUSTOM_GRADIENT, ITERATION
from farside.graph.passes import without_dead_nodes
from farside.graph.program import Node, Program
from farside.ops.binding import bind
from farside.ops.state import TO_DEVICE
from farside.ops.table import infer_outputs
from farside.ops.variables import CREATE, READS, UPDATES
from farside.runtime import (
    LOCAL,
    SCOPE,
    Call,
    Device,
    Handle,
    Interceptor,
    LocalHandle,
    RemoteDevice,
    VirtualDevice,
    check_copy,
    check_in_place,
    chosen_device,
    default_device,
    mixed_contexts,
)
from farside.tracing.values import ANYWHERE, OPEN, TracedHandle

# A larger array is an input, which a worker keeps a copy of, and a larger result is computed when the program runs.
_MAX_CONSTANT_BYTES = 16 << 10
_UNKNOWN_BYTES = 1 << 60  # an unknown dimension is usually the batch, so ops go to it

# The line that first traced the op which is being replayed.
REPLAYED_SITE: ContextVar[str] = ContextVar("farside.replayed_site", default="")


class _Snapshot(LocalHandle):
    """The present value of a tensor that shares an array's memory. To a tape it is still that tensor."""

    __slots__ = ("identity",)

    def __init__(self, original: LocalHandle) -> None:
        super().__init__(original.read())
        self.identity = original


class Trace(Interceptor):
    def __init__(self, name: str, default: Device | None = None) -> None:
        """`default` is where an op with no tensor input goes, if not where it would outside a trace."""
        self.name = name
        self.default: Device | None = default or next((trace.default for trace in OPEN.get()), None)
        self._stream_token = object()  # marks the random streams that are made in it
        self.specs: dict[int, TensorSpec] = {}
        self.constants: dict[int, Array] = {}
        self.nodes: list[Node] = []
        self.arguments: list[int] = []
        # The inputs that follow the arguments. Each is a handle, or a random stream whose next draw it is.
        self.captures: dict[int, Any] = {}
        self.variables: set[int] = set()
        self.mentioned: set[Handle] = set()  # the variables from outside that it uses, even if that use is dropped
        self.written: dict[int, Variable] = {}
        self.crosses = False  # some op takes values onto or off a virtual device
        self._beside: Sequence[Trace] = ()
        self._captured: dict[Handle, int] = {}
        self._own_draws: dict[int, tuple[weakref.ref[Any], int]] = {}

    def recording(self, *, beside: Sequence[Trace] = (), **scope: Any) -> assigned:
        """No enclosing tape sees the ops. Values of the traces `beside` can be captured, though those are over."""
        self._beside = beside
        return assigned({OPEN: (self, *beside, *OPEN.get()), SCOPE: SCOPE.get().replace(interceptors=(self,), **scope)})

    def argument(self, spec: TensorSpec, device: Device, *, literal: bool = False) -> TracedHandle:
        handle = self._handle(spec, device, current_site(), literal)
        self.arguments.append(handle.value)
        return handle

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
        if any(spec.nbytes is None or spec.nbytes > _MAX_CONSTANT_BYTES for spec in results):
            return None
        kernel = bind(op, [self.specs[value] for value in inputs], call.attrs, results, multiple)
        # An op that fails is left in the program, to fail when and if it runs.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            arrays = kernel(*[self.constants[value] for value in inputs])
            return arrays if multiple else [arrays]
        return None

    def value_of(self, handle: Handle) -> int:
        """The number of a value, which is captured if it comes from outside."""
        if isinstance(handle, TracedHandle):
            if handle.trace is self:
                return handle.value
            if not handle.live:
                raise handle.escaped()
            # A tape in the enclosing trace may follow a floating-point constant, and then has to see it go in.
            constant = handle.trace.constants.get(handle.value)
            if constant is not None and (handle.spec.dtype not in FLOATING or handle.trace in self._beside):
                return self._constant(constant, handle.spec)
        elif isinstance(handle, LocalHandle) and handle.literal and handle.array.nbytes <= _MAX_CONSTANT_BYTES:
            return self._constant(handle.array.copy(), handle.spec)
        return self.capture(handle)

    def capture(self, handle: Handle) -> int:
        if (value := self._captured.get(handle)) is None:
            value = self._captured[handle] = self._number(handle.known_spec())
            self.captures[value] = self._frozen(handle)
        return value

    def _frozen(self, handle: Handle) -> Handle:
        if isinstance(handle, LocalHandle) and (handle.shared or handle.literal):
            return _Snapshot(handle) if handle.shared else LocalHandle(handle.read())
        return handle

    def _constant(self, array: Array, spec: TensorSpec) -> int:
        value = self._number(spec)
        self.constants[value] = array
        return value

    def _number(self, spec: TensorSpec) -> int:
        self.specs[len(self.specs)] = spec
        return len(self.specs) - 1

    def _handle(self, spec: TensorSpec, device: Device, site: str, literal: bool = False) -> TracedHandle:
        return TracedHandle(self, self._number(spec), spec, device, literal, site)

    def _owns(self, handle: Handle) -> bool:
        return isinstance(handle, TracedHandle) and handle.trace is self

    # Placement

    def place(self, call: Call) -> Device:
        """Where the op would run outside a trace."""
        contexts = [device.context for handle in call.inputs if isinstance(device := handle.device, RemoteDevice)]
        for other in contexts:
            if other is not contexts[0]:
                raise mixed_contexts(contexts[0], other)
        chosen = chosen_device(call, SCOPE.get(), contexts[0] if contexts else None)
        return chosen or self._by_inputs([handle for handle in call.inputs if not handle.literal])

    def _by_inputs(self, inputs: Sequence[Handle]) -> Device:
        held: dict[Device, int] = {}
        for handle in inputs:
            device, nbytes = handle.device, handle.spec.nbytes
            if isinstance(device, VirtualDevice):
                return device
            if not device.is_local:
                held[device] = held.get(device, 0) + (_UNKNOWN_BYTES if nbytes is None else nbytes)
        return max(held, key=held.__getitem__) if held else LOCAL if inputs else self.default or default_device()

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
        if isinstance(device, VirtualDevice) and (
            homes := device._output_devices(dataclasses.replace(call, device=device))
        ):
            self.crosses = True
            return device, homes
        return device, [device] * count

    # What other parts of the library ask of a trace that is in their scope

    def _note_variables(self, variables: Iterable[Handle]) -> None:
        """Note that the traced code uses these variables, which matters if one is later an argument too."""
        for trace in OPEN.get():
            variables = [variable for variable in variables if not trace._owns(variable)]
            trace.mentioned.update(variables)

    def _next_draw(self, stream: Any) -> Handle:
        """The number of a random stream's next draw, which is taken anew for each call."""
        handle = self._handle(ITERATION, LOCAL, current_site(), literal=True)
        if stream._made_in is self._stream_token:
            self._own_draws[handle.value] = (weakref.ref(stream), stream._advance())
        else:
            self.captures[handle.value] = stream
        return handle

    def _attach_gradient(
        self, name: str, backward: Callable[..., Any], values: list[Handle], inputs: list[Handle], others: list[Handle]
    ) -> Sequence[Handle]:
        from farside.tracing.bodies import attach_gradient  # which traces `backward`, and so needs this module

        return attach_gradient(name, backward, values, inputs, others)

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


def current_trace() -> Trace | None:
    """The trace that an op issued now would end up in."""
    interceptors = SCOPE.get().interceptors
    return interceptors[-1] if interceptors and isinstance(interceptors[-1], Trace) else None


def draw_number(stream: Any) -> Handle:
    """Advance a random stream by one draw."""
    number = stream._next_key(None)[1]
    return number if isinstance(number, Handle) else LocalHandle(np.array(number, ITERATION.dtype), literal=True)
