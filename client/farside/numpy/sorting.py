"""Sorting, searching, and sets."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api import sets
from farside.array_api.tensor import plain
from farside.core.dtypes import COMPLEX, FLOATING
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    Arr,
    as_array,
    as_arrays,
    axis_of,
    boxed,
    flat,
    flat_unless,
    op,
    ops,
    shaped_as,
    where,
)
from farside.numpy.creation import arange, ones, ones_like, zeros_like
from farside.numpy.shapes import moveaxis
from farside.ops.shapes import choice, integers


def _check_order(order: Any) -> None:
    if order is not None:
        raise InvalidArgumentError("order= names fields, and an array on a device has none")


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    _check_order(order)
    if kind is not None and stable is not None:
        raise InvalidArgumentError("give kind or stable, not both")
    choice(kind, "kind", None, "quicksort", "heapsort", "mergesort", "stable")
    return bool(stable) or kind in ("mergesort", "stable")


def sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: bool = False
) -> Arr:
    a = as_array(a)
    a, axis = (flat(a), 0) if axis is None else (a, axis)
    return op("sort", a, axis=axis, stable=_is_stable(kind, order, stable), descending=descending)


def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: bool = False
) -> Arr:
    """Always stable, so that the result does not depend on the processor or on how the array is split."""
    _is_stable(kind, order, stable)
    a, axis = flat_unless(a, axis)
    return op("argsort", a, axis=axis, descending=descending)


def sort_complex(a: Any) -> Arr:
    a = sort(a)
    return a if a.dtype in COMPLEX else a.astype(np.complex64 if a.dtype.char in "bhBH" else np.complex128)


def lexsort(keys: Any, axis: int = -1) -> Arr:
    keys = as_arrays(*keys)
    if not keys:
        raise DTypeError("there must be at least one key")
    if len({key.shape for key in keys}) > 1:
        raise InvalidArgumentError("all keys must have the same shape")
    if not keys[0].ndim:
        return zeros_like(keys[0], np.int64)[()]
    order = op("argsort", keys[0], axis=axis)
    for key in keys[1:]:
        again = op("argsort", op("take_along_axis", key, order, axis=axis), axis=axis)
        order = op("take_along_axis", order, again, axis=axis)
    return order


def _partitioned(name: str, a: Any, kth: Any, axis: Any, kind: str, order: Any) -> Arr:
    _check_order(order)
    choice(kind, "kind", "introselect")
    a, axis = flat_unless(a, axis)
    places, size = integers(plain(kth), "kth"), a.shape[axis]
    if a.size and not all(-size <= place < size for place in places):
        raise InvalidArgumentError(f"kth {kth} is out of bounds for an axis of size {size}")
    dtype = a.dtype if name == "partition" else np.int64
    return borrow(name, a, places, axis, shapes=[None], dtype=dtype, along=(axis,))[0]


def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: Any = None) -> Arr:
    return _partitioned("partition", a, kth, axis, kind, order)


def argpartition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect", order: Any = None) -> Arr:
    return _partitioned("argpartition", a, kth, axis, kind, order)


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Arr:
    return op("searchsorted", *as_arrays(a, v, *[sorter] * (sorter is not None)), side=side)


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    ar, wanted = as_array(ar), (True, return_index, return_inverse, return_counts)
    if axis is not None and (axis := axis_of(axis, ar.ndim)) is not None and ar.ndim > 1:
        found = _unique_slices(ar, axis)
    else:
        name, places = _UNIQUE.get(tuple(map(bool, wanted[1:])), ("unique_all", (0, 1, 2, 3)))
        found = dict(zip(places, ops(name, ar), strict=True))
        if equal_nan and ar.dtype in FLOATING:
            found = _with_one_nan(found)
    results = tuple([boxed(found[place]) for place, asked in enumerate(wanted) if asked])
    return results if len(results) > 1 else results[0]


# By what is asked for: the cheapest op, and which of values, index, inverse and counts it gives.
_UNIQUE: dict[tuple[bool, ...], tuple[str, tuple[int, ...]]] = {
    (False, False, False): ("unique_values", (0,)),
    (False, True, False): ("unique_inverse", (0, 2)),
    (False, False, True): ("unique_counts", (0, 3)),
}


def _with_one_nan(found: dict[int, Arr]) -> dict[int, Arr]:
    nan = op("isnan", found[0])
    kept = nan.cumsum() <= 1
    if 3 in found:
        found[3] = where(nan, (found[3] * nan).sum(), found[3])
    return {place: op("minimum", x, (~nan).sum()) if place == 2 else x[kept] for place, x in found.items()}


def _unique_slices(ar: Arr, axis: int) -> dict[int, Arr]:
    slices = moveaxis(ar, axis, 0)
    rows = shaped_as(slices, (len(slices), int(np.prod(slices.shape[1:]))))
    order = lexsort(rows.T[::-1]) if rows.size != 0 else arange(len(rows), like=ar)
    rows = rows[order]
    first = op("concat", ones(min(1, len(rows)), bool, like=ar), (rows[1:] != rows[:-1]).any(1))
    index, inverse = order[first], zeros_like(order)
    inverse[order] = first.cumsum() - 1
    starts = op("concat", *first.nonzero(), np.array([len(rows)]))
    return {0: op("take", ar, index, axis=axis), 1: index, 2: inverse, 3: starts[1:] - starts[:-1]}


def unique_all(x: Any) -> sets.UniqueAllResult:
    return sets.UniqueAllResult(*map(boxed, sets.unique_all(as_array(x))))


def unique_counts(x: Any) -> sets.UniqueCountsResult:
    return sets.unique_counts(as_array(x))


def unique_inverse(x: Any) -> sets.UniqueInverseResult:
    return sets.UniqueInverseResult(*map(boxed, sets.unique_inverse(as_array(x))))


def unique_values(x: Any) -> Arr:
    return sets.unique_values(as_array(x))


def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Arr:
    choice(kind, "kind", None, "sort", "table")
    return boxed(sets.isin(*as_arrays(element, test_elements), invert=bool(invert)))


def union1d(ar1: Any, ar2: Any) -> Arr:
    return unique(op("concat", *as_arrays(ar1, ar2), axis=None))


def _merged(ar1: Any, ar2: Any, assume_unique: bool) -> Arr:
    return op("concat", *[x if assume_unique else unique(x) for x in as_arrays(ar1, ar2)], axis=None)


def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    if not return_indices:
        both = sort(_merged(ar1, ar2, assume_unique))
        return both[:-1][both[1:] == both[:-1]]
    (first, places1), (second, places2) = (unique(x, return_index=True) for x in as_arrays(ar1, ar2))
    order = argsort(both := op("concat", first, second))
    both, places = both[order], op("concat", places1, places2)[order]
    twice = both[1:] == both[:-1]
    return both[:-1][twice], places[:-1][twice], places[1:][twice]


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Arr:
    both = sort(_merged(ar1, ar2, assume_unique))
    end, apart = ones_like(both[:1], bool), both[1:] != both[:-1]
    return both[op("concat", end, apart) & op("concat", apart, end)]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Arr:
    ar1, ar2 = as_arrays(ar1, ar2)
    ar1 = flat(ar1) if assume_unique else unique(ar1)
    return ar1[isin(ar1, ar2, invert=True)]
