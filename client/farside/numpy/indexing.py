"""Picking and placing elements, and making the indices to do it with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from farside.array_api.keys import as_integers
from farside.array_api.tensor import Tensor, plain, shaped
from farside.array_api.variable import Variable
from farside.core.dtypes import BOOLEAN, EXACT, INTEGRAL, result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from farside.numpy import conversion
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    NUMBERS,
    Arr,
    along,
    as_array,
    as_arrays,
    axis_of,
    beside,
    boxed,
    deliver,
    downloaded,
    flat,
    flat_unless,
    op,
    operand,
    ops,
    part,
    refuse_if,
)
from farside.numpy.creation import arange, ones, zeros, zeros_like
from farside.numpy.shapes import diagonal, resize
from farside.ops.shapes import choice, integers, same_size

P = ParamSpec("P")


def _positions(indices: Any, like: Arr, size: int, mode: str) -> Any:
    choice(mode, "mode", "raise", "wrap", "clip")
    indices = operand(as_integers(indices), like)
    indices = indices if isinstance(indices, Tensor) else np.asarray(indices)
    if indices.dtype not in EXACT:
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    indices = indices.astype(np.int64, copy=False)
    if mode == "clip":
        return op("minimum", op("maximum", indices, 0, device=beside(like)), size - 1)
    return indices % max(size, 1) if mode == "wrap" else indices


def _target(a: Any) -> Arr:
    if not isinstance(a, Tensor):
        raise DTypeError(f"only an array can be written to, not {type(a).__name__}")
    if isinstance(a, Variable):
        raise DTypeError("this function cannot write to a variable; index it, or use its assign")
    return as_array(a)


def _writer(function: Callable[P, None]) -> Callable[P, None]:
    """For one that writes to its first argument. If that is NumPy's array, NumPy does the work."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        if not args or not isinstance(args[0], np.ndarray):
            return function(*args, **kwargs)
        given, options = downloaded((args, kwargs), "writing to a NumPy array")
        getattr(np, function.__name__)(*given, **options)

    return run


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Arr:
    a, axis = flat_unless(as_array(a, None, indices), axis)
    return deliver(op("take", a, _positions(indices, a, a.shape[axis], mode), axis=axis), out)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Arr:
    arr, indices = as_arrays(arr, indices)
    arr, axis = flat_unless(arr, axis)
    if indices.dtype not in INTEGRAL:
        raise OutOfRangeError(f"indices must be integers, not {indices.dtype}")
    return op("take_along_axis", arr, indices, axis=axis)


@_writer
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    a = _target(a)
    a.flat[_positions(ind, a, a.size, mode).reshape(-1)] = v


@_writer
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    arr = _target(arr)
    indices = as_array(indices, None, arr)
    if axis is None:
        arr.flat[indices] = op("broadcast_to", as_array(values, None, arr), shape=indices.shape)
        return
    same_size(indices.ndim, arr.ndim, f"indices of shape {indices.shape} must have as many dimensions as {arr.shape}")
    key = [along(arange(size, like=arr), own, arr.ndim) for own, size in enumerate(arr.shape)]
    key[axis_of(axis, arr.ndim)] = indices
    arr[tuple(key)] = values


def _mask_for(a: Arr, mask: Any) -> Arr:
    mask = as_array(mask, bool, a)
    same_size(mask.size, a.size, f"a mask of shape {mask.shape} does not have the size of the array, {a.shape}")
    return mask.reshape(a.shape)


@_writer
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    a = _target(a)
    mask, values = _mask_for(a, mask), as_array(values, a.dtype, a)
    if values.size != 0:
        a[...] = conversion.where(mask, resize(values, a.shape if values.size > 1 else ()), a)


@_writer
def place(arr: Any, mask: Any, vals: Any) -> None:
    arr = _target(arr)
    mask, vals = _mask_for(arr, mask), as_array(vals, arr.dtype, arr)
    if vals.size == 0:
        refuse_if(mask, "there are no values to place")
    else:
        arr[mask] = resize(vals, int(mask.sum()) if vals.size > 1 else ())


@_writer
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst = _target(dst)
    weak = type(src) in NUMBERS and result_dtype(dst.dtype, src) == dst.dtype
    src = as_array(src, dst.dtype if weak else None, dst).astype(dst.dtype, casting=casting, copy=False)
    dst[...] = src if where is True else conversion.where(operand(where), src, dst)


@_writer
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if (a := _target(a)).ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise InvalidArgumentError(f"expected a matrix, or an array whose sizes are all equal, not shape {a.shape}")
    rows = columns = arange(min(a.shape), like=a)
    if wrap and a.ndim == 2 and a.shape[1]:
        positions = arange(0, a.size, a.shape[1] + 1, like=a)
        rows, columns = divmod(positions, a.shape[1])
    if (values := as_array(val, None, a)).size != 0:
        a[(rows, *[columns] * (a.ndim - 1))] = resize(values, len(rows) if values.size > 1 else ())


def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise InvalidArgumentError("give both x and y, or neither")
    return boxed(conversion.where(operand(condition), operand(x), operand(y)))


def nonzero(a: Any) -> tuple[Arr, ...]:
    return tuple(ops("nonzero", as_array(a)))


def flatnonzero(a: Any) -> Arr:
    return nonzero(flat(as_array(a)))[0]


def argwhere(a: Any) -> Arr:
    a = as_array(a)
    return op("stack", *nonzero(a), axis=1) if a.ndim else part(argwhere(flat(a)), 1, 0, 0)


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Arr:
    condition, a = as_arrays(condition, a)
    a, axis = flat_unless(a, axis)
    same_size(condition.ndim, 1, f"the condition must be a vector, not of shape {condition.shape}")
    if len(condition) > a.shape[axis]:
        refuse_if(condition[a.shape[axis] :], f"the condition picks beyond the size {a.shape[axis]}", OutOfRangeError)
    mask = condition[: a.shape[axis]].astype(bool, copy=False)
    return deliver(part(a, axis, 0, len(mask))[(slice(None),) * axis + (mask,)], out)


