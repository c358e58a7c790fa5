"""Matrix decompositions and norms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from farside.core.dtypes import COMPLEX, FLOATING, HALF, REAL_FLOATING, Array, DType, float_info, widened
from farside.core.errors import DTypeError, InvalidArgumentError, SingularMatrixError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.blocks import every, fold, quick_if_small
from farside.ops.shapes import (
    INDEX,
    broadcast,
    check_broadcasts_to,
    choice,
    conversion_bytes,
    diagonal_offset,
    elements,
    flag,
    many_axes,
    number,
    reduced,
    same_size,
)
from farside.ops.table import Kernel, Rule, define

_Count: TypeAlias = Callable[..., int]  # elements, given a matrix's rows and columns and the op's attributes
_PANEL = 64  # LAPACK's blocked routines work on up to this many columns at a time


def matrices(shape: Shape) -> tuple[Shape, int | None, int | None]:
    """The shape of the stack, the rows and the columns."""
    if len(shape) < 2:
        raise InvalidArgumentError(f"expected a matrix or a stack of them, not shape {shape}")
    return shape[:-2], shape[-2], shape[-1]


def square_matrices(shape: Shape) -> tuple[Shape, int | None]:
    stack, rows, columns = matrices(shape)
    return stack, same_size(rows, columns, f"expected a square matrix or a stack of them, not shape {shape}")


def _smaller(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else min(first, second)


def _inexact(x: TensorSpec | Array) -> DType:
    return x.dtype if x.dtype in FLOATING else np.dtype(np.float64)


def _lapack(x: TensorSpec) -> DType:
    if x.dtype in HALF:
        raise DTypeError(f"linear algebra is not available in {x.dtype}; convert to float32 first")
    return _inexact(x)


def _real(dtype: DType) -> DType:
    return np.dtype(float_info(dtype).dtype)


def _inv_rule(x: TensorSpec, /) -> TensorSpec:
    stack, size = square_matrices(x.shape)
    return TensorSpec((*stack, size, size), _lapack(x))


def _cholesky_rule(x: TensorSpec, /, *, upper: Any = False) -> TensorSpec:
    flag(upper, "upper")
    return _inv_rule(x)


def _det_rule(x: TensorSpec, /) -> TensorSpec:
    return TensorSpec(square_matrices(x.shape)[0], _lapack(x))


def _slogdet_rule(x: TensorSpec, /) -> list[TensorSpec]:
    sign = _det_rule(x)
    return [sign, TensorSpec(sign.shape, _real(sign.dtype))]


def _eigvalsh_rule(x: TensorSpec, /) -> TensorSpec:
    return _svdvals_rule(_inv_rule(x))


def _eigh_rule(x: TensorSpec, /) -> list[TensorSpec]:
    return [_eigvalsh_rule(x), _inv_rule(x)]


def _complex(dtype: DType) -> DType:
    return np.result_type(dtype, 1j)


def _eig_rule(x: TensorSpec, /) -> list[TensorSpec]:
    square = _inv_rule(x)
    return [TensorSpec(shape, _complex(square.dtype)) for shape in (square.shape[:-1], square.shape)]


def _eigvals_rule(x: TensorSpec, /) -> TensorSpec:
    return _eig_rule(x)[0]


def _eig(x: Array, /) -> list[Array]:
    """NumPy's results are real if every eigenvalue is, but a dtype must not depend on values."""
    return [y.astype(_complex(y.dtype), copy=False) for y in np.linalg.eig(x)]


def _eigvals(x: Array, /) -> Array:
    values = np.linalg.eigvals(x)
    return values.astype(_complex(values.dtype), copy=False)


def _solve_rule(x1: TensorSpec, x2: TensorSpec, /) -> TensorSpec:
    stack, size = square_matrices(x1.shape)
    complaint = f"cannot solve a system of shape {x1.shape} for a right-hand side of shape {x2.shape}"
    if not x2.ndim:
        raise InvalidArgumentError(complaint)
    size = same_size(size, x2.shape[-2:][0], complaint)
    shape = (*stack, size) if x2.ndim == 1 else (*broadcast(stack, x2.shape[:-2]), size, x2.shape[-1])
    return TensorSpec(shape, np.result_type(_lapack(x1), _lapack(x2)))


