"""`numpy.linalg`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from farside import linalg as standard
from farside.core.dtypes import COMPLEX, float_info, result_dtype
from farside.core.errors import InvalidArgumentError, SingularMatrixError
from farside.numpy import products, shapes
from farside.numpy.conversion import (
    Arr,
    along,
    as_array,
    as_arrays,
    axes_of,
    deliver,
    flat,
    inexact,
    op,
    ops,
    real_if_so,
    shaped_as,
    where,
)
from farside.numpy.creation import zeros
from farside.ops.shapes import choice, same_size

__all__ = [
    "LinAlgError",
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]

_UNSET: Any = np._NoValue


def _matrices(a: Any, like: Any = None) -> Arr:
    if (a := as_array(a, None, like)).ndim < 2:
        raise SingularMatrixError(f"expected a matrix or a stack of them, not shape {a.shape}")
    return a


def _square(a: Any, like: Any = None) -> Arr:
    if len(set((a := _matrices(a, like)).shape[-2:]) - {None}) > 1:
        raise SingularMatrixError(f"expected a square matrix or a stack of them, not shape {a.shape}")
    return a


def _lower(a: Any, UPLO: str) -> Arr:
    choice(UPLO.upper(), "UPLO", "L", "U")
    return _square(a) if UPLO.upper() == "L" else _square(a).mT.conj()


def _hermitian(a: Any, given: bool) -> Arr:
    """Where NumPy would read only the lower triangle, the matrix which that stands for."""
    return op("tril", a := _square(a)) + op("tril", a, k=-1).mT.conj() if given else _matrices(a)


def cholesky(a: Any, /, *, upper: bool = False) -> Arr:
    return standard.cholesky(_square(a), upper=upper)


def det(a: Any) -> Arr:
    return standard.det(_square(a))


def slogdet(a: Any) -> standard.SlogdetResult:
    return standard.slogdet(_square(a))


def inv(a: Any) -> Arr:
    return standard.inv(_square(a))


def solve(a: Any, b: Any) -> Arr:
    a = _square(a, b)
    return standard.solve(a, as_array(b, None, a))


def eig(a: Any) -> standard.EigResult:
    """As in NumPy, the results for a real matrix are real if they can be. So the client waits, except in a trace."""
    results = ops("linalg.eig", a := _square(a))
    return standard.EigResult(*(results if a.dtype in COMPLEX else real_if_so(*results)))


def eigvals(a: Any) -> Arr:
    values = op("linalg.eigvals", a := _square(a))
    return values if a.dtype in COMPLEX else real_if_so(values)[0]


def eigh(a: Any, UPLO: str = "L") -> standard.EighResult:
    return standard.eigh(_lower(a, UPLO))


def eigvalsh(a: Any, UPLO: str = "L") -> Arr:
    return standard.eigvalsh(_lower(a, UPLO))


def qr(a: Any, mode: Any = "reduced") -> Any:
    choice(mode, "mode", "reduced", "complete", "r")
    return standard.qr(_matrices(a)).R if mode == "r" else standard.qr(_matrices(a), mode=mode)


def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    a = _hermitian(a, hermitian)
    return standard.svd(a, full_matrices=bool(full_matrices)) if compute_uv else standard.svdvals(a)


def svdvals(x: Any, /) -> Arr:
    return svd(x, compute_uv=False)


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Arr:
    if rcond is not None and rtol is not _UNSET:
        raise InvalidArgumentError("give rtol or rcond, not both")
    return standard.pinv(
        _hermitian(a, hermitian), rtol=rcond if rcond is not None else 1e-15 if rtol is _UNSET else rtol
    )


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Arr:
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("give tol or rtol, not both")
    if (A := as_array(A)).ndim < 2:
        return A.any().astype(np.int64)
    A = _hermitian(A, hermitian)
    return (
        standard.matrix_rank(A, rtol=rtol) if tol is None else (svdvals(A) > as_array(tol, None, A)[..., None]).sum(-1)
    )


def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Arr, Arr, Arr, Arr]:
    a, b = as_arrays(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise SingularMatrixError(f"cannot solve a system of shape {a.shape} for a right-hand side of shape {b.shape}")
    dtype, (rows, columns) = result_dtype(inexact(a.dtype), inexact(b.dtype)), a.shape
    wide = result_dtype(dtype, np.float64)  # as in NumPy, whose cut-off is for that precision
    a, sides = a.astype(wide, copy=False), (b if b.ndim == 2 else along(b, 0, 2)).astype(wide, copy=False)
    u, s, vh = svd(a, full_matrices=False)
    epsilon = float(float_info(dtype).eps)
    kept = s > s[:1] * (epsilon * max(rows, columns) if rcond is None else float_info(wide).eps if rcond < 0 else rcond)
    x = vh.T.conj() @ (along(where(kept, 1 / where(kept, s, 1), 0), 0, 2) * (u.T.conj() @ sides))
    del u
    rank, real = kept.sum(), float_info(dtype).dtype
    if rows > columns:
        residuals = op("square", abs(sides - a @ x)).sum(0).astype(real)
        residuals = residuals[op("broadcast_to", rank == columns, shape=residuals.shape)]
    else:
        residuals = zeros(0, real, like=a)
    return (x if b.ndim == 2 else flat(x)).astype(dtype, copy=False), residuals, rank.astype(np.int32), s.astype(real)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Arr:
    if isinstance(ord, str):
        raise InvalidArgumentError(f"{ord!r} is an order for matrices, not for vectors")
    return standard.vector_norm(as_array(x), axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Arr:
    return standard.matrix_norm(as_array(x), keepdims=keepdims, ord="fro" if ord == "f" else ord)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Arr:
    x = as_array(x)
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    same_size(len(axes), 2, f"a norm is over one axis or two, not {len(axes)}")
    result = matrix_norm(shapes.moveaxis(x, axes, (-2, -1)), ord=ord)
    return op("expand_dims", result, axis=axes) if keepdims else result


def cond(x: Any, p: Any = None) -> Arr:
    if not math.prod((x := _matrices(x)).shape[-2:]):
        raise SingularMatrixError("an empty matrix has no condition number")
    if p in (None, 2, -2):
        values = svdvals(x)
        result = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return where(op("isnan", result), math.inf, result)
    singular = slogdet(x).sign == 0
    regular = where(singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x)
    return where(singular, math.inf, matrix_norm(x, ord=p) * matrix_norm(inv(regular), ord=p))


def matrix_power(a: Any, n: int) -> Arr:
    return standard.matrix_power(_square(a), n)


def multi_dot(arrays: Any, *, out: Any = None) -> Arr:
    """In the order that takes the fewest multiplications."""
    if len(arrays := as_arrays(*arrays)) < 2:
        raise InvalidArgumentError("multi_dot needs at least two arrays")
    if len(arrays) == 2:
        return products.dot(arrays[0], arrays[1], out)
    if any(x.ndim != 2 and not (x.ndim == 1 and n in (0, len(arrays) - 1)) for n, x in enumerate(arrays)):
        raise SingularMatrixError("only the first and the last may be vectors, and all others must be matrices")
    sizes = [math.prod(arrays[0].shape[:-1]), *map(len, arrays[1:]), math.prod(arrays[-1].shape[1:])]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The cost of a run, and where to cut it."""
        cuts = range(start + 1, stop)
        costs = [best(start, cut)[0] + best(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop] for cut in cuts]
        return min(zip(costs, cuts, strict=True), default=(0, 0))

    def product(start: int, stop: int) -> Arr:
        cut = best(start, stop)[1]
        return product(start, cut) @ product(cut, stop) if cut else arrays[start]

    return deliver(product(0, len(arrays)), out)


