"""Differences, integrals, convolutions and interpolation along an axis."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farside.array_api import utility
from farside.core.dtypes import COMPLEX, result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    NUMBERS,
    Arr,
    along,
    as_array,
    as_arrays,
    axes_of,
    axis_of,
    flat,
    inexact,
    op,
    part,
    where,
)
from farside.numpy.padding import pad
from farside.numpy.shapes import atleast_1d
from farside.ops.shapes import choice


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Arr:
    if operator.index(n) == 0:
        return as_array(a)
    a, unset = as_array(a), np._NoValue
    prepend, append = (None if x is None or x is unset else as_array(x, None, a) for x in (prepend, append))
    return utility.diff(a, n=n, axis=axis, prepend=prepend, append=append)


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Arr:
    a = flat(as_array(ary))
    begin, end = (
        [] if x is None else [as_array(x, None, a).astype(a.dtype, casting="same_kind")] for x in (to_begin, to_end)
    )
    return op("concat", *begin, a[1:] - a[:-1], *end, axis=None)


def _slope(f: Arr, axis: int, spacing: Any, edge_order: int) -> Arr:
    def at(start: int | None, stop: int | None, x: Arr = f) -> Arr:
        return part(x, axis, start, stop)

    if type(spacing) in NUMBERS or not spacing.ndim:
        inside, first, second, before, last = (at(2, None) - at(None, -2)) / (2.0 * spacing), *[spacing] * 4
    else:
        if spacing.shape != (f.shape[axis],):
            raise InvalidArgumentError(f"coordinates must be a vector as long as axis {axis} of {f.shape}")
        gaps = along(diff(spacing.astype(inexact(spacing.dtype))), axis, f.ndim)
        left, right = at(None, -1, gaps), at(1, None, gaps)
        # Between even coordinates the centre has no weight, so a NaN or an infinity there must not spread.
        centre = where((gaps == at(0, 1, gaps)).all() & ~op("isfinite", at(1, -1)), 0, at(1, -1))
        inside = (
            -right / (left * (left + right)) * at(None, -2)
            + (right - left) / (left * right) * centre
            + left / (right * (left + right)) * at(2, None)
        )
        first, second, before, last = at(0, 1, gaps), at(1, 2, gaps), at(-2, -1, gaps), at(-1, None, gaps)

    def one_sided(near: Any, far: Any, end: Arr, next: Arr, after: Arr) -> Arr:
        if edge_order == 1:
            return (next - end) / near
        both = near + far
        return -(near + both) / (near * both) * end + both / (near * far) * next - near / (far * both) * after

    head = one_sided(first, second, at(0, 1), at(1, 2), at(2, 3))
    tail = -one_sided(last, before, at(-1, None), at(-2, -1), at(-3, -2))
    return op("concat", *[x.astype(f.dtype, copy=False) for x in (head, inside, tail)], axis=axis)


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    axes, f = axes_of(axis, f.ndim), f.astype(inexact(f.dtype), copy=False)
    spacings = [x if type(x) in NUMBERS else as_array(x, None, f) for x in varargs or (1.0,)]
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise DTypeError(f"give no spacing, one number, or a spacing for each of the {len(axes)} axes")
    choice(edge_order, "edge_order", 1, 2)
    if any(f.shape[own] is not None and f.shape[own] <= edge_order for own in axes):
        raise InvalidArgumentError(
            f"a gradient needs at least {edge_order + 1} elements along each axis, not {f.shape}"
        )
    slopes = tuple([_slope(f, own, spacing, edge_order) for own, spacing in zip(axes, spacings, strict=True)])
    return slopes[0] if len(slopes) == 1 else slopes


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Arr:
    y = as_array(y, None, x)
    axis = axis_of(axis, y.ndim) - y.ndim
    if x is not None:
        dx = along(diff(x), axis, y.ndim) if (x := as_array(x, None, y)).ndim == 1 else diff(x, axis=axis)
    return (dx * (part(y, axis, 1, None) + part(y, axis, None, -1)) / 2.0).sum(axis)


def _vectors(a: Any, v: Any) -> list[Arr]:
    vectors = [atleast_1d(x) for x in as_arrays(a, v)]
    if any(x.ndim != 1 or x.size == 0 for x in vectors):
        raise InvalidArgumentError(f"expected two vectors that are not empty, not shapes {[x.shape for x in vectors]}")
    return [x.astype(result_dtype(*[x.dtype for x in vectors]), copy=False) for x in vectors]


def _slide(signal: Arr, kernel: Arr, mode: Any) -> Arr:
    """The dot product of the shorter `kernel` with each stretch of the signal."""
    choice(mode := {0: "valid", 1: "same", 2: "full"}.get(mode, mode), "mode", "valid", "same", "full")
    width = len(kernel)
    if mode != "valid":
        signal = pad(signal, width - 1 if mode == "full" else (width // 2, width - 1 - width // 2))
    weights = op("concat", kernel.conj())  # a contiguous copy, which BLAS can read
    return op("vecdot", weights, op("numpy.windows", signal, axis=0, width=width))


def convolve(a: Any, v: Any, mode: Any = "full") -> Arr:
    a, v = _vectors(a, v)
    a, v = (v, a) if a.size is not None and len(v) > len(a) else (a, v)
    return _slide(a, op("flip", v), mode)


def correlate(a: Any, v: Any, mode: Any = "valid") -> Arr:
    a, v = _vectors(a, v)
    if a.size is not None and len(v) > len(a):
        return op("flip", _slide(v.conj(), a, mode))
    return _slide(a, v.conj(), mode)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Arr:
    x, xp, fp = as_arrays(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or (xp.size == 0 and x.size):
        raise InvalidArgumentError(
            f"xp and fp must be vectors of one length, and not empty, not {xp.shape} and {fp.shape}"
        )
    if x.dtype in COMPLEX or xp.dtype in COMPLEX:
        raise DTypeError("x and xp must be real")
    if period == 0:
        raise InvalidArgumentError("period must not be zero")
    dtype = np.complex128 if fp.dtype in COMPLEX else np.float64
    return borrow("interp", x, xp, fp, left, right, period, shapes=[None], dtype=dtype, along=())[0]


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Arr:
    axis = axis_of(axis, (p := as_array(p)).ndim)
    return borrow("unwrap", p, discont, axis, period, shapes=[None], along=(axis,))[0]
