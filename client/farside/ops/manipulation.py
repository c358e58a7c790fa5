"""Ops that rearrange elements without changing them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops import blocks
from farside.ops.blocks import quick_if_small
from farside.ops.shapes import (
    broadcast,
    check_broadcasts_to,
    check_integral,
    integer,
    integers,
    many_axes,
    one_axis,
    product,
    reduced,
    replaced,
    same_size,
)
from farside.ops.table import VIEW, define


def _reshape_rule(x: TensorSpec, /, *, shape: Any) -> TensorSpec:
    sizes = integers(shape, "each size in shape")
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise InvalidArgumentError(f"shape {sizes} may have one size of -1 and no other negative size")
    total, given = product(x.shape), product(size for size in sizes if size != -1)
    complaint = f"cannot reshape a tensor of shape {x.shape} to {sizes}"
    if -1 not in sizes:
        same_size(total, given, complaint)
        return TensorSpec(sizes, x.dtype)
    if not given or (total is not None and total % given):
        raise InvalidArgumentError(complaint)
    return TensorSpec(replaced(sizes, sizes.index(-1), None if total is None else total // given), x.dtype)


def _reshape(x: Array, /, *, shape: Any) -> Any:
    return x.reshape(shape)


def reshape_demand(x: Array, /, *, shape: Any) -> int:
    try:
        np.reshape(x, shape, copy=False)
    except ValueError:
        return x.nbytes
    return 0


def _permute_dims_rule(x: TensorSpec, /, *, axes: Any) -> TensorSpec:
    order = many_axes(integers(axes, "each axis"), x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"axes {axes} must name each axis of shape {x.shape} once")
    return TensorSpec([x.shape[axis] for axis in order], x.dtype)


def _permute_dims(x: Array, /, *, axes: Any) -> Array:
    return x.transpose(axes)


def _expand_dims_rule(x: TensorSpec, /, *, axis: Any = 0) -> TensorSpec:
    ndim = x.ndim + len(integers(axis, "axis"))
    new, sizes = many_axes(axis, ndim), iter(x.shape)
    return TensorSpec([1 if place in new else next(sizes) for place in range(ndim)], x.dtype)


def _expand_dims(x: Array, /, *, axis: Any = 0) -> Array:
    return np.expand_dims(x, axis)


def _squeeze_rule(x: TensorSpec, /, *, axis: Any) -> TensorSpec:
    axes = many_axes(integers(axis, "axis"), x.ndim)
    for place in axes:
        same_size(x.shape[place], 1, f"cannot squeeze axis {place} of shape {x.shape}: its size is not 1")
    return TensorSpec(reduced(x.shape, axes, False), x.dtype)


def _broadcast_to_rule(x: TensorSpec, /, *, shape: Any) -> TensorSpec:
    result = TensorSpec(integers(shape, "each size in shape"), x.dtype)
    check_broadcasts_to(x.shape, result.shape, "a tensor")
    return result


def _broadcast_arrays_rule(*arrays: TensorSpec) -> list[TensorSpec]:
    shape = broadcast(*[x.shape for x in arrays])
    return [TensorSpec(shape, x.dtype) for x in arrays]


def _broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return [np.broadcast_to(x, shape) for x in arrays]


def _common_shape(arrays: tuple[TensorSpec, ...], free_axis: int | None) -> Shape:
    """The shape that all of `arrays` have, apart from one axis."""
    shape = arrays[0].shape
    for x in arrays[1:]:
        complaint = f"cannot join tensors of shapes {arrays[0].shape} and {x.shape}"
        same_size(len(shape), x.ndim, complaint)
        pairs = enumerate(zip(shape, x.shape, strict=True))
        shape = tuple([None if axis == free_axis else same_size(a, b, complaint) for axis, (a, b) in pairs])
    return shape


def _joined(arrays: tuple[TensorSpec, ...], shape: Shape) -> TensorSpec:
    return TensorSpec(shape, np.result_type(*[x.dtype for x in arrays]))


def _concat_rule(*arrays: TensorSpec, axis: Any = 0) -> TensorSpec:
    if not arrays:
        raise InvalidArgumentError("there must be at least one tensor to join")
    if axis is None:
        arrays, axis = tuple([TensorSpec((product(x.shape),), x.dtype) for x in arrays]), 0
    axis = one_axis(axis, arrays[0].ndim)
    shape = _common_shape(arrays, axis)
    sizes = [x.shape[axis] for x in arrays]
    return _joined(arrays, replaced(shape, axis, None if None in sizes else sum(size or 0 for size in sizes)))


def _concat(*arrays: Array, axis: int | None = 0) -> Array:
    return np.concatenate(arrays, axis)


def _stack_rule(*arrays: TensorSpec, axis: Any = 0) -> TensorSpec:
    if not arrays:
        raise InvalidArgumentError("there must be at least one tensor to join")
    shape = _common_shape(arrays, None)
    axis = one_axis(axis, len(shape) + 1)
    return _joined(arrays, (*shape[:axis], len(arrays), *shape[axis:]))


def _stack(*arrays: Array, axis: int = 0) -> Array:
    return np.stack(arrays, axis)


def _flip_rule(x: TensorSpec, /, *, axis: Any = None) -> TensorSpec:
    many_axes(axis, x.ndim)
    return x


def _roll_rule(x: TensorSpec, /, *, shift: Any, axis: Any = None) -> TensorSpec:
    shifts = integers(shift, "shift")
    axes = (0,) if axis is None else [one_axis(item, x.ndim) for item in integers(axis, "axis")]
    if len(shifts) not in (1, len(axes)):
        raise InvalidArgumentError(f"shift {shift} must be one integer, or one for each of the axes {axis}")
    return x


def _roll(x: Array, /, *, shift: Any, axis: Any = None) -> Array:
    return np.roll(x, shift, axis) if x.size and axis != () else x


def _roll_without_copies(x: Array, /, *, shift: Any, axis: Any = None) -> Array:
    if axis is not None or x.flags.c_contiguous:
        return _roll(x, shift=shift, axis=axis)
    result = np.empty(x.shape, x.dtype)  # NumPy would flatten x into a copy
    flat, split = result.reshape(-1), integers(shift, "shift")[0] % x.size
    for part, offset in ((flat[split:], 0), (flat[:split], x.size - split)):
        for start in range(0, len(part), blocks.ELEMENTS):
            block = part[start : start + blocks.ELEMENTS]
            block[...] = x.flat[offset + start : offset + start + len(block)]
    return result


def _stretched(x: Array, pairs: Iterable[tuple[int, int]], shape: Any) -> Array:
    """`x` with axes of the first size in each pair, broadcast to the second, as a new array of `shape`."""
    result = np.empty(shape, x.dtype)
    if result.size:
        pairs = [pair for pair in pairs if pair[1] != 1]  # which might be more axes than NumPy allows
        result.reshape([size for _, size in pairs])[...] = x.reshape([size for size, _ in pairs])
    return result


def _tile_rule(x: TensorSpec, /, *, repetitions: Any) -> TensorSpec:
    counts = integers(repetitions, "each repetition")
    if any(count < 0 for count in counts):
        raise InvalidArgumentError(f"repetitions {counts} must not be negative")
    ndim = max(x.ndim, len(counts))
    pairs = zip((1,) * (ndim - x.ndim) + x.shape, (1,) * (ndim - len(counts)) + counts, strict=True)
    return TensorSpec(map(product, pairs), x.dtype)


def _tile(x: Array, /, *, repetitions: Any) -> Array:
    counts = integers(repetitions, "each repetition")
    if x.flags.carray and len(counts) - counts.count(1) <= 1:
        return np.tile(x, counts)
    # NumPy would copy x, or hold the result for one axis while it builds the next.
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    axes = list(zip((1,) * (x.ndim - len(counts)) + counts, sizes, strict=True))
    pairs = [pair for count, size in axes for pair in ((1, count), (size, size))]
    return _stretched(x, pairs, [count * size for count, size in axes])


def _repeat_rule(
    x: TensorSpec, counts: TensorSpec | None = None, /, *, repeats: Any = None, axis: Any = None
) -> TensorSpec:
    """One count for all elements is the attribute `repeats`. A tensor of counts is the second input."""
    shape, axis = ((product(x.shape),), 0) if axis is None else (x.shape, one_axis(axis, x.ndim))
    if counts is None:
        if integer(repeats, "repeats") < 0:
            raise InvalidArgumentError(f"repeats must not be negative, and is {repeats}")
        return TensorSpec(replaced(shape, axis, product((shape[axis], repeats))), x.dtype)
    if repeats is not None:
        raise InvalidArgumentError("give repeats as an input or as an attribute, not both")
    check_integral(counts, "repeats")
    check_broadcasts_to(counts.shape, (shape[axis],), "repeats")
    return TensorSpec(replaced(shape, axis, None), x.dtype)


def _repeat(x: Array, counts: Array | None = None, /, *, repeats: Any = None, axis: int | None = None) -> Array:
    if counts is not None:
        repeats = counts.astype(np.intp, copy=False)
        if repeats.min(initial=0) < 0 or repeats.sum(dtype=np.float64) >= 2**62:
            raise InvalidArgumentError("repeats must be neither negative nor too many to count")
    elif not (x.flags.carray or blocks.fits(x)):  # NumPy would copy x first
        pairs = [(size, size) for size in x.shape]
        pairs.insert(x.ndim if axis is None else axis % x.ndim + 1, (1, repeats))
        return _stretched(x, pairs, _repeat_rule(TensorSpec(x.shape, x.dtype), repeats=repeats, axis=axis).shape)
    return np.repeat(x, repeats, axis)


def _repeat_demand(x: Array, counts: Array | None = None, /, *, repeats: Any = None, axis: int | None = None) -> int:
    if counts is None or not counts.size:
        return 0
    copies = x.nbytes * (not x.flags.carray) + counts.size * 8 * (counts.dtype != np.intp or not counts.flags.carray)
    return max(0, int(counts.mean(dtype=np.float64) * x.nbytes)) + copies


define("reshape", _reshape_rule, _reshape, allocates=False, demand=reshape_demand)
define("permute_dims", _permute_dims_rule, _permute_dims, **VIEW)
define("expand_dims", _expand_dims_rule, _expand_dims, **VIEW)
define("squeeze", _squeeze_rule, np.squeeze, **VIEW)
define("broadcast_to", _broadcast_to_rule, np.broadcast_to, **VIEW)
define("broadcast_arrays", _broadcast_arrays_rule, _broadcast_arrays, **VIEW)
define("concat", _concat_rule, _concat)
define("stack", _stack_rule, _stack)
define("flip", _flip_rule, np.flip, **VIEW)
define("roll", _roll_rule, _roll_without_copies, specialize=quick_if_small(_roll, _roll_without_copies))
define("tile", _tile_rule, _tile)
define("repeat", _repeat_rule, _repeat, demand=_repeat_demand)
