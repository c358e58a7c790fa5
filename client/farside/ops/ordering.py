"""Ops that sort, search and find distinct elements."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, FLOATING, INTEGRAL, REAL_FLOATING, Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops import blocks
from farside.ops.blocks import by_element, every, quick_if_small
from farside.ops.shapes import INDEX, check_integral, choice, conversion_bytes, elements, flag, one_axis, same_size
from farside.ops.table import define

_SOME_INDICES = TensorSpec((None,), INDEX)


def _sort_rule(x: TensorSpec, /, *, axis: Any = -1, descending: Any = False, stable: Any = True) -> TensorSpec:
    one_axis(axis, x.ndim)
    flag(descending, "descending")
    flag(stable, "stable")
    return x


def _no_negative_zero(x: Array) -> bool:
    return not np.signbit(x[x == 0]).any()


def _sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    # The stable sort is several times slower, and shows only in the order of signed zeros.
    stable = bool(stable) and x.dtype in FLOATING and (x.dtype in COMPLEX or not every(_no_negative_zero, x))
    sort = _sort_stably if stable else _sort_quickly
    return np.flip(sort(np.flip(x, axis), axis), axis) if descending else sort(x, axis)


def _sort_quickly(x: Array, axis: int | None) -> Array:
    """With AVX-512, NumPy 2.4's own quick sort leaves some of a long float16 lane out of order."""
    return np.sort(x, axis, stable=x.dtype == np.float16)


