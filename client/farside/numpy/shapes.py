"""Functions that give another view of the same elements, or say what shape an array has."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, plain
from farside.core.errors import AxisError, InvalidArgumentError
from farside.numpy.conversion import (
    Arr,
    as_array,
    as_arrays,
    axes_of,
    axis_of,
    beside,
    boxed,
    flat,
    op,
    operand,
    shaped_as,
)
from farside.ops.shapes import broadcast, integers, same_size


def _described(a: Any) -> Any:
    return a if isinstance(a := operand(a), Tensor) else np.asarray(a)


def shape(a: Any) -> tuple[int, ...]:
    return _described(a).shape  # type: ignore[no-any-return]


def ndim(a: Any) -> int:
    return _described(a).ndim  # type: ignore[no-any-return]


def size(a: Any, axis: Any = None) -> int:
    sizes = shape(a)
    return math.prod([sizes[own] for own in axes_of(axis, len(sizes))])


def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Arr:
    return as_array(a).reshape(shape, order=order, copy=copy)


def ravel(a: Any, order: str = "C") -> Arr:
    return as_array(a).ravel(order)


def transpose(a: Any, axes: Any = None) -> Arr:
    return as_array(a).transpose(axes)


def matrix_transpose(x: Any, /) -> Arr:
    return as_array(x).mT


def swapaxes(a: Any, axis1: int, axis2: int) -> Arr:
    a = as_array(a)
    order, first, second = list(range(a.ndim)), axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return a.transpose(order)


def moveaxis(a: Any, source: Any, destination: Any) -> Arr:
    a = as_array(a)
    sources, destinations = axes_of(source, a.ndim), axes_of(destination, a.ndim)
    same_size(len(sources), len(destinations), f"source {source} and destination {destination} must name as many axes")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return a.transpose(order)


def rollaxis(a: Any, axis: int, start: int = 0) -> Arr:
    a = as_array(a)
    if not -a.ndim <= start <= a.ndim:
        raise AxisError(f"start {start} is out of range for an array of {a.ndim} dimensions")
    axis, start = axis_of(axis, a.ndim), start + a.ndim * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


def expand_dims(a: Any, axis: Any) -> Arr:
    a = as_array(a)
    rank = a.ndim + len(integers(plain(axis), "axis"))
    new = axes_of(axis, rank)
    return boxed(a[(*[None if place in new else slice(None) for place in range(rank)], ...)])


def squeeze(a: Any, axis: Any = None) -> Arr:
    a = as_array(a)
    if not a.ndim and axis in (None, 0, -1, ()):
        return a
    axes = [own for own, length in enumerate(a.shape) if length == 1] if axis is None else axes_of(axis, a.ndim)
    for own in axes:
        same_size(a.shape[own], 1, f"cannot squeeze axis {own} of shape {a.shape}: its size is not 1")
    return a[(*[0 if own in axes else slice(None) for own in range(a.ndim)], ...)]


def flip(m: Any, axis: Any = None) -> Arr:
    m = as_array(m)
    axes = axes_of(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if own in axes else None) for own in range(m.ndim)])]


def fliplr(m: Any) -> Arr:
    return flip(m, 1)


def flipud(m: Any) -> Arr:
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Arr:
    m = as_array(m)
    same_size(len(axes), 2, f"a rotation is in the plane of two axes, not {axes}")
    first, second = axes_of(axes, m.ndim)
    turns = operator.index(k) % 4
    turned = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(turned, first, second) if turns % 2 else turned


def _at_least(arrays: Any, widen: Callable[[Arr], Arr]) -> Any:
    results = tuple(map(widen, as_arrays(*arrays)))
    return results[0] if len(results) == 1 else results


def atleast_1d(*arys: Any) -> Any:
    return _at_least(arys, lambda x: x if x.ndim else x[None])


def atleast_2d(*arys: Any) -> Any:
    return _at_least(arys, lambda x: x if x.ndim > 1 else x[(None,) * (2 - x.ndim)])


def atleast_3d(*arys: Any) -> Any:
    return _at_least(arys, lambda x: x if x.ndim > 2 else atleast_2d(x)[..., None])


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Arr:
    """A view that cannot be written to."""
    return boxed(as_array(array)._view("broadcast_to", shape=shape))


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Arr, ...]:
    arrays = as_arrays(*args)
    common = broadcast(*[x.shape for x in arrays])
    return tuple([x if x.shape == common else broadcast_to(x, common) for x in arrays])


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Arr:
    """A view that cannot be written to."""
    if (a := as_array(a)).ndim < 2:
        raise InvalidArgumentError(f"a diagonal needs at least two dimensions, not shape {a.shape}")
    return moveaxis(a, (axis1, axis2), (-2, -1))._view("linalg.diagonal", offset=offset)


def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Arr:
    """A view that cannot be written to. It takes no memory of its own unless `x` is not contiguous."""
    if writeable:
        raise InvalidArgumentError("windows overlap, so they cannot be written through; write to slices of the array")
    x, widths = as_array(x), integers(plain(window_shape), "each window's size")
    axes = range(x.ndim) if axis is None else [axis_of(own, x.ndim) for own in integers(plain(axis), "axis")]
    same_size(len(widths), len(axes), f"window_shape {widths} must have one size for each of {len(axes)} axes")
    for own, width in zip(axes, widths, strict=True):
        if x.shape[own] is not None and width > x.shape[own]:
            raise InvalidArgumentError(f"a window of {width} is larger than axis {own} of shape {x.shape}")
        x = x._view("numpy.windows", axis=own, width=width)
    return x


def resize(a: Any, new_shape: Any) -> Arr:
    a, sizes = flat(as_array(a)), integers(plain(new_shape), "each size in new_shape")
    if a.size == 0 or min(sizes, default=1) <= 0:
        return boxed(op("zeros", shape=sizes, dtype=a.dtype, device=beside(a)))
    count = math.prod(sizes)
    return boxed(shaped_as(op("tile", a, repetitions=-(-count // len(a)))[:count], sizes))


def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Arr:
    a = as_array(filt)
    if not trim or set(trim.lower()) - {"f", "b"}:
        raise InvalidArgumentError(f"trim must be 'f', 'b' or both, not {trim!r}")
    key = [slice(None)] * a.ndim
    for own in axes_of(axis, a.ndim):
        used = op("any", a, axis=[other for other in range(a.ndim) if other != own])
        if not used.any():
            key[own] = slice(0)
            continue
        first, last = int(used.argmax()), len(used) - int(used[::-1].argmax())
        key[own] = slice(first if "f" in trim.lower() else None, last if "b" in trim.lower() else None)
    return a[(*key, ...)]


def may_share_memory(a: Any, b: Any, /, max_work: Any = 0) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a._root() is b._root() and 0 not in (a.size, b.size)
    return not (isinstance(a, Tensor) or isinstance(b, Tensor)) and np.may_share_memory(a, b)


def shares_memory(a: Any, b: Any, /, max_work: Any = -1) -> bool:
    if not may_share_memory(a, b) or not isinstance(a, Tensor):
        return may_share_memory(a, b) and np.shares_memory(a, b)
    positions = op("backward.positions", a._root())
    marks = op("zeros", shape=positions.size, dtype=bool, device=positions.device)

    def covered(x: Tensor) -> Arr:
        """Those of the root's elements that a view has some of. It is taken to have all that it reinterprets."""
        found = positions
        for origin in x._chain():
            if origin.key.op.name == "numpy.view":
                break
            if origin.key.op.name not in ("real", "imag"):
                found = op(origin.key.op.name, found, *origin.key.operands, **origin.key.attrs)
        return found

    marks[covered(a)] = True
    return bool(marks[covered(b)].any())
