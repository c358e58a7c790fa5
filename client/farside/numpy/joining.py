"""Joining, splitting and repeating arrays."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from farside.array_api import manipulation as standard
from farside.array_api.tensor import plain
from farside.core.dtypes import BOOLEAN, INTEGRAL
from farside.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import Arr, as_array, as_arrays, axis_of, boxed, deliver, flat, flat_unless, op, operand
from farside.numpy.creation import ones
from farside.numpy.shapes import atleast_1d, atleast_2d, atleast_3d, moveaxis
from farside.ops.shapes import integers, replaced


def _listed(arrays: Any) -> list[Arr]:
    if not hasattr(arrays, "__getitem__"):
        raise DTypeError(f"the arrays to join must be a list or a tuple, not {type(arrays).__name__}")
    return as_arrays(*arrays)


def _join(name: str, arrays: list[Arr], axis: Any, out: Any, dtype: Any, casting: Any) -> Arr:
    if out is not None and dtype is not None:
        raise DTypeError("give out or dtype, not both")
    if out is not None or dtype is not None:
        arrays = [x.astype(out.dtype if dtype is None else dtype, casting=casting, copy=False) for x in arrays]
    return deliver(op(name, *arrays, axis=axis), out)


def concatenate(
    arrays: Any, /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Arr:
    return _join("concat", _listed(arrays), axis, out, dtype, casting)


def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> Arr:
    return _join("stack", _listed(arrays), axis, out, dtype, casting)


def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Arr:
    return concatenate(list(map(atleast_2d, _listed(tup))), dtype=dtype, casting=casting)


def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Arr:
    arrays = list(map(atleast_1d, _listed(tup)))
    return concatenate(arrays, int(bool(arrays) and arrays[0].ndim > 1), dtype=dtype, casting=casting)


def dstack(tup: Any) -> Arr:
    return concatenate(list(map(atleast_3d, _listed(tup))), 2)


def column_stack(tup: Any) -> Arr:
    return concatenate([x if x.ndim > 1 else atleast_1d(x)[:, None] for x in _listed(tup)], 1)


def block(arrays: Any) -> Arr:
    leaves: list[Any] = []
    depths = set()

    def survey(item: Any, depth: int) -> None:
        if isinstance(item, tuple):
            raise DTypeError("blocks are arranged in lists, not in tuples")
        if not isinstance(item, list):
            leaves.append(item)
            depths.add(depth)
        elif not item:
            raise InvalidArgumentError("a list of blocks must not be empty")
        for inner in item if isinstance(item, list) else ():
            survey(inner, depth + 1)

    survey(arrays, 0)
    if len(depths) > 1:
        raise InvalidArgumentError(f"every block must lie equally deep in the lists, not at depths {sorted(depths)}")
    blocks, (levels,) = as_arrays(*leaves), depths
    rank, rest = max(levels, *[x.ndim for x in blocks]), iter(blocks)

    def build(item: Any, level: int) -> Arr:
        if level:
            return op("concat", *[build(inner, level - 1) for inner in item], axis=-level)
        x = next(rest)
        return op("expand_dims", x, axis=range(rank - x.ndim))

    return build(arrays, levels)


def append(arr: Any, values: Any, axis: int | None = None) -> Arr:
    return concatenate((arr, values), axis)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Arr]:
    ary, cuts = as_array(ary), plain(indices_or_sections)
    axis = axis_of(axis, ary.ndim)
    if not isinstance(cuts, tuple):
        if (count := int(cuts)) <= 0:
            raise InvalidArgumentError(f"the number of sections must be larger than 0, not {count}")
        each, extra = divmod(ary.shape[axis], count)
        cuts = [n * each + min(n, extra) for n in range(1, count)]
    return [ary[(slice(None),) * axis + (slice(*run),)] for run in itertools.pairwise([0, *cuts, None])]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Arr]:
    ary, cuts = as_array(ary), plain(indices_or_sections)
    if not isinstance(cuts, tuple) and ary.shape[axis_of(axis, ary.ndim)] % cuts:
        raise InvalidArgumentError(
            f"axis {axis} of {ary.shape} does not split into {cuts} equal parts; see array_split"
        )
    return array_split(ary, cuts, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Arr]:
    return split(ary := as_array(ary), indices_or_sections, int(ary.ndim > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Arr]:
    axis_of(1, (ary := as_array(ary)).ndim)
    return split(ary, indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Arr]:
    return split(ary, indices_or_sections, 2)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Arr, ...]:
    return tuple(moveaxis(x, axis, 0))


def tile(A: Any, reps: Any) -> Arr:
    return boxed(op("tile", as_array(A), repetitions=reps))


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Arr:
    a, axis = flat_unless(a, axis)
    if isinstance(counts := operand(repeats, a), list | tuple | np.ndarray) and np.size(counts) == 1:
        counts = np.asarray(counts).item()
    elif not isinstance(counts, int) and getattr(counts, "dtype", None) in BOOLEAN:
        counts = counts.astype(np.int64)
    return standard.repeat(a, int(counts) if isinstance(counts, bool | float) else counts, axis=axis)


def roll(a: Any, shift: Any, axis: Any = None) -> Arr:
    shifts = integers(plain(shift), "shift")
    axes = integers(plain(0 if axis is None else axis), "axis")
    if len(axes) == 1 and len(shifts) != 1:
        shifts = (sum(shifts),)
    return boxed(op("roll", as_array(a), shift=shifts, axis=axis))


def delete(arr: Any, obj: Any, axis: int | None = None) -> Arr:
    arr, axis = flat_unless(arr, axis)
    before = (slice(None),) * axis
    if isinstance(obj, int | np.integer) and not isinstance(obj, bool):
        if not -arr.shape[axis] <= obj < arr.shape[axis]:
            raise OutOfRangeError(f"index {obj} is out of range for axis {axis}, which has size {arr.shape[axis]}")
        obj %= arr.shape[axis]
        return op("concat", arr[*before, :obj], arr[*before, obj + 1 :], axis=axis)
    kept = ones(arr.shape[axis], bool, like=arr)
    kept[obj if isinstance(obj, slice) else operand(obj, arr)] = False
    return arr[*before, kept]


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Arr:
    arr, axis = flat_unless(arr, axis)
    if isinstance(obj, slice):
        obj = range(arr.shape[axis])[obj]
    obj, values = as_array(obj, None, arr), as_array(values, arr.dtype, arr)
    if obj.dtype in BOOLEAN:
        (obj,) = flat(obj).nonzero()
    if obj.ndim > 1 or (obj.size and obj.dtype not in INTEGRAL):
        raise InvalidArgumentError(f"the places to insert at are integers, not {obj.dtype} with shape {obj.shape}")
    sizes = (1,) * (arr.ndim - values.ndim) + values.shape
    count = obj.size if obj.size != 1 else sizes[axis if obj.ndim else 0]
    shape = replaced(arr.shape, axis, operator.index(arr.shape[axis] + count))
    return borrow("insert", arr, obj.astype(np.int64), values, axis, shapes=[shape], dtype=arr.dtype)[0]
