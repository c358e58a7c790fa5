"""Medians and quantiles. Each sorts its lanes, which puts the NaNs last, and then picks by position."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, FLOATING, result_dtype, widened
from farside.core.errors import DTypeError, OutOfRangeError
from farside.numpy.conversion import (
    Arr,
    along,
    as_array,
    axes_of,
    deliver,
    flat,
    inexact,
    op,
    operand,
    part,
    permuted,
    refuse_if,
    shaped_as,
    where,
)
from farside.numpy.statistics import weights_for
from farside.ops.shapes import choice, product, reduced

# Hyndman and Fan's alpha and beta.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDING = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_METHODS = (
    "linear",
    "midpoint",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    *_ROUNDING,
    *_PLOTTING,
)


def _lanes(a: Arr, axes: tuple[int, ...]) -> Arr:
    """With the axes to reduce as one, which is the last."""
    kept = [axis for axis in range(a.ndim) if axis not in axes]
    a = permuted(a, [*kept, *sorted(axes)])
    return a if len(axes) == 1 else shaped_as(a, (*a.shape[: len(kept)], product(a.shape[len(kept) :])))


def _counted(ordered: Arr, skip: bool) -> Any:
    """How many elements of each lane count."""
    if skip and ordered.dtype in FLOATING:
        return (ordered == ordered).sum(-1, keepdims=True)
    return ordered.shape[-1] or op("full_like", ordered, True, dtype=bool).sum(-1, keepdims=True)


def _at(ordered: Arr, positions: Arr, count: Any) -> Arr:
    positions = op("maximum", op("minimum", positions, count - 1), 0).astype(np.int64)
    if positions.ndim == 1:
        return op("take", ordered, positions, axis=-1)
    return op("take_along_axis", ordered, positions, axis=-1)


def _finish(found: Arr, ordered: Arr, skip: bool, shape: Any, axes: Any, leading: Any, keepdims: Any, out: Any) -> Arr:
    if not skip and ordered.dtype in FLOATING and ordered.shape[-1] != 0:
        last = part(ordered, -1, -1, None)
        found = where(op("isnan", last), last, found)
    found = permuted(found, [found.ndim - 1, *range(found.ndim - 1)])
    keepdims = keepdims is not np._NoValue and bool(keepdims)
    return deliver(shaped_as(found, (*leading, *reduced(shape, axes, keepdims))), out)


def _median(a: Any, axis: Any, out: Any, keepdims: Any, skip: bool) -> Arr:
    a = as_array(a)
    ordered = op("sort", _lanes(a, axes := axes_of(axis, a.ndim)), stable=False)
    if ordered.shape[-1] == 0:
        found = ordered.mean(-1, keepdims=True)
    else:
        count, wide = _counted(ordered, skip), widened(inexact(a.dtype))
        middle = as_array([count], None, a) if isinstance(count, int) else count
        low, high = (_at(ordered, place // 2, count).astype(wide) for place in (middle - 1, middle))
        found = where(middle % 2 == 1, low, (low + high) / 2).astype(inexact(a.dtype), copy=False)
    return _finish(found, ordered, skip, a.shape, axes, (), keepdims, out)


def _position(method: str, count: Any, q: Arr) -> tuple[Arr, Arr | None]:
    """The position below each quantile, and how far it lies towards the next, unless the method never goes between."""
    if method in _ROUNDING:
        return op(_ROUNDING[method], (count - 1) * q), None
    if method == "inverted_cdf":
        return op("ceil", count * q - 1), None
    if method == "closest_observation":
        below = op("floor", place := count * q - 1 - 0.5)
        return where((place == below) & (below % 2 == 1), below, below + 1), None
    if method in _PLOTTING:
        alpha, beta = _PLOTTING[method]
        place = count * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        place = count * q - 1 if method == "averaged_inverted_cdf" else (count - 1) * q
    below = op("floor", place)
    if method == "averaged_inverted_cdf":
        return below, where(place == below, 0.5, 1.0)
    return below, where(place == below, 0.0, 0.5) if method == "midpoint" else place - below


def _weighted(lanes: Arr, weights: Arr, q: Arr, skip: bool) -> tuple[Arr, Arr]:
    order = op("argsort", lanes)
    ordered, weights = (op("take_along_axis", x, order) for x in (lanes, weights))
    running = (where(ordered == ordered, weights, 0) if skip else weights).cumsum(-1, np.float64)
    total = part(running, -1, -1, None)
    if not skip:
        refuse_if(~op("isfinite", total) | (total == 0), "weights must be finite, and not all zero")
    running = running / total
    running = op("expand_dims", where(running == 0, -1, running), axis=-2)
    return ordered, _at(ordered, (running < along(q, 0, 2)).sum(-1), _counted(ordered, skip))


def _quantile(
    a: Any, q: Any, axis: Any, out: Any, method: str, keepdims: Any, weights: Any, skip: bool, scale: int
) -> Arr:
    a, weak = as_array(a), type(q) in (int, float)
    choice(method, "method", *_METHODS)
    if a.dtype in COMPLEX:
        raise DTypeError("quantiles need real numbers, which have an order")
    q = q if isinstance(q := operand(q, a), Tensor) else np.asarray(q)
    refuse_if(~((q >= 0) & (q <= scale)), f"each q must be in the range [0, {scale}]")
    q = as_array(q if scale == 1 else q / scale, None, a)
    axes = axes_of(axis, a.ndim)
    lanes, dtype = _lanes(a, axes), inexact(a.dtype) if weak else result_dtype(a.dtype, inexact(q.dtype))
    whole, leading, q = q.dtype in EXACT and method == "linear", q.shape, flat(q).astype(np.float64, copy=False)
    if lanes.shape[-1] == 0:
        if not skip:
            raise OutOfRangeError("an empty array has no quantiles")
        ordered, leading, found = lanes, (), lanes.mean(-1, keepdims=True)
    elif weights is not None:
        choice(method, "with weights, method", "inverted_cdf")
        weights = weights_for(a, weights, axis)
        refuse_if(weights < 0, "weights must not be negative")
        ordered, found = _weighted(lanes, _lanes(op("broadcast_to", weights, shape=a.shape), axes), q, skip)
    else:
        ordered = op("sort", lanes, stable=False)
        count = _counted(ordered, skip)
        below, share = _position(method, count, q)
        found = _at(ordered, below, count)
        if share is not None and not whole:
            if a.dtype in BOOLEAN:
                raise DTypeError("there is nothing between two booleans; convert with astype, or use another method")
            low, high = (x.astype(inexact(x.dtype), copy=False) for x in (found, _at(ordered, below + 1, count)))
            share = share.astype(dtype)
            found = where(share >= 0.5, high - (high - low) * (1 - share), low + (high - low) * share)
            found = found.astype(dtype, copy=False)
    return _finish(found, ordered, skip, a.shape, axes, leading, keepdims, out)


def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Arr:
    return _median(a, axis, out, keepdims, False)


def nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False) -> Arr:
    return _median(a, axis, out, keepdims, True)


def quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Arr:
    return _quantile(a, q, axis, out, method, keepdims, weights, False, 1)


def nanquantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Arr:
    return _quantile(a, q, axis, out, method, keepdims, weights, True, 1)


def percentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Arr:
    return _quantile(a, q, axis, out, method, keepdims, weights, False, 100)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: Any = False,
    *,
    weights: Any = None,
) -> Arr:
    return _quantile(a, q, axis, out, method, keepdims, weights, True, 100)
