"""Polynomials, as vectors of coefficients with the highest power first."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.call_site import warn
from farside.core.dtypes import COMPLEX, float_info
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy import linalg
from farside.numpy.borrowing import borrow
from farside.numpy.calculus import convolve
from farside.numpy.conversion import Arr, along, as_array, as_arrays, inexact, is_traced, op
from farside.numpy.creation import arange, eye, ones, vander, zeros, zeros_like
from farside.numpy.padding import pad
from farside.numpy.shapes import atleast_1d, trim_zeros
from farside.numpy.sorting import sort
from farside.ops.shapes import same_size


def polyval(p: Any, x: Any) -> Arr:
    p, x = as_arrays(p, x)
    result = zeros_like(x)[()]
    for coefficient in p:
        result = result * x + coefficient
    return result


def _aligned(a1: Any, a2: Any) -> list[Arr]:
    arrays = [atleast_1d(x) for x in as_arrays(a1, a2)]
    return [pad(x, (max(map(len, arrays)) - len(x), 0)) for x in arrays]


def polyadd(a1: Any, a2: Any) -> Arr:
    return op("add", *_aligned(a1, a2))


def polysub(a1: Any, a2: Any) -> Arr:
    return op("subtract", *_aligned(a1, a2))


def polymul(a1: Any, a2: Any) -> Arr:
    trimmed = [trim_zeros(atleast_1d(x), "f") for x in as_arrays(a1, a2)]
    return convolve(*[x if x.size != 0 else zeros(1, x.dtype, like=x) for x in trimmed])


def polydiv(u: Any, v: Any) -> tuple[Arr, ...]:
    return tuple(borrow("polydiv", *as_arrays(u, v)))


def _order(m: int) -> int:
    if m < 0:
        raise InvalidArgumentError(f"the order must not be negative, and is {m}")
    return int(m)


def polyder(p: Any, m: int = 1) -> Arr:
    p = as_array(p)
    for _ in range(_order(m)):
        p = p[:-1] * arange(len(p) - 1, 0, -1, like=p)
    return p


def polyint(p: Any, m: int = 1, k: Any = None) -> Arr:
    p, m = as_array(p), _order(m)
    constants = atleast_1d(as_array(0.0 if k is None else k, None, p))
    if 1 != len(constants) < m:
        raise InvalidArgumentError(f"k must be one number, or at least {m} of them")
    for n in range(m):
        p = op("concat", p / arange(len(p), 0, -1, like=p), constants[n % len(constants)], axis=None)
    return p


def poly(seq_of_zeros: Any) -> Any:
    x = atleast_1d(seq_of_zeros)
    found = linalg.eigvals(x) if x.ndim == 2 and x.size != 0 else x
    same_size(found.ndim, 1, f"expected a vector or a square matrix, not shape {x.shape}")
    if found.size == 0:
        return 1.0
    found = found.astype(found.dtype if found.dtype.char in "fdFD" else np.float64)
    result = ones(1, found.dtype, like=found)
    for zero in found:
        result = pad(result, (0, 1)) - zero * pad(result, (1, 0))
    paired = found.dtype in COMPLEX and (sort(found) == sort(found.conj())).all()
    return op("real", result) if paired else result


def roots(p: Any) -> Arr:
    p = atleast_1d(p)
    same_size(p.ndim, 1, f"expected a vector, not shape {p.shape}")
    if (p := trim_zeros(p, "f")).size == 0:
        return zeros(0, like=p)
    core = trim_zeros(p, "b").astype(inexact(p.dtype))
    found = zeros(0, like=p)
    if len(core) > 1:
        companion = eye(len(core) - 1, k=-1, dtype=core.dtype, like=p)
        companion[0] = -core[1:] / core[0]
        found = linalg.eigvals(companion)
    return pad(found, (0, len(p) - len(core)))


def polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    x, y = (own + 0.0 for own in as_arrays(x, y))
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        raise DTypeError(f"expected a vector x, and a vector or matrix y as long, not shapes {x.shape} and {y.shape}")
    count, rcond = _order(deg) + 1, len(x) * float_info(x.dtype).eps if rcond is None else rcond
    powers = vander(x, count)
    if w is not None:
        if (w := as_array(w, None, x)).shape != x.shape:
            raise DTypeError(f"w must have the shape {x.shape}, not {w.shape}")
        powers, y = powers * along(w, 0, 2), y * along(w, 0, y.ndim)
    scale = op("sqrt", (powers * powers).sum(0))
    powers = powers / scale
    solution, residuals, rank, values = linalg.lstsq(powers, y, rcond)
    solution = solution / along(scale, 0, y.ndim)
    if full:
        return solution, residuals, rank, values, rcond
    if not is_traced(rank) and rank != count:
        warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning)  # type: ignore[arg-type]
    if not cov:
        return solution
    if cov != "unscaled" and len(x) <= count:
        raise InvalidArgumentError("there must be more points than coefficients to scale the covariance")
    spread = linalg.inv(powers.T @ powers) / (along(scale, 0, 2) * scale)
    return solution, (spread if y.ndim == 1 else spread[..., None]) * (
        1 if cov == "unscaled" else residuals / (len(x) - count)
    )
