"""Indexing functions."""

from __future__ import annotations

import numpy as np

from farside.array_api.tensor import Tensor, TensorLike, call


def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor if `axis` is None."""
    if isinstance(indices, list | tuple) and not indices:
        indices = np.zeros(0, np.int64)  # An empty list would count as floating point.
    return call("take", x, indices, axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    return call("take_along_axis", x, indices, axis=axis)
