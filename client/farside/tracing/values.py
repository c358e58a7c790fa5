"""The handles that stand for values while a function is traced, and what is said when one is misused."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from farside.core.call_site import current_site
from farside.core.dtypes import Array
from farside.core.errors import DTypeError, FailedPreconditionError, FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.runtime import Call, DebugInfo, Device, Handle, VirtualDevice

if TYPE_CHECKING:
    from farside.tracing.trace import Trace

# The traces in progress in this thread, innermost first.
OPEN: ContextVar[tuple[Trace, ...]] = ContextVar("farside.traces", default=())

# Wherever the program will be called. It has no name.
ANYWHERE = Device("")


class _Nowhere(VirtualDevice):
    """The device of a traced value outside its trace. It is handed every op on one, and refuses."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        raise next(x for x in call.inputs if isinstance(x, TracedHandle) and x.device is self).escaped()


_NOWHERE = _Nowhere("")


class TracedHandle(Handle):
    __slots__ = ("_device", "_literal", "call_site", "trace", "value")

    trace: Trace

    def __init__(self, trace: Trace, value: int, spec: TensorSpec, device: Device, literal: bool, site: str) -> None:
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
