"""The standard's chapter of utility functions."""

from __future__ import annotations

from farside.array_api.tensor import Axes, Tensor, TensorLike, call, plain, shaped
from farside.core.dtypes import BOOLEAN
from farside.core.errors import InvalidArgumentError
from farside.ops.shapes import integer, one_axis, replaced


def all(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("all", x, axis=axis, keepdims=keepdims)


def any(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return call("any", x, axis=axis, keepdims=keepdims)


def diff(
    x: TensorLike, /, n: int = 1, *, axis: int = -1, prepend: TensorLike | None = None, append: TensorLike | None = None
) -> Tensor:
    x = shaped(x)
    axis = one_axis(plain(axis), x.ndim)
    if integer(plain(n), "n") < 0:
        raise InvalidArgumentError(f"n must not be negative, and is {n}")
    parts = [shaped(part) for part in (prepend, x, append) if part is not None]
    if n == 0 or len(parts) > 1 or not isinstance(x, Tensor):
        device = x.device if isinstance(x, Tensor) else None
        edge = [
            part if part.ndim else call("broadcast_to", part, shape=replaced(x.shape, axis, 1), device=device)
            for part in parts
        ]
        x = call("concat", *edge, axis=axis)
    before = (slice(None),) * axis
    for _ in range(n):
        x = call("not_equal" if x.dtype in BOOLEAN else "subtract", x[*before, 1:], x[*before, :-1])
    return x
