"""Rules for the ops that only `farside.numpy` issues."""

from __future__ import annotations

from typing import Any

from farside.mesh.alignment import by_lanes, lanes
from farside.mesh.moves import fetch, replicate
from farside.mesh.planner import Gathers, Task, Value, rule
from farside.ops.borrowed import FUNCTIONS
from farside.ops.shapes import one_axis


@rule("numpy.windows")
def _windows(task: Task, x: Value, /, *, axis: int, width: int) -> Any:
    """A member has the windows that begin in its rows, so it needs a few of the next member's."""
    if x.axis == one_axis(axis, x.ndim):
        if not width:
            return task.local([replicate(x)], None)
        count = task.results[0].shape[x.axis]
        starts = [range(min(run.start, count), min(run.stop, count)) for run in x.runs]
        x = fetch(x, x.axis, [[range(own.start, own.stop + width - 1) if own else own] for own in starts])
    return task.local([x], x.axis)


@rule("numpy.view")
def _view(task: Task, x: Value, /, *, dtype: Any) -> Any:
    (result,) = task.results
    if x.axis == x.ndim - 1 and any(len(run) * x.dtype.itemsize % result.dtype.itemsize for run in x.runs):
        ratio = result.dtype.itemsize // x.dtype.itemsize
        x = fetch(x, x.ndim - 1, [[range(run.start // ratio * ratio, run.stop // ratio * ratio)] for run in x.runs])
    return task.local([x], x.axis)


@rule(" ".join(f"numpy.{name}" for name in FUNCTIONS))
def _borrowed(task: Task, x: Value, /, *others: Value, along: Any = None, **_: Any) -> Any:
    if along is None or not all(y.axis is None or y.small for y in others):
        raise Gathers
    if x.axis is None or lanes(x.ndim, along)[x.axis] is not None:
        return task.local([x, *map(replicate, others)], x.axis)
    if others or not (made := by_lanes(task, x, along)):
        raise Gathers
    return made