def _sort_stably(x: Array, axis: int) -> Array:
    if x.dtype in COMPLEX or x.size > x.shape[axis]:
        return np.sort(x, axis, stable=True)
    # Merging would take half as much memory again. It is enough to put the zeros back in their order.
    result = _sort_quickly(x, axis)
    source, lane = x.reshape(-1), result.reshape(-1)
    position = lane.searchsorted(x.dtype.type(0))
    for block in np.array_split(source, 1 + x.size // blocks.ELEMENTS):
        zeros = block[block == 0]
        lane[position : position + len(zeros)] = zeros
        position += len(zeros)
    return result


def _sort_workspace(x: TensorSpec, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> int:
    """One lane among several may have to be made contiguous, and a stable sort merges by way of half a lane."""
    lane = elements(x, [axis])
    several = lane < elements(x)
    merges = x.dtype == np.float16 or (stable and (x.dtype in COMPLEX or (x.dtype in REAL_FLOATING and several)))
    return (lane * several + lane // 2 * merges) * x.dtype.itemsize


def _argsort_rule(x: TensorSpec, /, **attrs: Any) -> TensorSpec:
    return TensorSpec(_sort_rule(x, **attrs).shape, INDEX)


def _argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if descending:  # Reversed twice, so that equal elements keep their order.
        order = np.argsort(np.flip(x, axis), axis, stable=bool(stable))
        return np.flip(np.subtract(x.shape[axis] - 1, order, order), axis)
    return np.argsort(x, axis, stable=bool(stable))


def _argsort_workspace(x: TensorSpec, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> int:
    """As for `sort`, with positions beside the values. Small integers are sorted by radix, into a second lane."""
    lane = elements(x, [axis])
    merging = 0 if not stable else 8 if x.dtype.itemsize <= 2 and x.dtype not in REAL_FLOATING else 4
    return lane * (x.dtype.itemsize + 8 * (lane < elements(x)) + merging)


def _searchsorted_rule(
    x1: TensorSpec, x2: TensorSpec, sorter: TensorSpec | None = None, /, *, side: Any = "left"
) -> TensorSpec:
    choice(side, "side", "left", "right")
    if x1.ndim != 1:
        raise InvalidArgumentError(f"the sorted tensor must have one dimension, not shape {x1.shape}")
    if sorter is not None:
        check_integral(sorter, "sorter")
        complaint = f"sorter must have the sorted tensor's shape {x1.shape}, not {sorter.shape}"
        same_size(sorter.ndim, 1, complaint)
        same_size(sorter.shape[0], x1.shape[0], complaint)
    return TensorSpec(x2.shape, INDEX)


def _searchsorted(x1: Array, x2: Array, sorter: Array | None = None, /, *, side: Any = "left") -> Any:
    return x1.searchsorted(x2, side, None if sorter is None else sorter.astype(np.intp, copy=False))


def _searchsorted_in_blocks(x1: Array, x2: Array, sorter: Array | None = None, /, *, side: Any = "left") -> Any:
    x1 = x1.astype(np.result_type(x1, x2), copy=False)
    if sorter is not None:
        sorter = sorter.astype(np.intp, copy=False)
    return by_element(lambda block: x1.searchsorted(block, side, sorter), [x2], INDEX)


def _searchsorted_workspace(x1: TensorSpec, x2: TensorSpec, /, *sorter: TensorSpec, side: str = "left") -> int:
    converted = conversion_bytes(x1, np.result_type(x1.dtype, x2.dtype))
    return converted + sum(conversion_bytes(spec, INDEX) for spec in sorter)


def _nonzero_rule(x: TensorSpec, /) -> list[TensorSpec]:
    if not x.ndim:
        raise InvalidArgumentError("nonzero needs at least one dimension; reshape the tensor to (1,) first")
    return [_SOME_INDICES] * x.ndim


def _unique_values_rule(x: TensorSpec, /) -> TensorSpec:
    return TensorSpec((None,), x.dtype)


def _runs(x: Array) -> tuple[Array, Array]:
    """The elements in order, and which of them differ from the one before."""
    ordered, first = _sort_quickly(x, None), np.ones(x.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], first[1:])
    return ordered, first


def _unique_values(x: Array, /) -> Array:
    if x.dtype in INTEGRAL and x.size > 256**x.itemsize:  # A table of every value is quicker than sorting.
        present = np.zeros(256**x.itemsize, bool)
        present[x] = True
        return np.sort(np.flatnonzero(present).astype(x.dtype))
    ordered, first = _runs(x)  # NumPy's own does not always sort, and may build a hash table many times the size of x
    return ordered[first]


def _unique_counts(x: Array, /) -> tuple[Array, Array]:
    ordered, first = _runs(x)
    counts = np.flatnonzero(first)  # for now, where each run starts
    np.subtract(counts[1:], counts[:-1], counts[:-1])
    counts[-1:] = x.size - counts[-1:]
    return ordered[first], counts


def _unique_workspace(x: TensorSpec, /, *, inverse: bool) -> int:
    """A sorted copy and a mask. The inverse takes another of each, and two arrays of positions."""
    return elements(x) * (2 * x.dtype.itemsize + 18 if inverse else x.dtype.itemsize + 1)


def _unique_counts_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), _SOME_INDICES]


def _unique_inverse_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), TensorSpec(x.shape, INDEX)]


def _unique_all_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), _SOME_INDICES, TensorSpec(x.shape, INDEX), _SOME_INDICES]


define("sort", _sort_rule, _sort, workspace=_sort_workspace)
define("argsort", _argsort_rule, _argsort, workspace=_argsort_workspace)
define(
    "searchsorted",
    _searchsorted_rule,
    _searchsorted_in_blocks,
    specialize=quick_if_small(_searchsorted, _searchsorted_in_blocks),
    workspace=_searchsorted_workspace,
)
define("nonzero", _nonzero_rule, np.ndarray.nonzero, demand=lambda x: np.count_nonzero(x) * x.ndim * 8)
_SORTING, _INVERTING = (functools.partial(_unique_workspace, inverse=inverse) for inverse in (False, True))
define("unique_values", _unique_values_rule, _unique_values, workspace=_SORTING)
define("unique_counts", _unique_counts_rule, _unique_counts, workspace=_SORTING)
define("unique_inverse", _unique_inverse_rule, np.unique_inverse, workspace=_INVERTING)
define("unique_all", _unique_all_rule, np.unique_all, workspace=_INVERTING)
