"""One op on its way through dispatch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from farside.ops.table import Attrs, Op
from farside.runtime.devices import DeviceLike
from farside.runtime.handles import Handle, Operand


class Role(NamedTuple):
    """Says that an op is one step of a larger one, which is what errors and reports speak of."""

    name: str
    last: bool  # the step that is counted as the op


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
    role: Role | None = None
