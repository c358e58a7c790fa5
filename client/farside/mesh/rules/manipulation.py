"""Rules for the ops that rearrange elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.core.tensor_spec import TensorSpec
from farside.mesh.alignment import by_labels, lanes
from farside.mesh.layout import LONG, Layout, overlap, runs_of
from farside.mesh.moves import fetch, replicate, resplit
from farside.mesh.planner import Task, Value, rule
from farside.mesh.rules.creation import counting
from farside.ops.shapes import elements, integers, many_axes, one_axis, replaced


@rule("permute_dims")
def _permute_dims(task: Task, x: Value, /, *, axes: Any) -> Any:
    return task.local([x], many_axes(axes, x.ndim).index(x.axis))


@rule("expand_dims")
def _expand_dims(task: Task, x: Value, /, *, axis: Any = 0) -> Any:
    ndim = task.results[0].ndim
    return task.local([x], [own for own in range(ndim) if own not in many_axes(axis, ndim)][x.axis or 0])


@rule("reshape squeeze backward.reshape_like")
def _reshape(task: Task, x: Value, /, *like: Value, **_: Any) -> Any:
    (result,), policy = task.results, task.policy
    if x.axis is None:
        return x.reshape(*result.shape)
    outer, inner = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
    # Along these axes of the result, the elements follow each other as they do along the split axis.
    axes = [axis for axis, size in enumerate(result.shape) if size > 1 and math.prod(result.shape[:axis]) == outer]
    for axis in axes if x.shape[x.axis] > 1 else ():
        if not any(len(run) * inner % math.prod(result.shape[axis + 1 :]) for run in x.runs):
            return _in_place(x, result.shape, axis)
    if policy.is_small(result):
        return replicate(x).reshape(*result.shape)
    return _relaid(x, result.shape, policy.split(result.shape, [*axes, *range(result.ndim)]))


def _in_place(x: Value, shape: Any, axis: int) -> Value:
    """Reshape every part as it is."""
    across = math.prod(shape) // shape[axis]
    each = [{"shape": replaced(shape, axis, elements(spec) // across)} for spec in x.specs]
    return x.planner.local("reshape", [x], each, axis)


def _relaid(x: Value, shape: Any, layout: Any) -> Value:
    """Seen as rows that both shapes share, a member holds some runs of each row and wants others."""
    policy, split = x.planner.policy, x.axis or 0
    before, after = math.prod(x.shape[:split]), math.prod(shape[: layout.axis])
    rows, many = math.gcd(before, after), LONG * policy.count
    if before // rows >= many:  # Too many runs to list, and so enough to be split among the members instead.
        return _relaid(resplit(_in_place(x, (before, x.size // before), 1), policy.even(0, before)), shape, layout)
    inner = math.prod(shape[layout.axis + 1 :])
    if after // rows >= many:
        x = _relaid(x, (after, x.size // after), policy.even(0, after))
        return _in_place(resplit(x, Layout(1, tuple([size * inner for size in layout.sizes]))), shape, layout.axis)

    def flat(runs: list[range], count: int, inner: int) -> list[list[range]]:
        starts = [n * runs[-1].stop for n in range(count)]
        return [[range((start + run.start) * inner, (start + run.stop) * inner) for start in starts] for run in runs]

    held = flat(x.runs, before // rows, math.prod(x.shape[split + 1 :]))
    wanted = flat(runs_of(layout.sizes), after // rows, inner)
    return _in_place(fetch(_in_place(x, (rows, x.size // rows), 1), 1, wanted, held=held), shape, layout.axis)


@rule("concat", grows=True)
def _concat(task: Task, /, *inputs: Value, axis: Any = 0) -> Any:
    if axis is None:
        return inputs[0].reshape(inputs[0].size).op("concat", *[x.reshape(x.size) for x in inputs[1:]], axis=0)
    (result,), policy, axis = task.results, task.policy, one_axis(axis, inputs[0].ndim)
    leader = max(inputs, key=lambda x: (x.axis is not None, x.nbytes))
    if leader.axis != axis and (
        made := by_labels(task, inputs, [lanes(leader.ndim, axis)] * len(inputs), policy.count)
    ):
        return made
    places = runs_of([x.shape[axis] for x in inputs])
    runs = runs_of(policy.even(axis, result.shape[axis]).sizes)
    if leader.axis == axis:  # If it is only padded, its rows stay where they are.
        cuts = [places[inputs.index(leader)].start + run.stop for run in leader.runs[:-1]]
        kept = list(map(range, [0, *cuts], [*cuts, result.shape[axis]]))
        runs = kept if max(map(len, kept)) <= 1.25 * max(map(len, [*runs, *leader.runs])) else runs
    wanted = [[[overlap(run, place, place.start)] for run in runs] for place in places]
    return task.local([fetch(x, axis, own) for x, own in zip(inputs, wanted, strict=True)], axis)


@rule("stack", grows=True)
def _stack(task: Task, /, *inputs: Value, axis: int = 0) -> Any:
    ndim = task.results[0].ndim
    labels = [own for own in range(ndim) if own != axis % ndim]
    if made := by_labels(task, inputs, [labels] * len(inputs), task.policy.count):
        return made
    first, *others = [x.op("expand_dims", axis=axis) for x in inputs]
    return first.op("concat", *others, axis=axis)


@rule("flip")
def _flip(task: Task, x: Value, /, *, axis: Any = None) -> Any:
    if x.axis is not None and x.axis in many_axes(axis, x.ndim):
        length = x.shape[x.axis]
        x = fetch(x, x.axis, [[range(length - run.stop, length - run.start)] for run in x.runs])
    return task.local([x], x.axis)


@rule("roll")
def _roll(task: Task, x: Value, /, *, shift: Any, axis: Any = None) -> Any:
    shifts = integers(shift, "shift")
    if axis is None:
        return x.reshape(x.size).op("roll", shift=shifts, axis=0).reshape(*x.shape)
    axes, by_axis = integers(axis, "axis"), [0] * x.ndim
    for own, amount in zip(axes, shifts * len(axes), strict=False):
        by_axis[own] += amount
    split, length = x.axis or 0, x.shape[x.axis or 0]
    if amount := by_axis[split] % length:
        laps = [(range(length), -amount + lap) for lap in (length, 0)]
        x = fetch(x, split, [[overlap(range(r.start + by, r.stop + by), whole) for whole, by in laps] for r in x.runs])
    by_axis[split] = 0
    attrs = {"shift": tuple(by_axis), "axis": tuple(range(x.ndim))}
    return x.planner.local("roll", [x], attrs, split) if any(by_axis) else x


@rule("fft.fftshift fft.ifftshift")
def _shift(task: Task, x: Value, /, *, axes: Any = None) -> Any:
    axes, sign = many_axes(axes, x.ndim), 1 if task.op.name == "fft.fftshift" else -1
    return x.op("roll", shift=tuple([sign * (x.shape[axis] // 2) for axis in axes]), axis=axes) if axes else x


@rule("tile", grows=True)
def _tile(task: Task, x: Value, /, *, repetitions: Any) -> Any:
    (result,), counts, policy = task.results, integers(repetitions, "each repetition"), task.policy
    x = x.op("expand_dims", axis=tuple(range(result.ndim - x.ndim))) if result.ndim > x.ndim else x
    counts = (1,) * (x.ndim - len(counts)) + counts
    if x.axis is None or counts[x.axis] != 1:
        layout = policy.default(result)
        if (axis := layout.axis) is None or counts[axis] == 1:
            x = resplit(x, layout)
        else:  # Each member gets its own stretch of the copies along that axis.
            length = x.shape[axis]
            if counts[axis] > LONG * policy.count:
                x = replicate(x).op("take", counting(x.planner, layout) % length, axis=axis)
            else:
                copies = runs_of([length] * counts[axis])
                wanted = [[overlap(run, copy, copy.start) for copy in copies] for run in runs_of(layout.sizes)]
                x = fetch(x if x.axis == axis else resplit(x, policy.even(axis, length)), axis, wanted)
            counts = (*counts[:axis], 1, *counts[axis + 1 :])
    return x if set(counts) == {1} else x.planner.local("tile", [x], {"repetitions": counts}, x.axis)


@rule("repeat", grows=True)
def _repeat(task: Task, x: Value, counts: Value | None = None, /, *, repeats: Any = None, axis: Any = None) -> Any:
    if axis is None:
        return x.reshape(x.size).op("repeat", *([] if counts is None else [counts]), repeats=repeats, axis=0)
    planner, axis = task.planner, one_axis(axis, x.ndim)
    if counts is None:
        layout = task.policy.default(task.results[0]) if x.axis is None else x.layout
        if x.axis is None and layout.axis == axis:
            return x.op("take", counting(planner, layout) // repeats, axis=axis)
        return task.local([resplit(x, layout)], layout.axis)
    if x.axis is not None:
        along = x.axis == axis and counts.shape == (x.shape[axis],)
        return task.local([x, resplit(counts, Layout(0, x.layout.sizes)) if along else replicate(counts)], x.axis)
    # A few rows may make any number, so the layout has to wait for that.
    counts = replicate(counts).astype(np.int64).op("broadcast_to", shape=(x.shape[axis],))
    length = planner.item(counts.op("sum")) if x.size and planner.item(counts.op("min")) >= 0 else 0
    if task.policy.is_small(TensorSpec(replaced(x.shape, axis, length), x.dtype)):
        return task.local([x, replicate(counts)], None)
    positions = counting(planner, task.policy.even(0, length))
    return x.op("take", counts.op("cumulative_sum").op("searchsorted", positions, side="right"), axis=axis)


@rule("edges")
def _edges(task: Task, x: Value, /, *, count: int) -> Any:
    split, length = x.axis or 0, x.shape[x.axis or 0]
    runs = [range(count + 1), range(length - count, length)] if length > 2 * count else [range(length)]
    return task.local([fetch(x, split, [runs] * len(x.specs), whole=True)], None)
