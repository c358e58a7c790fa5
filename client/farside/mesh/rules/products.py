"""Rules for products, which are all sums over labelled axes as in `einsum`. The label that moves least is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.array_api.keys import on_axis
from farside.core.dtypes import HALF
from farside.mesh.alignment import follow, seen_from
from farside.mesh.layout import LONG, Layout, is_lopsided
from farside.mesh.moves import cut, fetch, replicate, settle, total
from farside.mesh.planner import Task, Value, rule
from farside.ops.blocks import trailing
from farside.ops.products import contracted_axes
from farside.ops.shapes import one_axis, replaced


@rule("matmul backward.matmul_nt backward.matmul_tn", grows=True)
def _matmul(task: Task, a: Value, b: Value, /) -> Any:
    stack, inner = max(a.ndim, b.ndim, 2) - 2, task.results[0].ndim
    left = [stack, inner][:: -1 if task.op.name.endswith("_tn") else 1] if a.ndim > 1 else [inner]
    right = [inner, inner - 1][:: -1 if task.op.name.endswith("_nt") else 1] if b.ndim > 1 else [inner]
    return contract(task, [a, b], [[*trailing(x.ndim - len(own), stack), *own] for x, own in ((a, left), (b, right))])


@rule("tensordot", grows=True)
def _tensordot(task: Task, a: Value, b: Value, /, *, axes: Any = 2) -> Any:
    ndim, labels = task.results[0].ndim, []
    free = iter(range(ndim))
    for x, summed in zip((a, b), contracted_axes(axes, a.ndim, b.ndim), strict=True):
        labels.append([ndim + summed.index(axis) if axis in summed else next(free) for axis in range(x.ndim)])
    return contract(task, [a, b], labels)


@rule("vecdot", grows=True)
def _vecdot(task: Task, a: Value, b: Value, /, *, axis: int = -1) -> Any:
    ndim = task.results[0].ndim
    labels = [trailing(x.ndim - 1, ndim) for x in (a, b)]
    for own in labels:
        own.insert(one_axis(axis, len(own) + 1), ndim)
    return contract(task, [a, b], labels)


def contract(task: Task, inputs: Sequence[Value], labels: Sequence[list[int]]) -> Value:
    """An op of two inputs whose result is a sum over the labels from its rank up, and is the sum of its parts'."""
    (result,), policy = task.results, task.policy
    if policy.is_small(result) and all(x.small for x in inputs):
        return task.local(list(map(replicate, inputs)), None)[0]
    pairs = list(zip(inputs, labels, strict=True))
    # No member holds more than this of anything but its own shards.
    room = max(4 * policy.small_bytes, *[x.nbytes // policy.count for x in inputs], result.nbytes // policy.count)

    def cost(layout: Any) -> tuple[float, ...]:
        """The bytes that a member is sent. Where they are equal, the work is better spread over more positions."""
        length, summed = sum(layout.sizes), layout.axis >= result.ndim
        moved = 0.0 if not summed else result.nbytes if result.nbytes <= room else math.inf
        for x, own in pairs:
            if x.axis is not None and (wanted := seen_from(x, own, layout)) != x.layout:
                moved += x.nbytes / (1 if wanted.axis is None else policy.count)
        kept = any(x.axis is not None and seen_from(x, own, layout) == x.layout for x, own in pairs)
        grows = result.nbytes > 2 * max(x.nbytes for x in inputs)
        idle = is_lopsided(layout) and (grows or not kept)
        return moved == math.inf, idle, moved, -min(length, LONG * policy.count)

    lengths = {label: size for x, own in pairs for label, size in zip(own, x.shape, strict=True)}
    lengths.update(enumerate(result.shape))
    options = [Layout(own[x.axis], x.layout.sizes) for x, own in pairs if x.axis is not None]
    options = [layout for layout in options if sum(layout.sizes or ()) == lengths[layout.axis or 0]]
    layout: Any = min([*options, *[policy.even(*pair) for pair in sorted(lengths.items())]], key=cost)
    wanted = [seen_from(x, own, layout) for x, own in pairs]
    divided = [x.axis is not None and x.shape[x.axis] > 1 for x in inputs]
    passing = [n for n, x in enumerate(inputs) if wanted[n].axis is None and divided[n] and x.nbytes > room]
    if result.dtype in HALF and (layout.axis >= result.ndim or passing):
        a, b = (x.astype(np.float32) for x in inputs)
        return a.op(task.op.name, b, **task.attrs).astype(result.dtype)
    if layout.axis >= result.ndim:
        return total(task.local(follow(inputs, labels, layout), None)[0])
    if passing:
        return settle(_in_a_ring(task, inputs, labels, layout, passing[0]))
    return settle(task.local(follow(inputs, labels, layout), layout.axis)[0])


def _in_a_ring(task: Task, inputs: Sequence[Value], labels: Sequence[list[int]], layout: Any, passing: int) -> Value:
    """Every member needs all of one input, and has no room for it. So each is sent one shard of it at a time."""
    planner, x, (result,) = task.planner, inputs[passing], task.results
    split: Any = x.axis
    label, own = labels[passing][split], labels[1 - passing]
    (still,) = follow([inputs[1 - passing]], [own], layout)
    along = seen_from(still, own, Layout(label, x.layout.sizes)).axis
    made = None
    for turn in range(len(x.specs)):
        runs = x.runs[turn:] + x.runs[:turn]
        shard = fetch(x, split, [[run] for run in runs])
        other = still if along is None else cut(still, along, runs, None)
        (part,) = task.local([other, shard] if passing else [shard, other], layout.axis)
        if label >= result.ndim:
            made = part if made is None else planner.local("add", [made, part], {}, layout.axis)
        else:
            made = made or _blank(task, layout)
            attrs = [{"index": on_axis(label, (run.start, run.stop, None))} for run in runs]
            made = planner.local("setitem", [made, part], attrs, layout.axis)
    assert made is not None
    return made


def _blank(task: Task, layout: Any) -> Value:
    (result,) = task.results
    each = [{"shape": replaced(result.shape, layout.axis, size), "dtype": result.dtype} for size in layout.sizes]
    return task.planner.local("zeros", [], each, layout.axis)
