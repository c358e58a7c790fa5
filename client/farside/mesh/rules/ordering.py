"""Rules for sorting, searching and finding distinct elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.mesh.alignment import by_lanes, moved, sliced
from farside.mesh.moves import settle
from farside.mesh.planner import Task, Value, rule
from farside.mesh.rules.products import contract
from farside.ops.indexing import ROW
from farside.ops.mesh.sorting import SORT
from farside.ops.shapes import one_axis


@rule("sort argsort")
def _sort(task: Task, x: Value, /, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Any:
    if made := by_lanes(task, x, axis):
        return made
    name, axis, attrs = task.op.name, one_axis(axis, x.ndim), {"descending": descending, "stable": stable}
    if x.ndim > 1:
        last = moved(x, [axis], x.ndim - 1)
        rows = last.reshape(x.size // x.shape[axis], x.shape[axis])
        if rows.shape[0] >= len(x.specs):
            rows = rows.op(name, **attrs)
        else:
            first, *others = [rows.op("getitem", n).op(name, **attrs) for n in range(rows.shape[0])]
            rows = first.op("stack", *others)
        return moved(rows.reshape(*last.shape), [x.ndim - 1], axis)
    sizes = task.policy.even(0, x.size).sizes
    each = [
        {"rank": rank, "sizes": sizes, "offset": run.start if name == "argsort" else None, **attrs}
        for rank, run in enumerate(x.runs)
    ]
    return task.planner.step(SORT, [x], each, 0, 0)


@rule("searchsorted")
def _searchsorted(task: Task, ordered: Value, x: Value, sorter: Value | None = None, /, *, side: str = "left") -> Any:
    """A position in the whole is the sum of the positions in its runs."""
    if sorter is not None:
        return ordered.op("take", sorter).op("searchsorted", x, side=side)
    return contract(task, [ordered, x], [[x.ndim], list(range(x.ndim))])


@rule("unique_values unique_counts unique_inverse unique_all")
def _unique(task: Task, x: Value, /) -> Any:
    name, planner, flat = task.op.name.removeprefix("unique_"), task.planner, x.reshape(x.size)
    if name == "values" and flat.axis is not None:  # Often few are left to sort.
        flat = planner.local(task.op, [flat], {}, 0)
    order = flat.op("argsort") if name in ("inverse", "all") else None
    ordered = flat.op("sort") if order is None else flat.op("take", order)
    changes = sliced(ordered, 0, 1, None).op("not_equal", sliced(ordered, 0, 0, -1))
    first = planner.constant(np.ones(1, bool)).op("concat", changes)
    results = []
    if order is not None:  # first, while the least else is held
        ranks = first.op("cumulative_sum") - 1
        results.append(order.op("full_like", 0).op("setitem", ranks, order, index=ROW).reshape(*x.shape))
        del ranks
    results[:0] = [y.op("gather", first) for y in (ordered, order)[: 1 + (name == "all")] if y is not None]
    if name in ("counts", "all"):
        starts = first.op("nonzero").op("concat", np.array([flat.size]))
        results.append(sliced(starts, 0, 1, None) - sliced(starts, 0, 0, -1))
    return list(map(settle, results))
