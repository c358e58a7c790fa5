"""The ways in which rows pass between members. Every rule is built on these."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from farside.array_api.keys import on_axis
from farside.core.dtypes import BOOLEAN
from farside.core.tensor_spec import TensorSpec
from farside.mesh.layout import REPLICATED, Layout, overlap, runs_of
from farside.mesh.planner import Planner, Value
from farside.ops.collectives import ALL_REDUCE
from farside.ops.mesh.moves import MOVE
from farside.ops.shapes import elements, reduced, replaced

Runs = Sequence[Sequence[range]]  # for each member


def cut(x: Value, axis: int, runs: Sequence[range], split: int | None) -> Value:
    """A run of each member's own part. Nothing moves."""
    attrs = [{"index": on_axis(axis, (run.start, run.stop, None))} for run in runs]
    return x.planner.local("getitem", [x], attrs, split)


def fetch(x: Value, axis: int, wanted: Runs, *, held: Runs | None = None, whole: bool = False) -> Value:
    """Give each member the runs along `axis` that it wants, joined. If they are the same, the result may be `whole`.

    Unless `x` is split along that axis, each wants one run. `held` is for parts that are several runs each.
    """
    split = None if whole else axis
    if x.axis is None:
        return cut(x, axis, [run for (run,) in wanted], split)
    sends: list[list[Any]] = [[] for _ in wanted]
    takes: list[list[Any]] = [[] for _ in wanted]
    shapes = [replaced(x.shape, axis, sum(map(len, runs))) for runs in wanted]
    pieces = _same_axis(held or [[run] for run in x.runs], wanted) if x.axis == axis else _across(x.runs, wanted)
    for source, target, run, length in pieces if x.size else ():
        sends[source].append((target, run.start, run.stop))
        takes[target].append((source, length))
    if x.axis == axis and all([peer for peer, _ in own] in ([], [n]) for n, own in enumerate(takes)) and x.size:
        return cut(x, axis, [range(*own[0][1:]) if own else range(0) for own in sends], split)
    attrs = [
        {"axis": axis, "sends": tuple(sent), "shape": shape, "join_axis": x.axis, "takes": tuple(taken)}
        for sent, taken, shape in zip(sends, takes, shapes, strict=True)
    ]
    traffic = max(
        sum(length for peer, length in taken if peer != n) * elements(TensorSpec(replaced(shape, x.axis), x.dtype))
        for n, (taken, shape) in enumerate(zip(takes, shapes, strict=True))
    )
    return x.planner.step(MOVE, [x], attrs, split, traffic * x.dtype.itemsize)[0]


def _same_axis(held: Runs, wanted: Runs) -> list[tuple[int, int, range, int]]:
    """Each piece's source and target, its run in the source's part, and its length."""
    holdings = sorted(
        (run.start, source, run, place.start)
        for source, runs in enumerate(held)
        for run, place in zip(runs, runs_of(map(len, runs)), strict=True)
        if run
    )
    starts, pieces = [holding[0] for holding in holdings], []
    for target, runs in enumerate(wanted):
        for run in filter(None, runs):
            first, last = bisect.bisect_right(starts, run.start) - 1, bisect.bisect_left(starts, run.stop)
            for start, source, own, place in holdings[first:last]:
                shared = overlap(run, own, start - place)
                pieces.append((source, target, shared, len(shared)))
    return pieces


def _across(held: Sequence[range], wanted: Runs) -> list[tuple[int, int, range, int]]:
    return [
        (source, target, run, len(own))
        for target, (run,) in enumerate(wanted)
        for source, own in enumerate(held)
        if own and run
    ]


def resplit(x: Value, layout: Layout) -> Value:
    if x.layout == layout:
        return x
    if layout.axis is not None:
        return fetch(x, layout.axis, [[run] for run in runs_of(layout.sizes)])
    assert x.axis is not None
    return fetch(x, x.axis, [[range(x.shape[x.axis])]] * len(x.specs), whole=True)


def replicate(x: Value) -> Value:
    return resplit(x, REPLICATED)


def settle(x: Value) -> Value:
    """A result that is small is replicated."""
    return replicate(x) if x.small else x


def edges(x: Value, layout: Layout) -> tuple[Value, list[dict[str, Any]]] | None:
    """If a large `x` nearly has a layout: the rows that each member lacks, and how `mesh.patched` is to use them."""
    if x.axis is None or x.axis != layout.axis or x.layout == layout or x.small:
        return None
    wanted = runs_of(layout.sizes)
    own = [overlap(run, held) or range(run.stop, run.stop) for run, held in zip(wanted, x.runs, strict=True)]
    if 4 * sum(map(len, own)) < 3 * x.shape[x.axis]:
        return None
    lacking = [
        [range(run.start, mine.start), range(mine.stop, run.stop)] for run, mine in zip(wanted, own, strict=True)
    ]
    kept = [overlap(mine, held, held.start) for mine, held in zip(own, x.runs, strict=True)]
    return fetch(x, x.axis, lacking), [
        {"axis": x.axis - x.ndim, "own": (run.start, run.stop), "before": len(before)}
        for run, (before, _) in zip(kept, lacking, strict=True)
    ]


def combine(partials: Value, name: str, axes: tuple[int, ...], keepdims: bool = False, **attrs: Any) -> Value:
    """Finish a reduction over `axes`, from partial results that are stacked along the one of them that is split."""
    kept = [axis for axis in range(partials.ndim) if axis not in axes]
    layout = partials.planner.policy.default(TensorSpec(reduced(partials.shape, axes, False), partials.dtype))
    axis = None if layout.axis is None else kept[layout.axis]
    inputs, attrs = [resplit(partials, Layout(axis, layout.sizes))], {"axis": axes, "keepdims": keepdims, **attrs}
    return partials.planner.local(name, inputs, attrs, axis if keepdims else layout.axis)


def total(partial: Value) -> Value:
    """The sum of what the members have each worked out in the whole shape, in its own dtype."""
    if partial.small:
        attrs = {"reduction": "max" if partial.dtype in BOOLEAN else "sum"}
        return partial.planner.step(ALL_REDUCE, [partial], attrs, None, 0)[0]
    return combine(partial.planner.local("expand_dims", [partial], {"axis": 0}, 0), "sum", (0,), dtype=partial.dtype)


def one_each(planner: Planner, numbers: Sequence[int]) -> Value:
    """A vector of integers, of which each member has one."""
    return planner.local("arange", [], [{"start": number, "stop": number + 1} for number in numbers], 0)
