"""One op on its way through dispatch, and the protocol for stepping into that path."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from farside.ops.table import Attrs, Op
    from farside.runtime.devices import DeviceLike
    from farside.runtime.handles import Handle, Operand


@dataclass(slots=True, eq=False)
class Call:
    op: Op
    inputs: tuple[Handle, ...]
    attrs: Attrs
    device: DeviceLike | None = None
    # The variables that the op changes. The report of `clear_error` names them if it does not run.
    writes: tuple[Any, ...] = ()
    # For an in-place op: the operand to bind to the output, and whether nothing else holds its present value.
    target: Operand | None = None
    reuse: bool = False
    # For an op whose parts send to each other: the bytes that may wait for this part, or in it. None if not known.
    traffic: int | None = 0


class Interceptor(Protocol):
    """Sees each op that is issued in its scope, as a gradient tape, a trace and a virtual device do."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        """Give the op's outputs.

        This runs with the interceptor itself out of scope, so `dispatch(call)` hands the op on to the next one, and
        after the last to a real device.
        """
