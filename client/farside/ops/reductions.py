"""Ops that reduce or accumulate along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, EXACT, FLOATING, HALF, UNSIGNED, Array, DType, as_dtype, float_info, widened
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.blocks import blockwise, fits, fold, quick_if_small
from farside.ops.folds import folding
from farside.ops.shapes import (
    INDEX,
    check_keeps_imaginary,
    conversion_bytes,
    elements,
    flag,
    many_axes,
    number,
    one_axis,
    reduced,
    replaced,
)
from farside.ops.table import Kernel, Rule, define


def _total_dtype(x: TensorSpec | Array, dtype: Any) -> DType:
    if dtype is None:
        return as_dtype("uint64" if x.dtype in UNSIGNED else "int64" if x.dtype in EXACT else x.dtype)
    check_keeps_imaginary(x.dtype, as_dtype(dtype))
    return as_dtype(dtype)


def _total_rule(x: TensorSpec, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False) -> TensorSpec:
    return TensorSpec(reduced(x.shape, many_axes(axis, x.ndim), keepdims), _total_dtype(x, dtype))


def _truth_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False) -> TensorSpec:
    return _total_rule(x, axis=axis, dtype="bool", keepdims=keepdims)


def _extreme_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False) -> TensorSpec:
    axes = many_axes(axis, x.ndim)
    if any(x.shape[place] == 0 for place in axes):
        raise InvalidArgumentError(f"an empty axis of shape {x.shape} has no largest or smallest element")
    return TensorSpec(reduced(x.shape, axes, keepdims), x.dtype)


def _position_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False) -> TensorSpec:
    axis = None if axis is None else one_axis(axis, x.ndim)
    return TensorSpec(_extreme_rule(x, axis=axis, keepdims=keepdims).shape, INDEX)


def _reduction(ufunc: np.ufunc, default: Any = None) -> Kernel:
    reduce: Kernel = ufunc.reduce
    return lambda x, axis=None, dtype=default, keepdims=False: reduce(x, axis, dtype, None, keepdims)


def _total_for(ufunc: np.ufunc, general: Kernel) -> Callable[..., Kernel]:
    def specialize(x: TensorSpec, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Kernel:
        if _total_dtype(x, dtype) in HALF:
            return functools.partial(general, axis=axis, dtype=dtype, keepdims=keepdims)
        reduce: Kernel = ufunc.reduce
        return lambda x: reduce(x, axis, dtype, None, keepdims)

    return specialize


def _total(ufunc: np.ufunc) -> Kernel:
    def kernel(x: Array, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Array:
        return fold(np.asarray, [x], many_axes(axis, x.ndim), keepdims, _total_dtype(x, dtype), ufunc)

    return kernel


def _unless_half(quick: Kernel, general: Kernel) -> Callable[..., Kernel]:
    def specialize(x: TensorSpec, /, **attrs: Any) -> Kernel:
        kernel = general if _total_dtype(x, attrs.get("dtype")) in HALF else quick
        return functools.partial(kernel, **attrs) if attrs else kernel

    return specialize


def _position(method: Kernel) -> Kernel:
    """NumPy would first copy all of a tensor whose lanes are not contiguous, or that is read-only."""

    def in_all(x: Array) -> Any:
        if fits(x) or x.flags.carray:
            return method(x)
        first, second = np.array_split(x.squeeze(), 2)
        found = [in_all(first), first.size + in_all(second)]
        return found[method(x.flat[found])]

    def kernel(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Any:
        result: Any = _position_rule(TensorSpec(x.shape, x.dtype), axis=axis, keepdims=keepdims)
        if axis is None:
            return np.reshape(in_all(x), result.shape)
        lanes = np.moveaxis(x, axis, -1)
        if lanes.flags.carray:
            return method(x, axis, keepdims=keepdims)
        return blockwise(
            lambda block: method(block, -1) if fits(block) else in_all(block),  # a larger block is a single lane
            [(lanes, [*range(x.ndim - 1), None])],
            TensorSpec(lanes.shape[:-1], INDEX),
        ).reshape(result.shape)

    return kernel


def _mean_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False) -> TensorSpec:
    return _total_rule(x, axis=axis, dtype=x.dtype if x.dtype in FLOATING else "float64", keepdims=keepdims)


def _spread_rule(x: TensorSpec, /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False) -> TensorSpec:
    if not math.isfinite(number(correction, "correction")):
        raise InvalidArgumentError(f"correction must be finite, not {correction}")
    mean = _mean_rule(x, axis=axis, keepdims=keepdims)
    return TensorSpec(mean.shape, float_info(mean.dtype).dtype)


def _undefined(spec: Any) -> Array:
    """What a statistic of too few elements is. NumPy would warn as well."""
    return np.full(spec.shape, complex(math.nan, math.nan) if spec.dtype in COMPLEX else math.nan, spec.dtype)


def _mean(x: Array, /, *, axis: Any = None, keepdims: Any = False) -> Any:
    if not x.size:
        return _undefined(_mean_rule(TensorSpec(x.shape, x.dtype), axis=axis, keepdims=keepdims))
    if x.dtype.char in "fd" and x.size <= 1 << 24:  # The same result, without the microseconds of NumPy's wrapper.
        total = np.add.reduce(x, axis, keepdims=keepdims)
        total /= x.size // total.size
        return total
    if x.dtype in HALF:
        axes = many_axes(axis, x.ndim)
        return fold(np.asarray, [x], axes, keepdims, x.dtype, finish=lambda total: total / elements(x, axes))
    return x.mean(axis, keepdims=keepdims)


def squared_distance(x: Array, centre: Array) -> Any:
    gap = np.asarray(x - centre)
    return np.square(gap.real) + np.square(gap.imag) if gap.dtype in COMPLEX else np.square(gap, gap)


def _variance(x: Array, axis: Any, *, ddof: float, keepdims: bool, then: Kernel = np.asarray) -> Array:
    axes, dtype = many_axes(axis, x.ndim), _mean_rule(TensorSpec(x.shape, x.dtype)).dtype
    count = elements(x, axes)
    mean = fold(np.asarray, [x], axes, True, widened(dtype), finish=lambda total: total / count)
    real = float_info(dtype).dtype
    return fold(squared_distance, [x, mean], axes, keepdims, real, finish=lambda total: then(total / (count - ddof)))


def _spread_workspace(x: TensorSpec, /, *, axis: Any = None, **attrs: Any) -> int:
    mean = _mean_rule(x, axis=axis)
    return elements(mean) * widened(mean.dtype).itemsize


def _spread(method: Kernel) -> Kernel:
    def kernel(x: Array, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Any:
        if not x.size or math.prod([x.shape[place] for place in many_axes(axis, x.ndim)]) <= correction:
            return _undefined(_spread_rule(TensorSpec(x.shape, x.dtype), axis=axis, keepdims=keepdims))
        return method(x, axis, ddof=correction, keepdims=keepdims)

    return kernel


def _cumulative_rule(
    x: TensorSpec, /, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
) -> TensorSpec:
    shape = x.shape or (1,)
    if axis is None and x.ndim > 1:
        raise InvalidArgumentError(f"say which axis of shape {x.shape} to accumulate along, with axis=")
    axis = one_axis(0 if axis is None else axis, len(shape))
    size, extra = shape[axis], flag(include_initial, "include_initial")
    return TensorSpec(replaced(shape, axis, None if size is None else size + extra), _total_dtype(x, dtype))


def _cumulative(function: Kernel) -> Kernel:
    def kernel(x: Array, /, *, dtype: Any = None, **attrs: Any) -> Any:
        dtype = _total_dtype(x, dtype)
        return function(x, dtype=widened(dtype), **attrs).astype(dtype, copy=False)

    return kernel


def _cumulative_workspace(x: TensorSpec, /, **attrs: Any) -> int:
    """NumPy converts the whole input first, and joins the initial value on afterwards."""
    result = _cumulative_rule(x, **attrs)
    wide = widened(result.dtype)
    joined = elements(result) * wide.itemsize if attrs.get("include_initial") else 0
    return max(conversion_bytes(x, wide), joined) + conversion_bytes(result, wide)


def _define_folding(name: str, rule: Rule, kernel: Kernel) -> None:
    special = folding(name, rule, lambda x, **attrs: functools.partial(kernel, **attrs))
    define(name, rule, kernel, specialize=special, reduces=True)


for _name, _ufunc, _running in (("sum", np.add, np.cumulative_sum), ("prod", np.multiply, np.cumulative_prod)):
    _kernel = _total(_ufunc)
    _special = folding(_name, _total_rule, _total_for(_ufunc, _kernel))
    define(_name, _total_rule, _kernel, specialize=_special, reduces=True)
    _kernel = _cumulative(_running)
    define(
        f"cumulative_{_name}",
        _cumulative_rule,
        _kernel,
        specialize=_unless_half(_running, _kernel),
        workspace=_cumulative_workspace,
    )
for _name in ("argmax", "argmin"):
    _kernel = _position(getattr(np.ndarray, _name))
    define(_name, _position_rule, _kernel, specialize=quick_if_small(getattr(np.ndarray, _name), _kernel), reduces=True)
for _name, _then in (("var", np.asarray), ("std", np.sqrt)):
    _kernel = _spread(functools.partial(_variance, then=_then))
    _quick = _spread(getattr(np.ndarray, _name))
    define(_name, _spread_rule, _kernel, specialize=quick_if_small(_quick, _kernel), workspace=_spread_workspace)
_define_folding("max", _extreme_rule, _reduction(np.maximum))
_define_folding("min", _extreme_rule, _reduction(np.minimum))
_define_folding("all", _truth_rule, _reduction(np.logical_and, bool))
_define_folding("any", _truth_rule, _reduction(np.logical_or, bool))
_define_folding("mean", _mean_rule, _mean)
