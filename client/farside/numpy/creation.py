"""Making arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api import creation as standard
from farside.array_api.tensor import Tensor, plain, wrap
from farside.core.dtypes import COMPLEX, INTEGRAL, as_dtype, result_dtype
from farside.core.errors import InvalidArgumentError
from farside.numpy.array_type import flatiter, ndarray, real_for
from farside.numpy.conversion import (
    NUMBERS,
    Arr,
    along,
    as_array,
    as_arrays,
    axis_of,
    beside,
    boxed,
    first_tensor,
    flat,
    inexact,
    op,
    operand,
    ops,
    refuse_if,
    uploaded,
    where,
)
from farside.ops.shapes import choice
from farside.runtime import resolve_device


def _own(tensor: Tensor) -> Arr:
    return boxed(wrap(tensor._h, ndarray))


def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Arr:
    """A tensor is wrapped where it is, and writes to either show in both. Anything else is copied to the device."""
    if not isinstance(a, Tensor | flatiter):
        if copy is False:
            return _own(standard.asarray(a, dtype=dtype, device=beside(like, device), copy=False))
        return boxed(uploaded(a, dtype, beside(like, device)))
    given = result = as_array(a)
    if (device := beside(None, device)) is not None and resolve_device(device) != result.device:
        result = result.to_device(device)
    if dtype is not None and as_dtype(dtype) != result.dtype:
        result = op("astype", real_for(result, as_dtype(dtype)), dtype=dtype, device=device)
    if result is given and (order == "C" and not given.flags.c_contiguous):
        result = given.copy()
    if result is not given and copy is False:
        raise InvalidArgumentError("a change of dtype, order or device needs a copy, so leave out copy=False")
    if result is given and (copy or given._is_scalar):
        result = op("astype", given, dtype=given.dtype, device=device)
    return result if result is given else boxed(result)


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Arr:
    result = asarray(object, dtype, order, copy=copy, like=like)
    if 0 < ndmax < result.ndim:
        raise InvalidArgumentError(f"an array of shape {result.shape} has more than {ndmax} dimensions")
    return result.reshape((1,) * (ndmin - result.ndim) + result.shape) if ndmin > result.ndim else result


def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Arr:
    return array(a, dtype, copy=None, order="C", ndmin=1, like=like)


def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Arr:
    a = array(a, dtype, copy=None, ndmin=1, like=like)
    return a if a.flags.f_contiguous else a.T.copy().T


def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Arr:
    a = asarray(a, dtype, order)
    refuse_if(~op("isfinite", a), "the array must not contain infs or NaNs")
    return a


def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Arr:
    wanted = {"E" if flag.upper().startswith("ENSURE") else flag[0].upper() for flag in requirements or ()}
    if {"C", "F"} <= wanted:
        raise InvalidArgumentError("an array cannot be required to be in both C and Fortran order")
    a = asarray(a, dtype, "C" if "C" in wanted else None, like=like)
    a = a if all(a.flags[flag] for flag in wanted - {"E", "F"}) else a.copy()
    return asfortranarray(a) if "F" in wanted else a


def copy(a: Any, order: Any = "K", subok: bool = False) -> Arr:
    return asarray(a, copy=True)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Arr:
    return (
        as_array(x).astype(dtype, copy=copy) if device is None else asarray(x, dtype, device=device, copy=copy or None)
    )


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Arr:
    return asarray(standard.from_dlpack(x, device=beside(None, device), copy=copy))


def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Arr:
    return boxed(op("zeros", shape=shape, dtype=dtype, device=beside(like, device)))


def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Arr:
    """The same as `zeros`, because a worker's old memory may have been another client's."""
    return zeros(shape, dtype, device=device, like=like)


def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Arr:
    return boxed(op("ones", shape=shape, dtype=dtype, device=beside(like, device)))


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Arr:
    return _own(standard.full(shape, operand(fill_value), dtype=dtype, device=beside(like, device)))


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Arr:
    a = a if isinstance(a := operand(a), Tensor) else np.asarray(a)
    if shape is not None:
        return full(shape, fill_value, a.dtype if dtype is None else dtype, device=device, like=a)
    return _own(standard.full_like(a, operand(fill_value), dtype=dtype, device=beside(None, device)))


def zeros_like(
    a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Arr:
    return full_like(a, 0, dtype, shape=shape, device=device)


def ones_like(
    a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Arr:
    return full_like(a, 1, dtype, shape=shape, device=device)


def empty_like(
    prototype: Any, /, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None, *, device: Any = None
) -> Arr:
    return full_like(prototype, 0, dtype, shape=shape, device=device)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Arr:
    return op("eye", n_rows=N, n_cols=M, k=k, dtype=dtype, device=beside(like, device))


def identity(n: int, dtype: Any = None, *, like: Any = None) -> Arr:
    return eye(n, dtype=dtype, like=like)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Arr:
    return op("tril", ones((max(N, 0), max(N if M is None else M, 0)), dtype, like=like), k=k)


def arange(
    start: Any = None, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Arr:
    start, stop = (stop, None) if start is None else (start, stop)
    like = next((x for x in (like, start, stop, step) if isinstance(x, Tensor)), None)
    start, stop, step = (int(x) if type(x) is bool else x for x in plain((start, stop, 1 if step is None else step)))
    return op("arange", start=start, stop=stop, step=step, dtype=dtype, device=beside(like, device))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    if (num := operator.index(num)) < 0:
        raise InvalidArgumentError(f"the number of samples must not be negative, and is {num}")
    gaps = num - bool(endpoint)
    if isinstance(start, NUMBERS) and isinstance(stop, NUMBERS):
        axis_of(axis, 1)
        attrs = {"start": 1 * start, "stop": 1 * stop, "num": num, "dtype": dtype, "endpoint": bool(endpoint)}
        result = op("linspace", device=beside(None, device), **attrs)
        return (result, np.subtract(stop, 1.0 * start) / gaps if gaps > 0 else math.nan) if retstep else result
    start, stop = _ends(start, stop, device)
    width = stop - start
    step = width / gaps if gaps > 0 else math.nan
    counts = along(arange(num, like=width).astype(width.dtype), 0, width.ndim + 1)
    result = (where(step == 0, counts / gaps * width, counts * step) if gaps > 0 else counts * width) + start
    if endpoint and num > 1:
        result[-1] = stop
    result = _samples_along(result, axis)
    if dtype is not None:
        result = (op("floor", result) if as_dtype(dtype) in INTEGRAL else result).astype(dtype, copy=False)
    return (result, step) if retstep else result


def _ends(start: Any, stop: Any, device: Any = None) -> list[Arr]:
    like = first_tensor([start, stop])
    arrays = [as_array(x) if isinstance(x, Tensor) else uploaded(x, None, beside(like, device)) for x in (start, stop)]
    weak = [x if type(x) in NUMBERS else array.dtype for x, array in zip((start, stop), arrays, strict=True)]
    return [astype(x, inexact(result_dtype(*weak)), copy=False, device=device) for x in arrays]


def _samples_along(x: Arr, axis: int) -> Arr:
    order = list(range(1, x.ndim))
    order.insert(axis_of(axis, x.ndim), 0)
    return op("permute_dims", x, axes=order) if order[0] else x


def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Arr:
    if not isinstance(base, NUMBERS):
        start, stop, base = ops("broadcast_arrays", *_ends(start, stop, beside(base)), operand(base))
    result = op("pow", base, linspace(start, stop, num, endpoint))
    return as_array(_samples_along(result, axis), dtype)


def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Arr:
    start, stop = as_arrays(start, stop)
    refuse_if((start == 0) | (stop == 0), "a geometric sequence cannot include zero")
    work = result_dtype(start.dtype, stop.dtype, float(num), np.float64 if dtype is None else dtype)
    start, stop = ops("broadcast_arrays", start.astype(work), stop.astype(work))
    sign = op("sign", start)
    result = 10.0 ** linspace(op("log10", start / sign), op("log10", stop / sign), num, endpoint) * sign
    if num > 0:
        result[0] = start
    if num > 1 and endpoint:
        result[-1] = stop
    return as_array(_samples_along(result, axis), dtype)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Arr, ...]:
    choice(indexing, "indexing", "xy", "ij")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [along(flat(x), axis, len(xi)) for x, axis in zip(as_arrays(*xi), axes, strict=True)]
    return tuple(lines if sparse or not lines else ops("broadcast_arrays", *lines))


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = meshgrid(*[arange(size).astype(dtype) for size in dimensions], sparse=sparse, indexing="ij")
    return lines if sparse else op("stack", *lines) if lines else zeros(0, dtype)


def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return function(*meshgrid(*[arange(size, like=like).astype(dtype) for size in shape], indexing="ij"), **kwargs)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Arr:
    if (x := as_array(x)).ndim != 1:
        raise InvalidArgumentError(f"x must be a vector, not of shape {x.shape}")
    count = len(x) if N is None else N
    factors = op(
        "broadcast_to", along(x.astype(np.promote_types(x.dtype, int)), 0, 2), shape=(len(x), max(count - 1, 0))
    )
    powers = op("cumulative_prod", factors, axis=1, include_initial=True) if count else factors
    return powers if increasing else op("flip", powers, axis=1)


def _window(M: Any, shape: Callable[[Arr], Arr]) -> Arr:
    """`shape` is given positions from -1 to 1."""
    M = plain(M)
    return ones(int(M == 1)) if M <= 1 else shape(arange(1.0 - M, M, 2) / (M - 1))


def bartlett(M: Any) -> Arr:
    return _window(M, lambda x: 1 - abs(x))


def blackman(M: Any) -> Arr:
    return _window(M, lambda x: 0.42 + 0.5 * op("cos", math.pi * x) + 0.08 * op("cos", 2 * math.pi * x))


def hamming(M: Any) -> Arr:
    return _window(M, lambda x: 0.54 + 0.46 * op("cos", math.pi * x))


def hanning(M: Any) -> Arr:
    return _window(M, lambda x: 0.5 + 0.5 * op("cos", math.pi * x))


def kaiser(M: Any, beta: float) -> Arr:
    return _window(M, lambda x: op("numpy.i0", beta * op("sqrt", 1 - x * x)) / float(np.i0(float(beta))))


def spaced(key: slice, like: Any = None) -> Arr:
    """The numbers that a slice stands for in `mgrid` and `r_`. An imaginary step is how many there are."""
    start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
    if np.asarray(plain(step)).dtype in COMPLEX:
        return linspace(start, key.stop, int(abs(step)), device=beside(like))
    return arange(start, key.stop, step, like=like)
