"""Statistical functions."""

from __future__ import annotations

from typing import Any

from farside.array_api.tensor import Axes, Tensor, TensorLike, call


def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return call("cumulative_prod", x, axis=axis, dtype=dtype, include_initial=include_initial)


def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return call("cumulative_sum", x, axis=axis, dtype=dtype, include_initial=include_initial)


def max(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("max", x, axis=axis, keepdims=keepdims)


def mean(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("mean", x, axis=axis, keepdims=keepdims)


def min(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("min", x, axis=axis, keepdims=keepdims)


def prod(x: TensorLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return call("prod", x, axis=axis, dtype=dtype, keepdims=keepdims)


def std(x: TensorLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return call("std", x, axis=axis, correction=correction, keepdims=keepdims)


def sum(x: TensorLike, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return call("sum", x, axis=axis, dtype=dtype, keepdims=keepdims)


def var(x: TensorLike, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return call("var", x, axis=axis, correction=correction, keepdims=keepdims)