def _qr_rule(x: TensorSpec, /, *, mode: Any = "reduced") -> list[TensorSpec]:
    choice(mode, "mode", "reduced", "complete")
    stack, rows, columns = matrices(x.shape)
    inner = rows if mode == "complete" else _smaller(rows, columns)
    return [TensorSpec((*stack, rows, inner), _lapack(x)), TensorSpec((*stack, inner, columns), _lapack(x))]


def _svdvals_rule(x: TensorSpec, /) -> TensorSpec:
    stack, rows, columns = matrices(x.shape)
    return TensorSpec((*stack, _smaller(rows, columns)), _real(_lapack(x)))


def _svd_rule(x: TensorSpec, /, *, full_matrices: Any = True) -> list[TensorSpec]:
    stack, rows, columns = matrices(x.shape)
    values = _svdvals_rule(x)
    left, right = (rows, columns) if flag(full_matrices, "full_matrices") else (values.shape[-1],) * 2
    return [TensorSpec((*stack, rows, left), _lapack(x)), values, TensorSpec((*stack, right, columns), _lapack(x))]


def _finite(x: Array) -> Array:
    """Given an infinity, LAPACK's SVD may print to the worker's log or never return."""
    if not every(lambda block: np.isfinite(block).all(), x):
        raise SingularMatrixError("the singular values of a matrix that holds NaN or infinity are not defined")
    return x


def _svdvals(x: Array, /) -> Any:
    return np.linalg.svdvals(_finite(x))


def _svd(x: Array, /, *, full_matrices: bool = True) -> Any:
    return np.linalg.svd(_finite(x), full_matrices)


def _pinv_rule(x: TensorSpec, rtol: TensorSpec | None = None, /) -> TensorSpec:
    stack, rows, columns = matrices(x.shape)
    if rtol is not None:
        check_broadcasts_to(rtol.shape, stack, "rtol")
        if rtol.dtype in COMPLEX:
            raise DTypeError(f"rtol must be real, not {rtol.dtype}")
    return TensorSpec((*stack, columns, rows), _lapack(x))


def _pinv(x: Array, rtol: Any = None, /) -> Any:
    return np.linalg.pinv(_finite(x if x.dtype in FLOATING else x.astype(np.float64)), rtol=rtol)


def _matrix_rank_rule(x: TensorSpec, rtol: TensorSpec | None = None, /) -> TensorSpec:
    return TensorSpec(_pinv_rule(x, rtol).shape[:-2], INDEX)


def _matrix_rank(x: Array, rtol: Array | None = None, /) -> Any:
    return np.linalg.matrix_rank(_finite(x), rtol=rtol) if x.size else np.zeros(x.shape[:-2], INDEX)


def _diagonal_rule(x: TensorSpec, /, *, offset: Any = 0) -> TensorSpec:
    stack, rows, columns = matrices(x.shape)
    offset = diagonal_offset(offset, "offset", rows, columns)
    if rows is None or columns is None:
        return TensorSpec((*stack, None), x.dtype)
    return TensorSpec((*stack, max(0, min(rows + min(offset, 0), columns - max(offset, 0)))), x.dtype)


def _diagonal(x: Array, /, *, offset: int = 0) -> Array:
    return x.diagonal(diagonal_offset(offset, "offset", *x.shape[-2:]), -2, -1).copy()


