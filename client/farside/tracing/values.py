"""The numbered values of a trace, the handles that stand for them, and what is said when one is misused."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from farside.core.call_site import current_site
from farside.core.dtypes import FLOATING, Array
from farside.core.errors import DTypeError, FailedPreconditionError, FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.runtime import Call, DebugInfo, Device, Handle, Interceptor, LocalHandle, VirtualDevice, identity_of

# A larger array is an input, which a worker keeps a copy of, and a larger result is computed when the program runs.
MAX_CONSTANT_BYTES = 16 << 10

# The traces in progress in this thread, innermost first.
OPEN: ContextVar[tuple[Values, ...]] = ContextVar("farside.traces", default=())

# Wherever the program will be called. It has no name.
ANYWHERE = Device("")


class _Nowhere(VirtualDevice):
    """The device of a traced value outside its trace. It is handed every op on one, and refuses."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        raise next(x for x in call.inputs if isinstance(x, TracedHandle) and x.device is self).escaped()


_NOWHERE = _Nowhere("")


class TracedHandle(Handle):
    __slots__ = ("_device", "_literal", "call_site", "trace", "value")

    trace: Values

    def __init__(self, trace: Values, value: int, spec: TensorSpec, device: Device, literal: bool, site: str) -> None:
        self.spec = spec
        self.copies = None
        self.trace = trace
        self.value = value
        self.call_site = site
        self._device = device
        self._literal = literal

    @property
    def live(self) -> bool:
        return self.trace in OPEN.get()

    @property
    def device(self) -> Device:
        return self._device if self.live else _NOWHERE

    @property
    def literal(self) -> bool:  # type: ignore[override]
        return self._literal and self.live

    def read(self, timeout: float | None = None) -> Array:
        if not self.live:
            raise self.escaped()
        if (constant := self.trace.constants.get(self.value)) is not None:
            return constant.copy()
        raise DTypeError(
            f"this tensor has no value while {self.trace.name} is being traced, so Python cannot branch on it, loop on "
            "it or convert it; write farside.cond or farside.where for `if` and farside.while_loop for `while`, "
            "or return the tensor and read it outside",
            call_site=current_site(),
        )

    def share(self) -> Array:
        return self.read()

    def wait(self, timeout: float | None = None) -> None:
        self.read()

    def debug_info(self) -> DebugInfo:
        return DebugInfo("pending", self.spec.nbytes, self._device.name)

    def escaped(self) -> FarsideError:
        return FailedPreconditionError(
            f"this tensor was made at {self.call_site} while {self.trace.name} was traced, and has escaped from it; "
            "it has no value outside, so return it from the function, or assign it to a Variable",
            call_site=current_site(),
        )


class _FrozenCopy(LocalHandle):
    """The present value of a tensor that shares an array's memory. To a tape it is still that tensor."""

    __slots__ = ("identity",)

    def __init__(self, original: LocalHandle) -> None:
        super().__init__(original.read())
        self.identity = original


class TapedInputs(NamedTuple):
    """The inputs of a program that a tape inside it watched or was asked about.

    The tape took each input for a different tensor, so its gradients are wrong for a call in which one of these is
    also another input. Outside values are held by `identity_of`, and count even if their ops were dropped.
    """

    positions: Sequence[int]  # among the arguments
    outside: frozenset[Hashable]
    captured: frozenset[Hashable]  # every floating-point value that was captured, taped or not

    def repeated_in(self, arguments: Sequence[Handle]) -> bool:
        given = list(map(identity_of, arguments))
        return not self.outside.isdisjoint(given) or any(
            given[n] in self.captured or given.count(given[n]) > 1 for n in self.positions
        )

    def pass_on(self, arguments: Sequence[Handle]) -> None:
        """Tell the open traces of a call inside them, since their own arguments may repeat these inputs later."""
        taped = [identity_of(arguments[n]) for n in self.positions]
        _note_taped({*taped, *self.outside}, self.captured | _floating(arguments))


def _floating(handles: Iterable[Handle]) -> frozenset[Hashable]:
    return frozenset([identity_of(x) for x in handles if x.spec.dtype in FLOATING and not x.literal])


def _note_taped(taped: set[Hashable], others: frozenset[Hashable]) -> None:
    for trace in OPEN.get():
        own = {x for x in taped | others if isinstance(x, TracedHandle) and x.trace is trace}
        trace._taped.update(x.value for x in own if x in taped)
        taped, others = taped - own, others - own
        trace._taped_outside |= taped
        trace._used_outside |= others


class Values(Interceptor):
    """The part of a trace that numbers its values: arguments, constants, captures and the outputs of ops."""

    def __init__(self, name: str, default: Device | None) -> None:
        """`default` is where an op with no tensor input goes, if not where it would outside a trace."""
        self.name = name
        self.default: Device | None = default or next((trace.default for trace in OPEN.get()), None)
        self.specs: dict[int, TensorSpec] = {}
        self.constants: dict[int, Array] = {}
        self.arguments: list[int] = []
        # The inputs that follow the arguments. Each is a handle, or a random stream whose next draw it is.
        self.captures: dict[int, Any] = {}
        self.mentioned: set[Handle] = set()  # the variables from outside that it uses, even if that use is dropped
        # What its tapes watch or are asked about: its own values by number, and others by identity.
        self._taped: set[int] = set()
        self._taped_outside: set[Hashable] = set()
        self._used_outside: set[Hashable] = set()  # the other inputs of the functions with tapes that it calls
        self._beside: Sequence[Values] = ()
        self._captured: dict[Handle, int] = {}

    def argument(self, spec: TensorSpec, device: Device, *, literal: bool = False) -> TracedHandle:
        handle = self._handle(spec, device, current_site(), literal)
        self.arguments.append(handle.value)
        return handle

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
        elif isinstance(handle, LocalHandle) and handle.literal and handle.array.nbytes <= MAX_CONSTANT_BYTES:
            return self._constant(handle.array.copy(), handle.spec)
        return self.capture(handle)

    def capture(self, handle: Handle) -> int:
        if (value := self._captured.get(handle)) is None:
            value = self._captured[handle] = self._number(handle.known_spec())
            self.captures[value] = self._frozen(handle)
        return value

    def _frozen(self, handle: Handle) -> Handle:
        if isinstance(handle, LocalHandle) and (handle.shared or handle.literal) and not handle.lasting:
            return _FrozenCopy(handle) if handle.shared else LocalHandle(handle.read())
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
        return handle.trace is self

    def _note_variables(self, variables: Iterable[Handle]) -> None:
        """Each open trace notes those from outside it, since a later call may pass one as an argument too."""
        for trace in OPEN.get():
            variables = [variable for variable in variables if not trace._owns(variable)]
            trace.mentioned.update(variables)

    def _note_differentiated(self, identities: Iterable[Hashable]) -> None:
        _note_taped(set(identities), frozenset())

    def taped_inputs(self) -> TapedInputs | None:
        positions = [n for n, value in enumerate(self.arguments) if value in self._taped]
        if not positions and not self._taped_outside:
            return None
        return TapedInputs(positions, frozenset(self._taped_outside), _floating(self._captured) | self._used_outside)
