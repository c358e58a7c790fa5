"""Indexing functions."""

from __future__ import annotations

from farside.array_api.keys import as_integers
from farside.array_api.tensor import Tensor, TensorLike, call, kind_of, plain, wrap
from farside.array_api.variable import Variable


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor if `axis` is None."""
    return _taken("take", x, indices, axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    return _taken("take_along_axis", x, indices, axis)


def _taken(name: str, x: TensorLike, indices: TensorLike, axis: int | None) -> Tensor:
    indices = as_integers(indices)
    if isinstance(x, Variable):
        return wrap(x._selected(name, (indices,), {"axis": plain(axis)}), kind_of([indices]))
    return call(name, x, indices, axis=axis)
