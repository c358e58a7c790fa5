"""Indexing functions."""

from __future__ import annotations

import numpy as np

from farside.array_api.tensor import Tensor, TensorLike, call, plain, wrap
from farside.array_api.variable import Variable


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor if `axis` is None."""
    if isinstance(indices, list | tuple) and not indices:
        indices = np.zeros(0, np.int64)  # An empty list would count as floating point.
    return _taken("take", x, indices, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    return _taken("take_along_axis", x, indices, axis)


def _taken(name: str, x: TensorLike, indices: TensorLike, axis: int | None) -> Tensor:
    if isinstance(x, Variable):
        return wrap(x._selected(name, (indices,), {"axis": plain(axis)}))
    return call(name, x, indices, axis=axis)
