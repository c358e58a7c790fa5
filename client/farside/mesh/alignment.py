"""Choosing a result's layout, and giving the inputs the layouts that let each member work on its own parts.

An input's *labels* say, for each of its axes, which axis of the result it runs along. None marks an axis that the op
needs whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farside.array_api.keys import on_axis
from farside.mesh.layout import REPLICATED, Layout, Policy, is_lopsided
from farside.mesh.moves import resplit
from farside.mesh.planner import Task, Value
from farside.ops.blocks import Labels, trailing
from farside.ops.shapes import elements, many_axes


def broadcasting(inputs: Sequence[Value], ndim: int) -> list[Labels]:
    return [trailing(x.ndim, ndim) for x in inputs]


def choose(
    task: Task,
    inputs: Sequence[Value],
    labels: Sequence[Labels],
    *,
    axes: Sequence[int] | None = None,
    least: int = 0,
    result: Any = None,
) -> Layout | None:
    """The layout of the largest input that can keep its own. Or else an even one, along one of the labelled `axes`.

    None if no such axis has the `least` length.
    """
    policy, result = task.policy, result or task.results[0]
    leaders = [
        (x, Layout(axis, x.layout.sizes))
        for x, own in zip(inputs, labels, strict=True)
        if x.axis is not None and (axis := own[x.axis]) is not None and x.shape[x.axis] == result.shape[axis]
    ]
    if leaders:
        x, layout = _leader(task.policy, leaders)
        if not is_lopsided(layout) or elements(result) <= 2 * x.size or policy.is_small(result):
            return layout
    if policy.is_small(result) and all(x.small for x in inputs):
        return REPLICATED
    axes = sorted({axis for own in labels for axis in own if axis is not None}) if axes is None else axes
    layout = policy.split(result.shape, axes) if axes else REPLICATED
    return layout if leaders or (axes and sum(layout.sizes or ()) >= least) else None


def _leader(policy: Policy, inputs: list[tuple[Value, Any]]) -> tuple[Value, Layout]:
    """The first of the largest. But of slices that are a little shifted, an even one is likeliest to be written to."""
    x, layout = max(inputs, key=lambda pair: pair[0].nbytes)
    even: Any = policy.even(layout.axis, sum(layout.sizes))
    near = 32 * max(abs(a - b) for a, b in zip(layout.sizes, even.sizes, strict=True)) <= even.sizes[0]
    rivals = [y for y, own in inputs if own == even and y.nbytes == x.nbytes and near and not x.written]
    return (rivals[0], even) if rivals else (x, layout)


def seen_from(x: Value, labels: Labels, layout: Layout) -> Layout:
    """The layout that an input needs for a result's. It is replicated if it is broadcast along that axis."""
    if layout.axis is None or layout.axis not in labels:
        return REPLICATED
    axis = labels.index(layout.axis)
    return Layout(axis, layout.sizes) if x.shape[axis] == sum(layout.sizes or ()) else REPLICATED


def follow(inputs: Sequence[Value], labels: Sequence[Labels], layout: Layout) -> list[Value]:
    return [resplit(x, seen_from(x, own, layout)) for x, own in zip(inputs, labels, strict=True)]


def by_labels(task: Task, inputs: Sequence[Value], labels: Sequence[Labels], least: int = 0) -> list[Value] | None:
    """The op on each member's parts, if `choose` finds a layout. All its results are split along the same axis."""
    layout = choose(task, inputs, labels, least=least)
    return None if layout is None else task.local(follow(inputs, labels, layout), layout.axis)


def lanes(ndim: int, axis: Any) -> Labels:
    """The labels of an input that has its result's rank, and is needed whole along some axes."""
    whole = many_axes(axis, ndim)
    return [None if own in whole else own for own in range(ndim)]


def by_lanes(task: Task, x: Value, axis: Any) -> list[Value] | None:
    """An op along some axes, if there is another that can give every member some lanes."""
    if task.policy.count == 1:
        return task.local([x], x.axis)
    return by_labels(task, [x], [lanes(x.ndim, axis)], task.policy.count)


def sliced(x: Value, axis: int, start: int | None, stop: int | None) -> Value:
    return x.op("getitem", index=on_axis(axis % x.ndim, (start, stop, None)))


def moved(x: Value, sources: Sequence[int], destination: int) -> Value:
    """`x` with some of its axes together, from `destination` on."""
    order = [axis for axis in range(x.ndim) if axis not in sources]
    order[destination:destination] = sources
    return x if order == sorted(order) else x.op("permute_dims", axes=tuple(order))
