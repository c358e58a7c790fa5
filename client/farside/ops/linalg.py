"""Matrix products, decompositions and norms."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array, DType
from farside.core.errors import DTypeError, InvalidArgumentError, SingularMatrixError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.shapes import (
    INDEX,
    broadcast,
    check_broadcasts_to,
    choice,
    diagonal_offset,
    flag,
    integer,
    integers,
    many_axes,
    number,
    one_axis,
    reduced,
    replaced,
    same_size,
)
from farside.ops.table import define


def _matmul_rule(x1: TensorSpec, x2: TensorSpec, /) -> TensorSpec:
    complaint = f"cannot multiply matrices of shapes {x1.shape} and {x2.shape}"
    if not x1.ndim or not x2.ndim:
        raise InvalidArgumentError(f"{complaint}; use * to multiply by a scalar")
    same_size(x1.shape[-1], x2.shape[-2:][0], f"{complaint}: the inner sizes differ")
    columns = x2.shape[-1:] if x2.ndim > 1 else ()
    shape = (*broadcast(x1.shape[:-2], x2.shape[:-2]), *x1.shape[-2:-1], *columns)
    return TensorSpec(shape, np.result_type(x1.dtype, x2.dtype))


def contracted_axes(axes: Any, ndim1: int, ndim2: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of each operand that `tensordot` sums over."""
    if not isinstance(axes, tuple):
        if not 0 <= integer(axes, "axes") <= min(ndim1, ndim2):
            raise InvalidArgumentError(f"cannot contract {axes} axes of tensors with {ndim1} and {ndim2} dimensions")
        return tuple(range(ndim1 - axes, ndim1)), tuple(range(axes))
    if len(axes) != 2 or len(integers(axes[0], "axis")) != len(integers(axes[1], "axis")):
        raise InvalidArgumentError(f"axes must be an integer or two sequences of the same length, not {axes}")
    return many_axes(axes[0], ndim1), many_axes(axes[1], ndim2)


def _tensordot_rule(x1: TensorSpec, x2: TensorSpec, /, *, axes: Any = 2) -> TensorSpec:
    axes1, axes2 = contracted_axes(axes, x1.ndim, x2.ndim)
    for a, b in zip(axes1, axes2, strict=True):
        same_size(x1.shape[a], x2.shape[b], f"cannot contract axis {a} of {x1.shape} with axis {b} of {x2.shape}")
    shape = reduced(x1.shape, axes1, False) + reduced(x2.shape, axes2, False)
    return TensorSpec(shape, np.result_type(x1.dtype, x2.dtype))


def _vecdot_rule(x1: TensorSpec, x2: TensorSpec, /, *, axis: Any = -1) -> TensorSpec:
    a, b = one_axis(axis, x1.ndim), one_axis(axis, x2.ndim)
    same_size(x1.shape[a], x2.shape[b], f"shapes {x1.shape} and {x2.shape} differ along axis {axis}")
    return TensorSpec(broadcast(replaced(x1.shape, a), replaced(x2.shape, b)), np.result_type(x1.dtype, x2.dtype))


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


def _inexact(x: TensorSpec) -> DType:
    return x.dtype if x.dtype.kind in "fc" else np.dtype(np.float64)


def _lapack(x: TensorSpec) -> DType:
    if x.dtype == np.float16:
        raise DTypeError("linear algebra is not available in float16; convert to float32 first")
    return _inexact(x)


def _real(dtype: DType) -> DType:
    return np.dtype(np.finfo(dtype).dtype)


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
    if not np.isfinite(x).all():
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
        if rtol.dtype.kind == "c":
            raise DTypeError(f"rtol must be real, not {rtol.dtype}")
    return TensorSpec((*stack, columns, rows), _lapack(x))


def _pinv(x: Array, rtol: Any = None, /) -> Any:
    return np.linalg.pinv(_finite(x if x.dtype.kind in "fc" else x.astype(np.float64)), rtol=rtol)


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
        return np.abs(x if x.dtype.kind in "fc" else x.astype(np.float64)).sum(axis, keepdims=keepdims)
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def matmul_into(x1: Array, x2: Array, /, out: Array) -> Any:
    # `dot` starts a microsecond sooner. But it takes a single element for a scale, and scales NaN by zero to zero.
    return x1.dot(x2, out) if x1.ndim == x2.ndim == 2 and len(x2) > 1 else np.matmul(x1, x2, out)


define("matmul", _matmul_rule, np.matmul, into=matmul_into)
define("tensordot", _tensordot_rule, np.tensordot)
define("vecdot", _vecdot_rule, np.vecdot)
define("linalg.cholesky", _cholesky_rule, np.linalg.cholesky)
define("linalg.det", _det_rule, np.linalg.det)
define("linalg.diagonal", _diagonal_rule, _diagonal)
define("linalg.eigh", _eigh_rule, np.linalg.eigh)
define("linalg.eigvalsh", _eigvalsh_rule, np.linalg.eigvalsh)
define("linalg.inv", _inv_rule, np.linalg.inv)
define("linalg.matrix_rank", _matrix_rank_rule, _matrix_rank)
define("linalg.pinv", _pinv_rule, _pinv)
define("linalg.qr", _qr_rule, np.linalg.qr)
define("linalg.slogdet", _slogdet_rule, np.linalg.slogdet)
define("linalg.solve", _solve_rule, np.linalg.solve)
define("linalg.svd", _svd_rule, _svd)
define("linalg.svdvals", _svdvals_rule, _svdvals)
define("linalg.vector_norm", _vector_norm_rule, _vector_norm)
