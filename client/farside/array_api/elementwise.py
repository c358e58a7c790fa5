"""Elementwise functions. Each means what the standard says, with NumPy's promotion."""

from __future__ import annotations

import numpy as np

from farside.array_api.tensor import Tensor, TensorLike, binary, call, shaped, unary
from farside.core.dtypes import INTEGRAL, REAL_FLOATING
from farside.ops.table import OPS


def abs(x: TensorLike, /) -> Tensor:
    return unary(OPS["abs"], x)


def acos(x: TensorLike, /) -> Tensor:
    return unary(OPS["acos"], x)


def acosh(x: TensorLike, /) -> Tensor:
    return unary(OPS["acosh"], x)


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["add"], x1, x2)


def asin(x: TensorLike, /) -> Tensor:
    return unary(OPS["asin"], x)


def asinh(x: TensorLike, /) -> Tensor:
    return unary(OPS["asinh"], x)


def atan(x: TensorLike, /) -> Tensor:
    return unary(OPS["atan"], x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["atan2"], x1, x2)


def atanh(x: TensorLike, /) -> Tensor:
    return unary(OPS["atanh"], x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["bitwise_and"], x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    return unary(OPS["bitwise_invert"], x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["bitwise_left_shift"], x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["bitwise_or"], x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["bitwise_right_shift"], x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["bitwise_xor"], x1, x2)


def ceil(x: TensorLike, /) -> Tensor:
    return unary(OPS["ceil"], x)


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` held between the bounds that are given. A floating-point `x` keeps its dtype."""
    x = shaped(x)
    dtype = x.dtype
    if dtype in INTEGRAL:  # A bound beyond the dtype's range holds for every element.
        min = None if type(min) is int and min <= np.iinfo(dtype).min else min
        max = None if type(max) is int and max >= np.iinfo(dtype).max else max
    if max is not None:
        result = minimum(x if min is None else maximum(x, min), max)
    else:
        result = call("astype", x, dtype=dtype) if min is None else maximum(x, min)
    return result.astype(dtype, copy=False) if {result.dtype, dtype} <= REAL_FLOATING else result


def conj(x: TensorLike, /) -> Tensor:
    return unary(OPS["conj"], x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["copysign"], x1, x2)


def cos(x: TensorLike, /) -> Tensor:
    return unary(OPS["cos"], x)


def cosh(x: TensorLike, /) -> Tensor:
    return unary(OPS["cosh"], x)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["divide"], x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["equal"], x1, x2)


def exp(x: TensorLike, /) -> Tensor:
    return unary(OPS["exp"], x)


def expm1(x: TensorLike, /) -> Tensor:
    return unary(OPS["expm1"], x)


def floor(x: TensorLike, /) -> Tensor:
    return unary(OPS["floor"], x)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["floor_divide"], x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["greater"], x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["greater_equal"], x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["hypot"], x1, x2)


def imag(x: TensorLike, /) -> Tensor:
    return unary(OPS["imag"], x)


def isfinite(x: TensorLike, /) -> Tensor:
    return unary(OPS["isfinite"], x)


def isinf(x: TensorLike, /) -> Tensor:
    return unary(OPS["isinf"], x)


def isnan(x: TensorLike, /) -> Tensor:
    return unary(OPS["isnan"], x)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["less"], x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["less_equal"], x1, x2)


def log(x: TensorLike, /) -> Tensor:
    return unary(OPS["log"], x)


def log10(x: TensorLike, /) -> Tensor:
    return unary(OPS["log10"], x)


def log1p(x: TensorLike, /) -> Tensor:
    return unary(OPS["log1p"], x)


def log2(x: TensorLike, /) -> Tensor:
    return unary(OPS["log2"], x)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["logaddexp"], x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["logical_and"], x1, x2)


def logical_not(x: TensorLike, /) -> Tensor:
    return unary(OPS["logical_not"], x)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["logical_or"], x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["logical_xor"], x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["maximum"], x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["minimum"], x1, x2)


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["multiply"], x1, x2)


def negative(x: TensorLike, /) -> Tensor:
    return unary(OPS["negative"], x)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["nextafter"], x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["not_equal"], x1, x2)


def positive(x: TensorLike, /) -> Tensor:
    return unary(OPS["positive"], x)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["pow"], x1, x2)


def real(x: TensorLike, /) -> Tensor:
    return unary(OPS["real"], x)


def reciprocal(x: TensorLike, /) -> Tensor:
    return unary(OPS["reciprocal"], x)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["remainder"], x1, x2)


def round(x: TensorLike, /) -> Tensor:
    return unary(OPS["round"], x)


def sign(x: TensorLike, /) -> Tensor:
    return unary(OPS["sign"], x)


def signbit(x: TensorLike, /) -> Tensor:
    return unary(OPS["signbit"], x)


def sin(x: TensorLike, /) -> Tensor:
    return unary(OPS["sin"], x)


def sinh(x: TensorLike, /) -> Tensor:
    return unary(OPS["sinh"], x)


def sqrt(x: TensorLike, /) -> Tensor:
    return unary(OPS["sqrt"], x)


def square(x: TensorLike, /) -> Tensor:
    return unary(OPS["square"], x)


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["subtract"], x1, x2)


def tan(x: TensorLike, /) -> Tensor:
    return unary(OPS["tan"], x)


def tanh(x: TensorLike, /) -> Tensor:
    return unary(OPS["tanh"], x)


def trunc(x: TensorLike, /) -> Tensor:
    return unary(OPS["trunc"], x)