def _vector_norm_rule(x: TensorSpec, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> TensorSpec:
    axes = many_axes(axis, x.ndim)
    if number(ord, "ord") == -np.inf and any(x.shape[place] == 0 for place in axes):
        raise InvalidArgumentError(f"an empty axis of shape {x.shape} has no smallest element")
    return TensorSpec(reduced(x.shape, axes, keepdims), _real(_inexact(x)))


def _vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if not x.size and ord == np.inf:  # Older NumPy refuses this.
        return np.abs(x if x.dtype in FLOATING else x.astype(np.float64)).sum(axis, keepdims=keepdims)
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def _norm_in_blocks(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    axes, dtype = many_axes(axis, x.ndim), _inexact(x)
    if not x.size:
        return np.asarray(_vector_norm(x, axis=axis, keepdims=keepdims, ord=ord), _real(dtype))
    combine = {np.inf: np.maximum, -np.inf: np.minimum}.get(ord, np.add)
    power = ord if ord and combine is np.add else 1

    def terms(block: Array) -> Any:
        if ord == 2 and dtype in REAL_FLOATING:
            return np.square(block, dtype=widened(dtype))
        return block != 0 if ord == 0 else np.abs(block.astype(widened(dtype), copy=False)) ** power

    return fold(terms, [x], axes, keepdims, _real(dtype), combine, lambda total: total ** (1 / power))


def _define_lapack(name: str, rule: Rule, kernel: Kernel, scratch: _Count, kept: _Count = lambda m, n: 0) -> None:
    """NumPy converts to double precision and back, and gives LAPACK a copy of one matrix at a time.

    `scratch` counts what is held while LAPACK works on one, and `kept` what is held for each of the others meanwhile.
    """

    def workspace(x: TensorSpec, /, *others: TensorSpec, **attrs: Any) -> int:
        results = rule(x, *others, **attrs)
        results = [results] if isinstance(results, TensorSpec) else results
        double = np.result_type(np.float64, x.dtype, *[spec.dtype for spec in others])
        converted = sum(conversion_bytes(spec, double) for spec in (x, *others))
        converted += sum(conversion_bytes(spec, np.result_type(np.float64, spec.dtype)) for spec in results)
        rows, columns, count = elements(x, [-2]), elements(x, [-1]), elements(x, range(x.ndim - 2))
        once = scratch(rows, columns, **attrs) + _PANEL * min(rows, columns)
        once += sum(elements(spec, range(spec.ndim)[-2:]) for spec in others)
        each = kept(rows, columns)
        return converted + (max(once, each) + (count - 1) * each) * double.itemsize if count else 0

    define(f"linalg.{name}", rule, kernel, workspace=workspace)


def _one_copy(rows: int, columns: int, **attrs: Any) -> int:
    return rows * columns


def _qr_scratch(rows: int, columns: int, mode: str = "reduced") -> int:
    return 2 * rows * columns + rows * (rows if mode == "complete" else min(rows, columns))


def svd_scratch(rows: int, columns: int, full_matrices: bool = False) -> int:
    inner = min(rows, columns)
    vectors = rows**2 + columns**2 if full_matrices else inner * (rows + columns)
    return rows * columns + vectors + 4 * inner**2


_define_lapack("cholesky", _cholesky_rule, np.linalg.cholesky, _one_copy)
_define_lapack("det", _det_rule, np.linalg.det, _one_copy)
_define_lapack("eig", _eig_rule, _eig, lambda m, n: 4 * m * n, lambda m, n: 2 * m * (n + 1))
_define_lapack("eigh", _eigh_rule, np.linalg.eigh, lambda m, n: 3 * m * n)
_define_lapack("eigvals", _eigvals_rule, _eigvals, _one_copy, lambda m, n: 2 * m + m * n // 8)
_define_lapack("eigvalsh", _eigvalsh_rule, np.linalg.eigvalsh, _one_copy)
_define_lapack("inv", _inv_rule, np.linalg.inv, lambda m, n: 2 * m * n)
_define_lapack("matrix_rank", _matrix_rank_rule, _matrix_rank, _one_copy, lambda m, n: 2 * min(m, n) + 2)
_define_lapack("pinv", _pinv_rule, _pinv, svd_scratch, lambda m, n: m * n + min(m, n) * (2 * m + n + 2))
_define_lapack("qr", _qr_rule, np.linalg.qr, _qr_scratch, lambda m, n: m * n + min(m, n))
_define_lapack("slogdet", _slogdet_rule, np.linalg.slogdet, _one_copy)
_define_lapack("solve", _solve_rule, np.linalg.solve, _one_copy)
_define_lapack("svd", _svd_rule, _svd, functools.partial(svd_scratch, full_matrices=True))
_define_lapack("svdvals", _svdvals_rule, _svdvals, _one_copy)
define("linalg.diagonal", _diagonal_rule, _diagonal)
define(
    "linalg.vector_norm", _vector_norm_rule, _norm_in_blocks, specialize=quick_if_small(_vector_norm, _norm_in_blocks)
)
