"""Ops that sort, search and find distinct elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import INDEX, check_integral, choice, flag, one_axis, same_size
from farside.ops.table import define

_SOME_INDICES = TensorSpec((None,), INDEX)


def _sort_rule(x: TensorSpec, /, *, axis: Any = -1, descending: Any = False, stable: Any = True) -> TensorSpec:
    one_axis(axis, x.ndim)
    flag(descending, "descending")
    flag(stable, "stable")
    return x


def _sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    # The stable sort is several times slower, and shows only in the order of signed zeros.
    stable = bool(stable) and x.dtype.kind in "fc" and (x.dtype.kind == "c" or bool(np.signbit(x[x == 0]).any()))
    if descending:
        return np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis)
    return np.sort(x, axis, stable=stable)


def _argsort_rule(x: TensorSpec, /, **attrs: Any) -> TensorSpec:
    return TensorSpec(_sort_rule(x, **attrs).shape, INDEX)


def _argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Any:
    if descending:  # Reversed twice, so that equal elements keep their order.
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=bool(stable)), axis)
    return np.argsort(x, axis, stable=bool(stable))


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


def _nonzero_rule(x: TensorSpec, /) -> list[TensorSpec]:
    if not x.ndim:
        raise InvalidArgumentError("nonzero needs at least one dimension; reshape the tensor to (1,) first")
    return [_SOME_INDICES] * x.ndim


def _unique_values_rule(x: TensorSpec, /) -> TensorSpec:
    return TensorSpec((None,), x.dtype)


def _unique_values(x: Array, /) -> Array:
    return np.unique(x, equal_nan=False)  # `np.unique_values` does not always sort


def _unique_counts_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), _SOME_INDICES]


def _unique_inverse_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), TensorSpec(x.shape, INDEX)]


def _unique_all_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_unique_values_rule(x), _SOME_INDICES, TensorSpec(x.shape, INDEX), _SOME_INDICES]


define("sort", _sort_rule, _sort)
define("argsort", _argsort_rule, _argsort)
define("searchsorted", _searchsorted_rule, _searchsorted)
define("nonzero", _nonzero_rule, np.ndarray.nonzero, demand=lambda x: np.count_nonzero(x) * x.ndim * 8)
define("unique_values", _unique_values_rule, _unique_values)
define("unique_counts", _unique_counts_rule, np.unique_counts)
define("unique_inverse", _unique_inverse_rule, np.unique_inverse)
define("unique_all", _unique_all_rule, np.unique_all)
