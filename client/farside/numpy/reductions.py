"""Reductions and running totals, and those that pass over NaNs."""

from __future__ import annotations

import builtins
import functools
import math
from typing import Any

import numpy as np

from farside.array_api.tensor import bound, unary
from farside.core.dtypes import COMPLEX, FLOATING, as_dtype, widened
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy import conversion
from farside.numpy.array_type import ndarray, real_for
from farside.numpy.conversion import (
    Arr,
    as_array,
    axes_of,
    deliver,
    flat_unless,
    inexact,
    op,
    operand,
    refuse_if,
)
from farside.ops.shapes import check_broadcasts_to, product

_COMBINE = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "all": "logical_and",
    "any": "logical_or",
}
PLAIN = (*_COMBINE,)  # the reductions that are one op of the same name
_IDENTITY = {"sum": False, "prod": True, "all": True, "any": False}


def _given(value: Any, default: Any) -> Any:
    return default if value is np._NoValue else value


def _mask(where: Any, a: Arr) -> Arr | None:
    if _given(where, True) is True:
        return None
    check_broadcasts_to((mask := as_array(where, None, a)).shape, a.shape, "where")
    return mask.astype(bool, casting="safe", copy=False)


def hastened(function: Any) -> Any:
    """One of `PLAIN`, whose usual call goes straight to the fast path."""
    ops = functools.lru_cache(lambda axis, keepdims: bound(function.__name__, axis=axis, keepdims=keepdims))

    @functools.wraps(function)
    def run(a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        if type(a) is ndarray and not args and (axis is None or (type(axis) is int and a._spec().shape)):
            if not kwargs:
                return unary(ops(axis, False), a)
            if len(kwargs) == 1 and type(keepdims := kwargs.get("keepdims")) is bool:
                return unary(ops(axis, keepdims), a)
        return function(a, axis, *args, **kwargs)

    return run


def reduce(name: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, initial: Any, where: Any) -> Arr:
    """One of the ops in `_COMBINE`, with all of NumPy's options."""
    a, keepdims, initial = as_array(a), bool(_given(keepdims, False)), _given(initial, None)
    axis = None if not a.ndim and axis in (0, -1) else axis
    if dtype is None and name in ("sum", "prod") and getattr(out, "dtype", None) is not None:
        dtype = out.dtype if np.can_cast(a.dtype, out.dtype) else None
    attrs = {}
    if dtype is not None and name in ("sum", "prod"):
        a, attrs = real_for(a, as_dtype(dtype)), {"dtype": dtype}
    elif dtype is not None:
        a = a.astype(dtype, copy=False)
    if (mask := _mask(where, a)) is not None:
        if initial is None and name not in _IDENTITY:
            raise InvalidArgumentError(f"{name} has no identity, so with where= it needs initial=")
        a = conversion.where(mask, a, _IDENTITY[name] if name in _IDENTITY else as_array(initial, a.dtype, a))
    if initial is not None and name not in _IDENTITY and a.size == 0:
        result = op("sum", a, axis=axis, dtype=a.dtype, keepdims=keepdims)
        return deliver(op("full_like", result, as_array(initial, a.dtype, a)), out)
    result = op(name, a, axis=axis, keepdims=keepdims, **attrs)
    if initial is not None:
        result = op(_COMBINE[name], result, as_array(initial, result.dtype, result))
    return result if out is None else deliver(result, out)


def sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Arr:
    return reduce("sum", a, axis, dtype, out, keepdims, initial, where)


def prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Arr:
    return reduce("prod", a, axis, dtype, out, keepdims, initial, where)


def max(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Arr:
    return reduce("max", a, axis, None, out, keepdims, initial, where)


def min(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Arr:
    return reduce("min", a, axis, None, out, keepdims, initial, where)


def all(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Arr:
    return reduce("all", a, axis, None, out, keepdims, None, where)


def any(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Arr:
    return reduce("any", a, axis, None, out, keepdims, None, where)


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Arr:
    a = as_array(a)
    return deliver(max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims), out, "same_kind")


def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Arr:
    return sum(as_array(a, bool), axis, keepdims=keepdims)


def _position(name: str, a: Any, axis: Any, out: Any, keepdims: Any) -> Arr:
    a = as_array(a)
    axis = None if not a.ndim and axis in (0, -1) else axis
    return deliver(op(name, a, axis=axis, keepdims=bool(_given(keepdims, False))), out)


def argmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Arr:
    return _position("argmax", a, axis, out, keepdims)


def argmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Arr:
    return _position("argmin", a, axis, out, keepdims)


def _count(a: Arr, axis: Any, keepdims: Any, mask: Arr | None) -> Any:
    """How many elements go into each result: one number, unless a mask or an unknown size says otherwise."""
    if mask is not None:
        return sum(mask if mask.shape == a.shape else op("broadcast_to", mask, shape=a.shape), axis, keepdims=keepdims)
    size = product([a.shape[own] for own in axes_of(axis, a.ndim)])
    return sum(op("full_like", a, True, dtype=bool), axis, keepdims=keepdims) if size is None else size


def _share(total: Arr, among: Any, dtype: Any) -> Arr:
    return (total / (among if isinstance(among, int | float) else among.astype(np.float64))).astype(dtype, copy=False)


def _mean(a: Arr, axis: Any, dtype: Any, keepdims: Any, mask: Arr | None) -> Arr:
    if dtype is None and mask is None:
        return op("mean", a, axis=axis, keepdims=bool(_given(keepdims, False)))
    dtype = inexact(a.dtype) if dtype is None else as_dtype(dtype)
    total = sum(a, axis, widened(dtype), keepdims=keepdims, where=True if mask is None else mask)
    return _share(total, _count(a, axis, keepdims, mask), dtype)


def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Arr:
    a = as_array(a)
    return deliver(_mean(a, axis, dtype, keepdims, _mask(where, a)), out)


def _spread(
    name: str,
    a: Any,
    axis: Any,
    dtype: Any,
    out: Any,
    ddof: Any,
    keepdims: Any,
    where: Any,
    centre: Any,
    correction: Any,
) -> Arr:
    a, keepdims, centre = as_array(a), bool(_given(keepdims, False)), _given(centre, None)
    if _given(correction, None) is not None:
        if ddof != 0:
            raise InvalidArgumentError("give ddof or correction, not both")
        ddof = correction
    mask, ddof = _mask(where, a), conversion.on_host(ddof)
    if nans := name.startswith("nan") and a.dtype in FLOATING:
        mask = _present(a, dtype, mask)
    name, count = name.removeprefix("nan"), _count(a, axis, keepdims, mask)
    if mask is None and centre is None and dtype is None and not (isinstance(count, int) and count <= ddof):
        return deliver(op(name, a, axis=axis, correction=ddof, keepdims=keepdims), out)
    result_dtype = inexact(a.dtype) if dtype is None else as_dtype(dtype)
    gaps = a - (_mean(a, axis, widened(result_dtype), True, mask) if centre is None else operand(centre))
    gaps = gaps if mask is None else conversion.where(mask, gaps, 0)  # first, so that no NaN gets into a gradient
    if gaps.dtype in COMPLEX:
        squares = op("square", op("real", gaps)) + op("square", op("imag", gaps))
        result_dtype = op("real", a).dtype if dtype is None else result_dtype
    else:
        squares = op("square", gaps)
    del gaps
    freedom = builtins.max(count - ddof, 0) if isinstance(count, int) else op("maximum", count - ddof, 0)
    result = _share(sum(squares, axis, widened(result_dtype), keepdims=keepdims), freedom, widened(result_dtype))
    result = conversion.where(freedom > 0, result, math.nan) if nans else result
    return deliver((op("sqrt", result) if name == "std" else result).astype(result_dtype, copy=False), out)


def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Arr:
    return _spread("var", a, axis, dtype, out, ddof, keepdims, where, mean, correction)


def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Arr:
    return _spread("std", a, axis, dtype, out, ddof, keepdims, where, mean, correction)


def _running(name: str, a: Any, axis: Any, dtype: Any, out: Any, include_initial: bool = False) -> Arr:
    a = as_array(a) if dtype is None else real_for(as_array(a), as_dtype(dtype))
    return deliver(op(name, a, axis=axis, dtype=dtype, include_initial=include_initial), out)


def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Arr:
    return _running("cumulative_sum", *flat_unless(a, axis), dtype, out)


def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Arr:
    return _running("cumulative_prod", *flat_unless(a, axis), dtype, out)


def cumulative_sum(
    x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Arr:
    return _running("cumulative_sum", x, axis, dtype, out, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Arr:
    return _running("cumulative_prod", x, axis, dtype, out, include_initial)


# Passing over NaNs


def _filled(a: Any, value: float) -> Arr:
    return conversion.where(op("isnan", a), value, a) if (a := as_array(a)).dtype in FLOATING else a


def _present(a: Arr, dtype: Any, mask: Arr | None) -> Arr:
    if dtype is not None and as_dtype(dtype) not in FLOATING:
        raise DTypeError(f"the array is of {a.dtype}, so dtype must be inexact too, not {as_dtype(dtype)}")
    return a == a if mask is None else mask & (a == a)


def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Arr:
    return sum(_filled(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Arr:
    return prod(_filled(a, 1), axis, dtype, out, keepdims, initial, where)


def nancumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Arr:
    return cumsum(_filled(a, 0), axis, dtype, out)


def nancumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Arr:
    return cumprod(_filled(a, 1), axis, dtype, out)


def _nanextreme(name: str, a: Any, axis: Any, out: Any, keepdims: Any, initial: Any, where: Any) -> Arr:
    a, worst = as_array(a), math.inf if name == "min" else -math.inf
    if a.dtype not in FLOATING:
        return reduce(name, a, axis, None, out, keepdims, initial, where)
    start = _given(initial, None)
    start = None if start is None else as_array(start, a.dtype, a)
    result = reduce(
        name, _filled(a, worst), axis, None, None, keepdims, start if start is None else _filled(start, worst), where
    )
    found = any(a == a, axis, keepdims=keepdims, where=where)
    return deliver(conversion.where(found if start is None else found | (start == start), result, math.nan), out)


def nanmax(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Arr:
    return _nanextreme("max", a, axis, out, keepdims, initial, where)


def nanmin(
    a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = None, where: Any = True
) -> Arr:
    return _nanextreme("min", a, axis, out, keepdims, initial, where)


def _searchable(a: Any, axis: Any, worst: float) -> Arr:
    if (a := as_array(a)).dtype in FLOATING and a.size != 0:
        refuse_if(all(op("isnan", a), axis), "All-NaN slice encountered")
    return _filled(a, worst)


def nanargmax(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Arr:
    return argmax(_searchable(a, axis, -math.inf), axis, out, keepdims=keepdims)


def nanargmin(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Arr:
    return argmin(_searchable(a, axis, math.inf), axis, out, keepdims=keepdims)


def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Arr:
    a = as_array(a)
    mask = _mask(where, a)
    return deliver(_mean(a, axis, dtype, keepdims, _present(a, dtype, mask) if a.dtype in FLOATING else mask), out)


def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Arr:
    return _spread("nanvar", a, axis, dtype, out, ddof, keepdims, where, mean, correction)


def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Arr:
    return _spread("nanstd", a, axis, dtype, out, ddof, keepdims, where, mean, correction)
