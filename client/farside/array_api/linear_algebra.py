"""The linear algebra of the main namespace. The rest is in `farside.linalg`."""

from __future__ import annotations

from collections.abc import Sequence

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, binary, call
from farside.ops.table import OPS


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return binary(OPS["matmul"], x1, x2)


def matrix_transpose(x: TensorLike, /) -> Tensor:
    return asarray(x).mT


def tensordot(x1: TensorLike, x2: TensorLike, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Tensor:
    return call("tensordot", x1, x2, axes=axes)


def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    return call("vecdot", x1, x2, axis=axis)
