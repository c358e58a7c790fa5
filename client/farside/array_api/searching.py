"""Searching functions."""

from __future__ import annotations

from typing import Literal, overload

from farside.array_api.tensor import Axes, Tensor, TensorLike, call, call_many


def argmax(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return call("argmax", x, axis=axis, keepdims=keepdims)


def argmin(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return call("argmin", x, axis=axis, keepdims=keepdims)


def count_nonzero(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("sum", call("astype", x, dtype=bool), axis=axis, keepdims=keepdims)


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    return tuple(call_many("nonzero", x))


def searchsorted(
    x1: TensorLike, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: TensorLike | None = None
) -> Tensor:
    return call("searchsorted", x1, x2, *(() if sorter is None else (sorter,)), side=side)


@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...
@overload
def where(condition: TensorLike, /) -> tuple[Tensor, ...]: ...
def where(
    condition: TensorLike, x1: TensorLike | None = None, x2: TensorLike | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """With only a condition it is `nonzero`, as in NumPy."""
    if x1 is None and x2 is None:
        return nonzero(condition)
    return call("where", condition, x1, x2)
