"""Indexing functions."""

from __future__ import annotations

from farside.array_api.tensor import Tensor, TensorLike, call


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor if `axis` is None."""
    return call("take", x, indices, axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    return call("take_along_axis", x, indices, axis=axis)
