"""Sorting functions."""

from __future__ import annotations

from farside.array_api.tensor import Tensor, TensorLike, call


def argsort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return call("argsort", x, axis=axis, descending=descending, stable=stable)


def sort(x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return call("sort", x, axis=axis, descending=descending, stable=stable)
