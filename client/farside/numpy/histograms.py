"""Counting. Each element's bin is found, and the counts are added up by index."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.conversion import (
    Arr,
    along,
    as_array,
    as_arrays,
    beside,
    first_tensor,
    flat,
    inexact,
    is_traced,
    op,
    part,
    refuse_if,
    shaped_as,
    where,
)
from farside.numpy.creation import linspace, zeros
from farside.numpy.quantiles import quantile
from farside.ops.backward import ADD_AT
from farside.ops.indexing import ROW
from farside.ops.shapes import choice, same_size


def _tally(places: Arr, length: int, weights: Arr | None) -> Arr:
    counts = zeros(length, np.int64 if weights is None else weights.dtype, like=places)
    if places.size != 0:
        counts._write(ADD_AT, (1 if weights is None else weights, places), {"index": ROW})
    return counts


def _weights(weights: Any, a: Arr, dtype: Any = None) -> Arr | None:
    if weights is not None and (weights := as_array(weights, dtype, a)).shape != a.shape:
        raise InvalidArgumentError(f"weights must have the shape {a.shape}, not {weights.shape}")
    return None if weights is None else flat(weights)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Arr:
    """A trace cannot look at the largest element, so there the result has exactly `minlength` counts."""
    x = as_array(x, None, weights)
    same_size(x.ndim, 1, f"bincount takes a vector, not shape {x.shape}")
    if x.dtype not in EXACT and x.size != 0:
        raise DTypeError(f"bincount takes integers, not {x.dtype}")
    if (length := operator.index(minlength)) < 0:
        raise InvalidArgumentError(f"minlength must not be negative, and is {length}")
    x = x.astype(np.int64, copy=False)
    if is_traced(x) and length:
        x = where(x < 0, length, x)  # so that it fails, as one that is too large does
    elif is_traced(x):
        raise InvalidArgumentError("in a traced function bincount needs minlength=, which is then the exact length")
    elif x.size:
        least, most = op("stack", x.min(), x.max()).tolist()
        if least < 0:
            raise InvalidArgumentError(f"bincount takes no negative elements, and one is {least}")
        length = max(length, most + 1)
    return _tally(x, length, _weights(weights, x, np.float64))


def _is_count(bins: Any) -> bool:
    return not isinstance(bins, list | tuple | range) and not getattr(bins, "ndim", 0)


def _bin_width(a: Arr, rule: str, limits: Any) -> float:
    """The width that a named rule suggests for data that is not constant."""
    size, spread = len(a), float(a.max()) - float(a.min())
    by_root, by_log = spread / math.sqrt(size), spread / (math.log2(size) + 1)
    if rule in ("sqrt", "sturges", "rice"):
        return by_root if rule == "sqrt" else by_log if rule == "sturges" else spread / (2 * size ** (1 / 3))
    if rule == "scott":
        return math.cbrt(24 * math.sqrt(math.pi) / size) * float(a.std())
    if rule == "doane":
        if size < 3:
            return 0
        skew = abs(float((((a - a.mean()) / a.std()) ** 3).mean()))
        error = math.sqrt(6 * (size - 2) / ((size + 1) * (size + 3)))
        return spread / (1 + math.log2(size) + math.log2(1 + skew / error))
    if rule == "stone":
        counts = range(1, max(100, math.isqrt(size)) + 1)
        squares = [((histogram(a, count, limits)[0] / size) ** 2).sum() for count in counts]
        risks = (2 - (size + 1) * op("stack", *squares)) * np.array(counts)
        return spread / counts[int(risks.argmin())]
    lower, upper = quantile(a, [0.25, 0.75]).tolist()
    width: float = 2 * (upper - lower) * size ** (-1 / 3)
    return width if rule == "fd" else min(max(width, by_root / 2), by_log)


def _bin_count(a: Arr, rule: str, limits: Any) -> int:
    choice(rule, "bins", "auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges")
    low, high = _edges(a, 1, limits).tolist()
    a = a if limits is None else a[(a >= low) & (a <= high)]
    if not len(a) or a.min() == a.max() or not (width := _bin_width(a, rule, limits)):
        return 1
    return math.ceil(float(high - low) / (max(width, 1) if a.dtype in EXACT else width))


def _turns(given: Any, edges: Arr) -> tuple[Arr, Arr]:
    """Whether the edges ever fall, and ever rise. If the client has them it need not wait to find out."""
    edges = edges if first_tensor([given]) is not None else np.asarray(given)
    return (edges[:-1] > edges[1:]).any(), (edges[:-1] < edges[1:]).any()


def _edges(a: Arr, bins: Any, limits: Any, dtype: Any = None) -> Arr:
    if not _is_count(bins):
        edges = as_array(bins, None, a)
        same_size(edges.ndim, 1, f"bins must be a number or a vector, not of shape {edges.shape}")
        refuse_if(_turns(bins, edges)[0], "bins must increase monotonically")
        return edges
    if (count := _bin_count(a, bins, limits) if isinstance(bins, str) else operator.index(bins)) < 1:
        raise InvalidArgumentError(f"there must be at least one bin, not {count}")
    low, high = limits if limits is not None else (a.min(), a.max()) if a.size != 0 else (0, 1)
    dtype = dtype or inexact(result_dtype(a.dtype, *[getattr(end, "dtype", end) for end in (low, high)]))
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        if not -math.inf < low <= high < math.inf:
            raise InvalidArgumentError(f"the range of the bins must be finite and in order, not {low} to {high}")
        low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
        return linspace(low, high, count + 1, dtype=dtype, device=beside(a))
    low, high = (end.astype(inexact(end.dtype), copy=False) for end in as_arrays(low, high))
    margin = ((low == high) * 0.5).astype(low.dtype)
    edges = linspace(low - margin, high + margin, count + 1, dtype=dtype)
    refuse_if(~(edges[:-1] < edges[1:]), f"the range must be finite, in order, and wide enough for {count} bins")
    return edges


def _places(a: Arr, edges: Arr, even: bool) -> Arr:
    """From 1 for the first bin. The places on either side of the bins take what lies outside them or is NaN."""
    if not even:
        return op("searchsorted", edges, a, side="right") - (a == edges[-1])
    # Arithmetic finds the nearest edge despite rounding, and a comparison then says on which side an element is.
    count, low, high = len(edges) - 1, edges[0].astype(np.float64), edges[-1].astype(np.float64)
    nearest = op("numpy.fmin", op("numpy.fmax", (a - low) * (count / (high - low)) + 0.5, 0), count).astype(np.int64)
    return nearest + ((a >= op("take", edges, nearest, axis=0)) & (a != edges[-1]))


def _samples(a: Any, weights: Any) -> Arr:
    a = as_array(a, None, weights)
    return a.astype(np.uint8) if a.dtype in BOOLEAN else a


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Arr:
    if isinstance(bins, str) and weights is not None:
        raise DTypeError("the number of bins cannot be estimated for weighted data")
    _weights(weights, a := _samples(a, weights))
    return _edges(flat(a), bins, range)


def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Arr, Arr]:
    a = _samples(a, weights)
    edges, weights = histogram_bin_edges(a, bins, range, weights), _weights(weights, a)
    counts = part(_tally(_places(flat(a), edges, _is_count(bins)), len(edges) + 1, weights), 0, 1, -1)
    return counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum() if density else counts, edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Arr, list[Arr]]:
    if getattr(sample, "ndim", None) == 2:
        columns = list(as_array(sample).T)
    else:
        columns = (
            as_arrays(*sample) if isinstance(sample, list | tuple) and not _is_count(sample[0]) else as_arrays(sample)
        )
    bins = [bins] * len(columns) if _is_count(bins) else bins
    limits = [None] * len(columns) if range is None else range
    if not len(bins) == len(limits) == len(columns):
        raise InvalidArgumentError(f"bins and range must each have one entry for each of {len(columns)} dimensions")
    edges, places = [], None
    for x, own, ends in zip(columns, bins, limits, strict=True):
        edges.append(_edges(x, own, ends, np.float64 if ends is not None or x.size == 0 else None))
        found = _places(x, edges[-1], _is_count(own))
        places = found if places is None else places * (len(edges[-1]) + 1) + found
    sizes = [len(own) + 1 for own in edges]
    counts = shaped_as(_tally(places, math.prod(sizes), _weights(weights, places, np.float64)), sizes)
    counts = counts[(slice(1, -1),) * len(sizes)].astype(np.float64)
    if density:
        total = counts.sum()
        for axis, own in enumerate(edges):
            counts = counts / along(own[1:] - own[:-1], axis, len(sizes))
        counts = counts / total
    return counts, edges


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Arr, Arr, Arr]:
    x, y = as_arrays(x, y)
    same_size(len(x), len(y), f"x and y must have the same length, not {len(x)} and {len(y)}")
    counts, edges = histogramdd(
        [x, y], bins if _is_count(bins) or len(bins) == 2 else [bins] * 2, range, density, weights
    )
    return counts, edges[0], edges[1]


def digitize(x: Any, bins: Any, right: bool = False) -> Arr:
    given, (x, bins) = bins, as_arrays(x, bins)
    if x.dtype in COMPLEX:
        raise DTypeError("complex numbers cannot be put in bins")
    same_size(bins.ndim, 1, f"bins must be a vector, not of shape {bins.shape}")
    falls, rises = _turns(given, bins)
    refuse_if(falls & rises, "bins must be monotonically increasing or decreasing")
    found = op("searchsorted", where(falls, bins[::-1], bins), x, side="left" if right else "right")
    return where(falls, len(bins) - found, found)
