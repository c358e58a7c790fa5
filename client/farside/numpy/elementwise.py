"""Functions of each element that are not ufuncs, and tests of closeness."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, FLOATING, INTEGRAL, float_info
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    NUMBERS,
    Arr,
    as_array,
    as_arrays,
    boxed,
    deliver,
    first_tensor,
    flat_unless,
    inexact,
    is_traced,
    op,
    operand,
    where,
)
from farside.numpy.creation import asarray, zeros_like
from farside.numpy.ufuncs import BY_NAME
from farside.ops.shapes import broadcast, choice, replaced

_UNSET: Any = np._NoValue


def clip(
    a: Any,
    a_min: Any = _UNSET,
    a_max: Any = _UNSET,
    out: Any = None,
    *,
    min: Any = _UNSET,
    max: Any = _UNSET,
    **kwargs: Any,
) -> Arr:
    if a_min is _UNSET and a_max is _UNSET:
        a_min, a_max = (None if bound is _UNSET else bound for bound in (min, max))
    elif a_min is _UNSET or a_max is _UNSET:
        raise DTypeError("give both a_min and a_max, with None for a side that is open")
    elif min is not _UNSET or max is not _UNSET:
        raise InvalidArgumentError("give a_min and a_max, or min and max, not both")
    a = as_array(a, None, first_tensor([a_min, a_max]))
    if a.dtype in INTEGRAL:  # A bound beyond the dtype's range holds for every element.
        a_min = None if type(a_min) is int and a_min <= np.iinfo(a.dtype).min else a_min
        a_max = None if type(a_max) is int and a_max >= np.iinfo(a.dtype).max else a_max
    if a_max is None:
        return BY_NAME["maximum"](a, a if a_min is None else a_min, out=out, **kwargs)
    return BY_NAME["minimum"](a if a_min is None else op("maximum", a, operand(a_min)), a_max, out=out, **kwargs)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    if isinstance(a, (*NUMBERS, np.generic)) and out is None:
        return np.round(a, decimals)
    a, decimals = as_array(a), operator.index(decimals)
    if not decimals or (decimals > 0 and a.dtype in INTEGRAL):
        return deliver(op("round", a), out)
    if a.dtype in COMPLEX:
        return deliver(op("numpy.complex", round(a.real, decimals), round(a.imag, decimals)), out)
    if a.dtype in BOOLEAN:
        raise DTypeError("booleans have no decimals to round to")
    scale = 10.0 ** abs(decimals)
    result = op("round", a * scale) / scale if decimals > 0 else op("round", a / scale) * scale
    return deliver(result.astype(a.dtype, copy=False), out)


def fix(x: Any, out: Any = None) -> Any:
    return BY_NAME["trunc"](x, out=out)


def real(val: Any) -> Any:
    return val.real if isinstance(val, (*NUMBERS, np.generic)) else as_array(val).real


def imag(val: Any) -> Any:
    return val.imag if isinstance(val, (*NUMBERS, np.generic)) else as_array(val).imag


def angle(z: Any, deg: bool = False) -> Arr:
    z = as_array(z)
    result = op("atan2", z.imag, z.real) if z.dtype in COMPLEX else op("atan2", 0, z)
    return result * (180 / math.pi) if deg else result


def real_if_close(a: Any, tol: float = 100) -> Arr:
    if (a := asarray(a)).dtype not in COMPLEX:
        return a
    return a.real if (abs(a.imag) < (tol * float_info(a.dtype).eps if tol > 1 else tol)).all() else a


def iscomplex(x: Any) -> Arr:
    return x.imag != 0 if (x := as_array(x)).dtype in COMPLEX else zeros_like(x, bool)[()]


def isreal(x: Any) -> Arr:
    return ~iscomplex(x)


def iscomplexobj(x: Any) -> bool:
    return (x if isinstance(x := operand(x), Tensor) else np.asarray(x)).dtype in COMPLEX


def isrealobj(x: Any) -> bool:
    return not iscomplexobj(x)


def _is_infinity(x: Any, sign: int, out: Any) -> Arr:
    if (x := as_array(x)).dtype in COMPLEX:
        raise DTypeError("a complex infinity has no sign")
    return deliver(x == sign * math.inf, out)


def isposinf(x: Any, out: Any = None) -> Arr:
    return _is_infinity(x, 1, out)


def isneginf(x: Any, out: Any = None) -> Arr:
    return _is_infinity(x, -1, out)


def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Arr:
    given, x = x, as_array(x)
    if x.dtype in COMPLEX:
        result = op("numpy.complex", *[nan_to_num(own, True, nan, posinf, neginf) for own in (x.real, x.imag)])
    elif x.dtype in FLOATING:
        most = float(float_info(x.dtype).max)
        result = where(x == math.inf, most if posinf is None else operand(posinf), x)
        result = where(x == -math.inf, -most if neginf is None else operand(neginf), result)
        result = where(op("isnan", x), operand(nan), result).astype(x.dtype, copy=False)
    else:
        result = x.copy()[()] if not x.ndim else x.copy()
    if copy or x._is_scalar:
        return result
    written = deliver(result, given if isinstance(given, Tensor | np.ndarray) else x)
    return written if x.ndim else result


def sinc(x: Any) -> Arr:
    angles = math.pi * as_array(x)
    angles = where(angles == 0, float(float_info(angles.dtype).eps), angles)
    return op("sin", angles) / angles


def i0(x: Any) -> Arr:
    return boxed(op("numpy.i0", as_array(x)))


def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Arr:
    like = first_tensor([a, b])
    a, b, rtol, atol = (x if type(x) in NUMBERS else as_array(x, None, like) for x in (a, b, rtol, atol))
    if type(b) in NUMBERS:
        a, b = as_array(a, None, like), b * 1.0
        near = (abs(a - b) <= atol + rtol * abs(b)) & bool(np.isfinite(b))
    else:
        b = b.astype(inexact(b.dtype), copy=False)
        near = (abs(a - b) <= atol + rtol * abs(b)) & op("isfinite", b)
    return near | (a == b) | ((a != a) & (b != b)) if equal_nan else near | (a == b)


def _verdict(found: Arr) -> Any:
    """A Python bool as NumPy gives, except in a trace, where it is not known yet."""
    return found.all() if is_traced(found) else bool(found.all())


def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    return _verdict(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    try:
        a1, a2 = as_arrays(a1, a2)
    except DTypeError:  # One is no array of numbers.
        return first_tensor((a1, a2)) is None and np.array_equal(a1, a2, equal_nan)
    return a1.shape == a2.shape and _verdict((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2)


def array_equiv(a1: Any, a2: Any) -> Any:
    try:
        a1, a2 = as_arrays(a1, a2)
        broadcast(a1.shape, a2.shape)
    except DTypeError:
        return first_tensor((a1, a2)) is None and np.array_equiv(a1, a2)
    except InvalidArgumentError:
        return False
    return _verdict(a1 == a2)


def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Arr:
    a, axis = flat_unless(a, axis)
    if a.dtype not in EXACT:
        raise DTypeError(f"bits are packed from integers or booleans, not {a.dtype}")
    choice(bitorder, "bitorder", "big", "little")
    shape = replaced(a.shape, axis, -(-a.shape[axis] // 8))
    return borrow("packbits", a, axis, bitorder, shapes=[shape], dtype=np.uint8)[0]


def unpackbits(a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Arr:
    a, axis = flat_unless(a, axis)
    if a.dtype != np.uint8:
        raise DTypeError(f"bits are unpacked from uint8, not {a.dtype}")
    choice(bitorder, "bitorder", "big", "little")
    length = 8 * a.shape[axis] if count is None else count + 8 * a.shape[axis] * (count < 0)
    return borrow("unpackbits", a, axis, count, bitorder, shapes=[replaced(a.shape, axis, length)], dtype=np.uint8)[0]
