"""Ops that reduce or accumulate along axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.core.dtypes import Array, DType, as_dtype
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import INDEX, check_keeps_imaginary, flag, many_axes, number, one_axis, reduced, replaced
from farside.ops.table import Kernel, define


def _total_dtype(x: TensorSpec, dtype: Any) -> DType:
    if dtype is None:
        return as_dtype({"b": "int64", "i": "int64", "u": "uint64"}.get(x.dtype.kind, x.dtype))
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


def _mean_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False) -> TensorSpec:
    return _total_rule(x, axis=axis, dtype=x.dtype if x.dtype.kind in "fc" else "float64", keepdims=keepdims)


def _spread_rule(x: TensorSpec, /, *, axis: Any = None, correction: Any = 0.0, keepdims: Any = False) -> TensorSpec:
    if not math.isfinite(number(correction, "correction")):
        raise InvalidArgumentError(f"correction must be finite, not {correction}")
    mean = _mean_rule(x, axis=axis, keepdims=keepdims)
    return TensorSpec(mean.shape, np.finfo(mean.dtype).dtype)


def _undefined(spec: Any) -> Array:
    """What a statistic of too few elements is. NumPy would warn as well."""
    return np.full(spec.shape, complex(math.nan, math.nan) if spec.dtype.kind == "c" else math.nan, spec.dtype)


def _mean(x: Array, /, *, axis: Any = None, keepdims: Any = False) -> Any:
    if not x.size:
        return _undefined(_mean_rule(TensorSpec(x.shape, x.dtype), axis=axis, keepdims=keepdims))
    if x.dtype.char in "fd" and x.size <= 1 << 24:  # The same result, without the microseconds of NumPy's wrapper.
        total = np.add.reduce(x, axis, keepdims=keepdims)
        return total / (x.size // total.size)
    return x.mean(axis, keepdims=keepdims)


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


define("sum", _total_rule, _reduction(np.add))
define("prod", _total_rule, _reduction(np.multiply))
define("max", _extreme_rule, _reduction(np.maximum))
define("min", _extreme_rule, _reduction(np.minimum))
define("all", _truth_rule, _reduction(np.logical_and, bool))
define("any", _truth_rule, _reduction(np.logical_or, bool))
define("argmax", _position_rule, np.ndarray.argmax)
define("argmin", _position_rule, np.ndarray.argmin)
define("mean", _mean_rule, _mean)
define("var", _spread_rule, _spread(np.ndarray.var))
define("std", _spread_rule, _spread(np.ndarray.std))
define("cumulative_sum", _cumulative_rule, np.cumulative_sum)
define("cumulative_prod", _cumulative_rule, np.cumulative_prod)
