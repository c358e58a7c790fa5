"""The standard's linear algebra extension. Each function takes a matrix or a stack of them."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from farside.array_api.creation import asarray, eye
from farside.array_api.linear_algebra import matmul, matrix_transpose, tensordot, vecdot
from farside.array_api.tensor import Axes, Tensor, TensorLike, call, call_many, known_size, plain, shaped
from farside.core.errors import InvalidArgumentError
from farside.ops.linalg import matrices, square_matrices
from farside.ops.shapes import choice, integer, one_axis
from farside.runtime import device_near

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    return call("linalg.cholesky", x, upper=upper)


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    axis = plain(axis)
    a, b = _components(x1, axis), _components(x2, axis)
    parts = [call("multiply", a[i], b[j]) - call("multiply", a[j], b[i]) for i, j in ((1, 2), (2, 0), (0, 1))]
    return call("stack", *parts, axis=axis)


def _components(x: TensorLike, axis: int) -> list[Any]:
    x = shaped(x)
    axis = one_axis(axis, x.ndim)
    if known_size(x, axis) != 3:
        raise InvalidArgumentError(f"a cross product needs 3 elements along axis {axis}, not shape {x.shape}")
    before: Any = (slice(None),) * axis
    return [x[*before, position] for position in range(3)]


def det(x: TensorLike, /) -> Tensor:
    return call("linalg.det", x)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    return call("linalg.diagonal", x, offset=offset)


def eig(x: TensorLike, /) -> EigResult:
    """Both results are complex, even where every eigenvalue is real."""
    return EigResult(*call_many("linalg.eig", x))


def eigh(x: TensorLike, /) -> EighResult:
    return EighResult(*call_many("linalg.eigh", x))


def eigvals(x: TensorLike, /) -> Tensor:
    return call("linalg.eigvals", x)


def eigvalsh(x: TensorLike, /) -> Tensor:
    return call("linalg.eigvalsh", x)


def inv(x: TensorLike, /) -> Tensor:
    return call("linalg.inv", x)


def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    choice(ord, "ord", "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf, None)
    x = shaped(x)
    matrices(x.shape)
    if ord is None or ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    parts = svdvals(x) if ord in ("nuc", 2, -2) else vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    norm = vector_norm(parts, axis=-1, ord=1 if ord == "nuc" else math.copysign(math.inf, ord))
    return call("expand_dims", norm, axis=(-2, -1)) if keepdims else norm


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    x, n = asarray(x), integer(plain(n), "n")
    square_matrices(x.shape)
    if n == 0:
        identity = eye(known_size(x, -1), dtype=x.dtype, device=device_near(x._handle(), None))
        return call_many("broadcast_arrays", identity, x)[0]
    if n == 1:
        return x.astype(x.dtype)
    square, n = (inv(x), -n) if n < 0 else (x, n)
    while n % 2 == 0:
        square, n = square @ square, n // 2
    result = square
    while n := n // 2:
        square = square @ square
        result = result @ square if n % 2 else result
    return result


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    return call("linalg.matrix_rank", x, *(() if rtol is None else (rtol,)))


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    x1, x2 = shaped(x1), shaped(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgumentError(f"an outer product takes two vectors, not shapes {x1.shape} and {x2.shape}")
    return call("multiply", x1[:, None], x2)


def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    return call("linalg.pinv", x, *(() if rtol is None else (rtol,)))


def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    return QRResult(*call_many("linalg.qr", x, mode=mode))


def slogdet(x: TensorLike, /) -> SlogdetResult:
    return SlogdetResult(*call_many("linalg.slogdet", x))


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return call("linalg.solve", x1, x2)


def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    return SVDResult(*call_many("linalg.svd", x, full_matrices=full_matrices))


def svdvals(x: TensorLike, /) -> Tensor:
    return call("linalg.svdvals", x)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return call("sum", diagonal(x, offset=offset), axis=-1, dtype=dtype)


def vector_norm(x: TensorLike, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    return call("linalg.vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