def tensorinv(a: Any, ind: int = 2) -> Arr:
    if ind <= 0:
        raise InvalidArgumentError(f"ind must be positive, not {ind}")
    sizes = (a := as_array(a)).shape
    return shaped_as(inv(shaped_as(a, (math.prod(sizes[ind:]), -1))), sizes[ind:] + sizes[:ind])


def tensorsolve(a: Any, b: Any, axes: Any = None) -> Arr:
    a, b = as_arrays(a, b)
    a = a if axes is None else shapes.moveaxis(a, axes, range(-len(axes), 0))
    if a.size != (size := math.prod(a.shape[b.ndim :])) ** 2:
        raise SingularMatrixError(f"shape {a.shape} is not a square system for a right-hand side of shape {b.shape}")
    return shaped_as(solve(shaped_as(a, (size, size)), flat(b)), a.shape[b.ndim :])


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Arr:
    return standard.cross(*as_arrays(x1, x2), axis=axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Arr:
    return shapes.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Arr:
    return products.trace(x, offset, -2, -1, dtype)


def outer(x1: Any, x2: Any, /) -> Arr:
    return standard.outer(*as_arrays(x1, x2))


def matmul(x1: Any, x2: Any, /) -> Arr:
    return standard.matmul(*as_arrays(x1, x2))


def matrix_transpose(x: Any, /) -> Arr:
    return shapes.matrix_transpose(x)


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Arr:
    return products.tensordot(x1, x2, axes)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Arr:
    return op("vecdot", *as_arrays(x1, x2), axis=axis)
