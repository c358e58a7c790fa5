"""Ops that make a tensor from attributes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN, INTEGRAL, Array, DType, as_dtype
from farside.core.errors import DTypeError, IntegerOverflowError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import (
    check_broadcasts_to,
    check_keeps_imaginary,
    diagonal_offset,
    elements,
    flag,
    integer,
    integers,
    number,
)
from farside.ops.table import define


def _or_float64(dtype: Any) -> DType:
    return as_dtype("float64" if dtype is None else dtype)


def _blank_rule(*, shape: Any, dtype: Any = None) -> TensorSpec:
    return TensorSpec(integers(shape, "each size in shape"), _or_float64(dtype))


def _full_rule(fill: TensorSpec, /, *, shape: Any, dtype: Any = None) -> TensorSpec:
    return _full_like_rule(TensorSpec(integers(shape, "each size in shape"), fill.dtype), fill, dtype=dtype)


def _full(fill: Array, /, *, shape: Any, dtype: Any = None) -> Array:
    return np.full(shape, fill, dtype)


def _full_like_rule(x: TensorSpec, fill: TensorSpec, /, *, dtype: Any = None) -> TensorSpec:
    result = TensorSpec(x.shape, x.dtype if dtype is None else dtype)
    check_broadcasts_to(fill.shape, x.shape, "the fill value")
    check_keeps_imaginary(fill.dtype, result.dtype)
    return result


def _full_like(x: Array, fill: Array, /, *, dtype: Any = None) -> Array:
    return np.full(x.shape, fill, x.dtype if dtype is None else dtype)


def _arange_rule(*, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> TensorSpec:
    if stop is None:
        start, stop = 0, start
    bounds = (number(start, "start"), number(stop, "stop"), number(step, "step"))
    if step == 0:
        raise InvalidArgumentError("step must not be zero")
    steps = (stop - start) / step
    if not math.isfinite(steps):
        raise InvalidArgumentError(f"a range from {start} to {stop} in steps of {step} has no finite length")
    # A quotient that underflows still leaves room for `start` itself.
    length = max(math.ceil(steps), int(stop > start if step > 0 else stop < start))
    if dtype is None:
        dtype = "int64" if all(isinstance(bound, int) for bound in bounds) else "float64"
    result = TensorSpec((length,), dtype)
    if result.dtype in BOOLEAN:
        raise DTypeError("a range needs a numeric dtype, not bool")
    if result.dtype in INTEGRAL and length:
        limits = np.iinfo(result.dtype)
        if not all(limits.min <= int(end) <= limits.max for end in (start, start + step * (length - 1))):
            raise IntegerOverflowError(f"a range from {start} to {stop} does not fit {result.dtype}")
    return result


def _arange(*, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    dtype = _arange_rule(start=start, stop=stop, step=step, dtype=dtype).dtype
    return np.arange(0, start, step, dtype=dtype) if stop is None else np.arange(start, stop, step, dtype=dtype)


def _linspace_rule(*, start: Any, stop: Any, num: Any, dtype: Any = None, endpoint: Any = True) -> TensorSpec:
    if not isinstance(start, int | float | complex) or not isinstance(stop, int | float | complex):
        raise DTypeError(f"start and stop must be numbers, not {start!r} and {stop!r}")
    flag(endpoint, "endpoint")
    natural = np.result_type(1.0 * start, 1.0 * stop)
    result = TensorSpec((integer(num, "num"),), natural if dtype is None else dtype)
    check_keeps_imaginary(natural, result.dtype)
    return result


def _linspace(*, start: Any, stop: Any, num: int, dtype: Any = None, endpoint: bool = True) -> Any:
    start, stop = (float(end) if isinstance(end, int) else end for end in (start, stop))
    return np.linspace(start, stop, num, endpoint=endpoint, dtype=dtype)


def _linspace_workspace(*, dtype: Any = None, **attrs: Any) -> int:
    natural = _linspace_rule(**attrs)
    return 0 if dtype is None or as_dtype(dtype) == natural.dtype else natural.nbytes or 0


def _eye_rule(*, n_rows: Any, n_cols: Any = None, k: Any = 0, dtype: Any = None) -> TensorSpec:
    diagonal_offset(k, "k", None, None)
    shape = (integer(n_rows, "n_rows"), n_rows if n_cols is None else integer(n_cols, "n_cols"))
    return TensorSpec(shape, _or_float64(dtype))


def _eye(*, n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    n_cols = n_rows if n_cols is None else n_cols
    return np.eye(n_rows, n_cols, diagonal_offset(k, "k", n_rows, n_cols), _or_float64(dtype))


def _triangle_rule(x: TensorSpec, /, *, k: Any = 0) -> TensorSpec:
    diagonal_offset(k, "k", None, None)
    if x.ndim < 2:
        raise InvalidArgumentError(f"a triangle is cut from a matrix or a stack of them, not from shape {x.shape}")
    return x


def _triangle_workspace(x: TensorSpec, /, *, k: int = 0) -> int:
    """A mask of one matrix, and the numbers of its rows and columns."""
    return elements(x, [-2, -1]) + 4 * (elements(x, [-2]) + elements(x, [-1])) if elements(x) else 0


def _tril(x: Array, /, *, k: int = 0) -> Array:
    return np.tril(x, diagonal_offset(k, "k", *x.shape[-2:])) if x.size else x


def _triu(x: Array, /, *, k: int = 0) -> Array:
    return np.triu(x, diagonal_offset(k, "k", *x.shape[-2:])) if x.size else x


define("zeros", _blank_rule, np.zeros)
define("ones", _blank_rule, np.ones)
define("full", _full_rule, _full)
define("full_like", _full_like_rule, _full_like, elementwise=True)
define("arange", _arange_rule, _arange)
define("linspace", _linspace_rule, _linspace, workspace=_linspace_workspace)
define("eye", _eye_rule, _eye)
define("tril", _triangle_rule, _tril, workspace=_triangle_workspace)
define("triu", _triangle_rule, _triu, workspace=_triangle_workspace)
