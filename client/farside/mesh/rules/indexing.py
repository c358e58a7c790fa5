"""Rules for reading and writing by index.

What stands at the split axis decides. A slice keeps the rows where they are, and so does a mask. Arrays of positions
send for the rows that they name.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from farside.array_api.keys import on_axis
from farside.core.dtypes import widened
from farside.core.tensor_spec import TensorSpec
from farside.mesh.alignment import broadcasting, by_labels, choose, follow, lanes, moved, seen_from
from farside.mesh.index import Index
from farside.mesh.layout import REPLICATED, Layout
from farside.mesh.moves import edges, one_each, replicate, resplit, settle, total
from farside.mesh.planner import Task, Value, rule
from farside.ops.blocks import trailing
from farside.ops.indexing import ELLIPSIS, OPERAND, ROW
from farside.ops.mesh.moves import PATCHED
from farside.ops.mesh.positions import PUT, PUT_OWN, TAKE
from farside.ops.shapes import INDEX, one_axis, replaced
from farside.ops.table import OPS, Attrs, Op
from farside.ops.variables import READ, UPDATE


@rule("getitem gather", grows=True)
def _get(task: Task, x: Value, /, *operands: Value, index: Any = ROW) -> Any:
    return _select(task, x, Index(x, index, operands))


def _select(task: Task, x: Value, index: Index) -> Value:
    planner, item = x.planner, index.at(x.axis)
    if item is not None and item.is_slice:
        place, backwards, _, attrs = index.restricted(item, x.runs)
        result = planner.local(task.op, [x, *map(replicate, index.operands(but=item))], attrs, place)
        return result.op("flip", axis=place) if backwards else result
    if item is not None and not index.arrays:
        index, place = index.widened(item)
        return _select(task, x, index).op("squeeze", axis=place)
    if (mask := index.lone_mask) is not None and (item is mask or (item is None and mask.operand.axis is not None)):
        if mask.operand.ndim > 1:
            x = x.reshape(*x.shape[: mask.axis], mask.operand.size, *x.shape[mask.axis + mask.operand.ndim :])
            return _select(task, x, index.with_flat_mask(x))
        sizes = (mask.operand if x.axis is None else x).layout.sizes
        x, rows = resplit(x, Layout(mask.axis, sizes)), resplit(mask.operand, Layout(0, sizes))
        operands = [rows if operand is mask.operand else operand for operand in index.operands()]
        return planner.local(task.op, [x, *operands], {"index": index.template}, index.destination)
    if item is None and all(operand.axis is None for operand in index.operands()) and None in index.shape:
        return planner.local(task.op, [x, *index.operands()], {"index": index.template}, None)
    if index.masks:
        return _select(task, *index.without_masks(x))
    return _take(task, x, index)


def _take(task: Task, x: Value, index: Index) -> Value:
    """Each member works out the part of the selection that its own part of the positions names."""
    planner, selected, arrays = x.planner, TensorSpec(index.shape, x.dtype), index.positions(x.axis)
    labels = broadcasting(arrays, len(index.gathered))
    layout = REPLICATED
    if index.gathered and not (task.policy.is_small(selected) and all(array.axis is None for array in arrays)):
        shape = TensorSpec((*index.gathered, *index.rest), x.dtype)
        layout = choose(task, arrays, labels, axes=range(len(index.gathered)), result=shape) or layout
    arrays = follow(arrays, labels, layout)
    if x.axis is None:
        axis = None if layout.axis is None else index.destination + layout.axis
        return planner.local(task.op, [x, *index.operands(positions=arrays)], {"index": index.template}, axis)
    # In one round a member is asked for about a shard at most, with the positions, even if all ask the same one.
    asked = (selected.nbytes or 0) + math.prod(index.gathered) * len(arrays) * INDEX.itemsize
    room = max(4 * task.policy.small_bytes, x.nbytes // len(x.specs), (selected.nbytes or 0) // len(x.specs), 1)
    attrs = {**index.for_positions(x), "rounds": 1 + asked // room}
    (rows,) = planner.step(TAKE, [x, *arrays], attrs, layout.axis, 0)
    return moved(rows, range(len(index.gathered)), index.destination)


def write(x: Value, op: Op, operands: Sequence[Value], attrs: Attrs | Sequence[Attrs]) -> Value:
    """Each member changes its own part of a tensor or a variable."""
    if not x.resource:
        return x.planner.local(op, [x, *operands], attrs, x.axis)
    each: Any = attrs if isinstance(attrs, Sequence) else [attrs] * len(x.specs)
    x.planner.step(UPDATE, [x, *operands], [{**own, "op": op.name} for own in each], None)
    return x


def value_of(x: Value) -> Value:
    return x.planner.local(READ, [x], {}, x.axis) if x.resource else x


@rule("setitem add_at")
def _set(task: Task, x: Value, value: Value, /, *operands: Value, index: Any) -> Any:
    return assign(task, task.op, x, value, Index(x, index, operands))


def assign(task: Task, op: Op, x: Value, value: Value, index: Index) -> Value:
    """`setitem` or `add_at`. The result has the layout of `x`."""
    ndim, item, mask = len(index.shape), index.at(x.axis), index.lone_mask
    value = value.reshape(*value.shape[max(0, value.ndim - ndim) :])
    labels = trailing(value.ndim, ndim)
    if item is None and (not index.arrays or all(y.axis is None or y.small for y in (value, *index.operands()))):
        return write(x, op, [*map(replicate, (value, *index.operands()))], {"index": index.template})
    if item is not None and item.is_slice:
        place, backwards, layout, attrs = index.restricted(item, x.runs)
        if backwards and place in labels:
            value = value.op("flip", axis=labels.index(place))
        patchable = op.name == "setitem" and not (x.resource or index.arrays)
        if patchable and (found := edges(value, seen_from(value, labels, layout))):
            static = index.static()
            attrs = static.restricted(static.at(x.axis), x.runs)[3]
            attrs = [{"op": op.name, "patched": 1, **key, **own} for key, own in zip(attrs, found[1], strict=True)]
            return write(x, PATCHED, [value, found[0]], attrs)
        return write(x, op, [*follow([value], [labels], layout), *map(replicate, index.operands(but=item))], attrs)
    if item is not None and not index.arrays:
        index, place = index.widened(item)
        behind = ndim - place
        return assign(task, op, x, value.op("expand_dims", axis=-1 - behind) if value.ndim > behind else value, index)
    same_for_all = index.destination not in labels or value.shape[labels.index(index.destination)] == 1
    if mask is not None and item in (mask, None) and same_for_all:
        (rows,) = follow([mask.operand], [range(mask.axis, mask.axis + mask.operand.ndim)], x.layout)
        operands = [rows if operand is mask.operand else operand for operand in index.operands()]
        return write(x, op, [replicate(value), *operands], {"index": index.template})
    if index.masks:
        stretched, index = index.without_masks(value_of(x) if index.adds_axes else x)
        if stretched.ndim == x.ndim:
            return assign(task, op, x, value, index)
        return _replace(x, assign(task, op, stretched, value, index).reshape(*x.shape))
    return _put(task, op, x, value, index)


def _replace(x: Value, value: Value) -> Value:
    value = resplit(value, x.layout)
    return write(x, OPS["setitem"], [value], {"index": (ELLIPSIS,)}) if x.resource else value


def _put(task: Task, op: Op, x: Value, value: Value, index: Index) -> Value:
    planner, count, adding = x.planner, len(index.gathered), op.name == "add_at"
    if x.axis is None and not adding:  # Split for the while, since values that name one element must meet.
        axis = index.arrays[0].axis
        return _replace(x, _put(task, op, resplit(value_of(x), task.policy.even(axis, x.shape[axis])), value, index))
    arrays = index.positions(x.axis)
    value = value.reshape(*[1] * (len(index.shape) - value.ndim), *value.shape)
    value = moved(value, range(index.destination, index.destination + count), 0)
    selected = TensorSpec((math.prod(index.gathered), *index.rest), x.dtype)
    if x.axis is not None and (task.policy.is_small(selected) or not count):
        attrs = [{**index.for_positions(x), "how": op.name, "rank": rank} for rank in range(len(x.specs))]
        return write(x, PUT_OWN, [*map(replicate, (value, *arrays))], attrs)

    def flat(y: Value, rest: tuple[int, ...] = ()) -> Value:
        """With one axis for the positions, so that they follow each other in the order of the members."""
        if math.prod(y.shape[: y.ndim - len(rest)]) == 1:
            return y.reshape(1, *rest)
        y = y if y.shape == (*index.gathered, *rest) else y.op("broadcast_to", shape=(*index.gathered, *rest))
        return y.reshape(selected.shape[0], *rest)  # type: ignore[arg-type]

    inputs = [flat(value, value.shape[count:]), *map(flat, arrays)]
    labels = [[0, *[None] * (y.ndim - 1)] for y in inputs]
    layout = choose(task, inputs, labels, result=selected)
    layout = layout if layout and layout.axis == 0 else task.policy.even(0, selected.shape[0])
    value, *arrays = follow(inputs, labels, layout)
    if x.axis is None:  # Each adds up its own share.
        dtype = widened(x.dtype)
        value = moved(value.astype(dtype), [0], index.destination)
        zeros = planner.local("zeros", [], {"shape": x.shape, "dtype": dtype}, None)
        sums = planner.local(op, [zeros, value, *index.operands(positions=arrays)], {"index": index.template}, None)
        return write(x, OPS["add"], [replicate(total(sums)).astype(x.dtype)], {})
    onto = value_of(x).op("full_like", 0) if adding and x.resource else value_of(x)  # so that no other update is lost
    (result,) = planner.step(PUT, [onto, value, *arrays], {**index.for_positions(x), "how": op.name}, x.axis, 0)
    return write(x, OPS["add"], [result], {}) if adding and x.resource else _replace(x, result)


@rule("take", grows=True)
def _take_op(task: Task, x: Value, indices: Value, /, *, axis: Any = None) -> Any:
    x = x.reshape(x.size) if axis is None else x
    return x.op("gather", indices, index=on_axis(one_axis(axis or 0, x.ndim), OPERAND))


@rule("take_along_axis", grows=True)
def _take_along_axis(task: Task, x: Value, indices: Value, /, *, axis: int = -1) -> Any:
    axis = one_axis(axis, x.ndim)
    if x.axis != axis and (indices.axis != axis or x.small):
        made = by_labels(task, [x, indices], [lanes(x.ndim, axis), range(x.ndim)])
        assert made is not None
        return made
    others = [
        task.planner.create("arange", start=size).reshape(*replaced((1,) * x.ndim, own, size))  # type: ignore[arg-type]
        for own, size in enumerate(x.shape)
    ]
    return x.op("gather", *others[:axis], indices, *others[axis + 1 :], index=(OPERAND,) * x.ndim)


@rule("nonzero")
def _nonzero(task: Task, x: Value, /) -> Any:
    if x.ndim == 1:
        (found,) = task.local([x], 0)
        return settle(x.planner.local("add", [found, one_each(x.planner, [run.start for run in x.runs])], {}, 0))
    flat = x.reshape(x.size).op("nonzero")
    return [flat // max(1, math.prod(x.shape[axis + 1 :])) % size for axis, size in enumerate(x.shape)]
