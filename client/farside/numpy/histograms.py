"""Counting. Each element's bin is found by a search, and the counts are added up by index."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    Arr,
    along,
    as_array,
    as_arrays,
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
from farside.ops.backward import ADD_AT
from farside.ops.indexing import ROW
from farside.ops.shapes import same_size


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
    if x.dtype not in EXACT and x.size:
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


def _edges(a: Arr, bins: Any, limits: Any, dtype: Any = None) -> Arr:
    if isinstance(bins, str):
        return borrow("histogram_bin_edges", a, bins, limits)[0]
    if not _is_count(bins):
        edges = as_array(bins, None, a)
        same_size(edges.ndim, 1, f"bins must be a number or a vector, not of shape {edges.shape}")
        refuse_if(edges[:-1] > edges[1:], "bins must increase monotonically")
        return edges
    if (count := operator.index(bins)) < 1:
        raise InvalidArgumentError(f"there must be at least one bin, not {count}")
    low, high = limits if limits is not None else (a.min(), a.max()) if a.size else (0, 1)
    dtype = dtype or inexact(result_dtype(a.dtype, *[getattr(end, "dtype", end) for end in (low, high)]))
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        ends = np.histogram_bin_edges(np.empty(0, dtype), 1, (low, high))  # for its checks
        low, high = ends if low == high else (low, high)
        return linspace(low, high, count + 1, dtype=dtype, device=a.device if not is_traced(a) else None)
    low, high = (end.astype(inexact(end.dtype), copy=False) for end in as_arrays(low, high))
    refuse_if(~(op("isfinite", high - low) & (low <= high)), "the range of the bins must be finite and in order")
    margin = ((low == high) * 0.5).astype(low.dtype)
    return linspace(low - margin, high + margin, count + 1, dtype=dtype)


def _places(a: Arr, edges: Arr) -> Arr:
    """From 1 for the first bin. 0 is for what lies below, and the last for what lies above or is NaN."""
    return op("searchsorted", edges, a, side="right") - (a == edges[-1])


def _samples(a: Any, weights: Any) -> Arr:
    a = as_array(a, None, weights)
    return a.astype(np.uint8) if a.dtype in BOOLEAN else a


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Arr:
    if isinstance(bins, str) and weights is not None:
        raise DTypeError("the number of bins cannot be estimated for weighted data")
    return _edges(flat(_samples(a, weights)), bins, range)


def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Arr, Arr]:
    a = _samples(a, weights)
    edges, weights = histogram_bin_edges(a, bins, range, weights), _weights(weights, a)
    counts = part(_tally(_places(flat(a), edges), len(edges) + 1, weights), 0, 1, -1)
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
        edges.append(_edges(x, own, ends, np.float64 if ends is not None or not x.size else None))
        found = _places(x, edges[-1])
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
    x, bins = as_arrays(x, bins)
    if x.dtype in COMPLEX:
        raise DTypeError("complex numbers cannot be put in bins")
    same_size(bins.ndim, 1, f"bins must be a vector, not of shape {bins.shape}")
    falls, rises = (bins[:-1] > bins[1:]).any(), (bins[:-1] < bins[1:]).any()
    refuse_if(falls & rises, "bins must be monotonically increasing or decreasing")
    found = op("searchsorted", where(falls, bins[::-1], bins), x, side="left" if right else "right")
    return where(falls, len(bins) - found, found)