def extract(condition: Any, arr: Any) -> Arr:
    condition, arr = as_arrays(condition, arr)
    return compress(flat(condition), arr)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Arr:
    same_size(len(condlist), len(choicelist), "there must be as many choices as conditions")
    if not len(condlist):
        raise InvalidArgumentError("there must be at least one condition")
    conditions, choices = as_arrays(*condlist), [operand(x) for x in (*choicelist, default)]
    if any(condition.dtype not in BOOLEAN for condition in conditions):
        raise DTypeError("every condition must be a boolean array")
    dtype = result_dtype(*[x if type(x) in NUMBERS else shaped(x).dtype for x in choices])
    result = as_array(choices.pop(), dtype, conditions[0])
    for condition, chosen in zip(reversed(conditions), reversed(choices), strict=True):
        result = conversion.where(condition, chosen, result)
    return boxed(result)


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Arr:
    a, choices = as_array(a, None, conversion.first_tensor([choices])), list(choices)
    positions = _positions(a, a, len(choices), mode)
    if mode == "raise":
        refuse_if((positions < 0) | (positions >= len(choices)), f"a choice is not between 0 and {len(choices) - 1}")
    return deliver(select([positions == n for n in range(len(choices))], choices, choices[0])[()], out)


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Arr:
    x = as_array(x)
    single = not isinstance(condlist, list | tuple) and as_array(condlist).ndim == x.ndim
    if isinstance(condlist, list | tuple) and x.ndim and condlist and isinstance(condlist[0], bool | np.bool_):
        single = True
    masks = [as_array(mask, bool, x) for mask in ([condlist] if single else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~op("stack", *masks).any(0))
    same_size(len(funclist), len(masks), f"{len(masks)} conditions need as many functions, or one more")
    result = zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        if not callable(function):
            result[mask] = function
        elif (chosen := x[mask]).size != 0:
            result[mask] = function(chosen, *args, **kw)
    return result


def diag(v: Any, k: int = 0) -> Arr:
    if (v := as_array(v)).ndim == 2:
        return diagonal(v, k)
    same_size(v.ndim, 1, f"expected a vector or a matrix, not shape {v.shape}")
    result, positions = zeros((len(v) + abs(k),) * 2, v.dtype, like=v), arange(len(v), like=v)
    result[positions + max(0, -k), positions + max(0, k)] = v
    return result


def diagflat(v: Any, k: int = 0) -> Arr:
    return diag(flat(as_array(v)), k)


def _matrix(m: Any) -> Arr:
    return op("broadcast_to", m, shape=m.shape * 2) if (m := as_array(m)).ndim == 1 else m


def tril(m: Any, k: int = 0) -> Arr:
    return op("tril", _matrix(m), k=k)


def triu(m: Any, k: int = 0) -> Arr:
    return op("triu", _matrix(m), k=k)


def mask_indices(n: int, mask_func: Callable[..., Any], k: int = 0) -> tuple[Arr, ...]:
    return nonzero(mask_func(ones((n, n), int), k))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Arr, ...]:
    return nonzero(tril(ones((n, n if m is None else m), bool), k))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Arr, ...]:
    return nonzero(triu(ones((n, n if m is None else m), bool), k))


def _mask_like(arr: Any) -> Arr:
    same_size(arr.ndim, 2, f"expected a matrix, not shape {arr.shape}")
    return ones(arr.shape, bool, like=arr)


def tril_indices_from(arr: Any, k: int = 0) -> tuple[Arr, ...]:
    return nonzero(tril(_mask_like(arr), k))


def triu_indices_from(arr: Any, k: int = 0) -> tuple[Arr, ...]:
    return nonzero(triu(_mask_like(arr), k))


def diag_indices(n: int, ndim: int = 2) -> tuple[Arr, ...]:
    return (arange(n),) * ndim


def diag_indices_from(arr: Any) -> tuple[Arr, ...]:
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise InvalidArgumentError(f"expected two or more dimensions of equal size, not shape {arr.shape}")
    return (arange(len(arr), like=arr),) * arr.ndim  # type: ignore[no-any-return]


def ix_(*args: Any) -> tuple[Arr, ...]:
    lines = as_arrays(*map(as_integers, args))
    if any(line.ndim != 1 for line in lines):
        raise InvalidArgumentError("each index of a cross product must be a vector")
    lines = [flatnonzero(x) if x.dtype in BOOLEAN else x for x in lines]
    return tuple([x[(None,) * n + (...,) + (None,) * (len(lines) - n - 1)] for n, x in enumerate(lines)])


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Arr, ...]:
    indices, sizes = as_array(indices), integers(plain(shape), "each size in shape")
    if indices.dtype not in EXACT:
        raise DTypeError(f"indices must be integers, not {indices.dtype}")
    choice(order, "order", "C", "F")
    return tuple(borrow("unravel_index", indices, sizes, order, shapes=[None] * len(sizes), dtype=np.int64, along=()))


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Arr:
    dims, arrays = integers(plain(dims), "each size in dims"), as_arrays(*multi_index)
    np.ravel_multi_index([np.zeros(0, x.dtype) for x in arrays], dims, mode, order)  # type: ignore[call-overload]
    index = op("stack", *[x.astype(np.int64) for x in ops("broadcast_arrays", *arrays)])
    return borrow("ravel_multi_index", index, dims, mode, order, shapes=[index.shape[1:]], dtype=np.int64)[0]
