"""Ops that gradient rules are written in: fused steps, and steps whose shapes may be known only when they run."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farside.core.dtypes import Array, DType
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.indexing import _checked_key, selected_shape
from farside.ops.linalg import matmul_into, matrices
from farside.ops.shapes import INDEX, broadcast, check_broadcasts_to, product, same_size
from farside.ops.table import OPS, Scalars, define, infer_outputs

_MOST_ONES = 8192


def _same(x: Any, /) -> Any:
    return x


def _add_at_rule(x: TensorSpec, values: TensorSpec, /, *operands: TensorSpec, index: Any) -> TensorSpec:
    """`x` with `values` added to `x[index]`, once for each time that the index names an element."""
    if values.dtype != x.dtype:
        raise DTypeError(f"cannot add {values.dtype} to a tensor of {x.dtype}; convert with astype first")
    check_broadcasts_to(values.shape, selected_shape(x.shape, index, operands), "an update")
    return x


def _add_at_in_place(x: Array, values: Array, /, *operands: Array, index: tuple[Any, ...]) -> Array:
    key = _checked_key(x, index, operands)
    # Either way NumPy checks every index before it writes.
    if any(operand.ndim and operand.dtype.kind != "b" for operand in operands):
        if x.ndim == 1 and values.ndim:  # Left to broadcast here, NumPy 2.4 reads past the end of the values.
            values = np.broadcast_to(values, x[key].shape)
        np.add.at(x, key, values)
    else:
        x[key] += values
    return x


def _add_at(x: Array, values: Array, /, *operands: Array, index: tuple[Any, ...]) -> Array:
    return _add_at_in_place(x.copy(), values, *operands, index=index)


def _positions_rule(x: TensorSpec, /) -> TensorSpec:
    """The row-major position of each element."""
    return TensorSpec(x.shape, INDEX)


def _positions(x: Array, /) -> Array:
    return np.arange(x.size, dtype=INDEX).reshape(x.shape)


def _sum_like_rule(x: TensorSpec, like: TensorSpec, /) -> TensorSpec:
    """`x` summed over the axes along which `like` would be broadcast to its shape."""
    check_broadcasts_to(like.shape, x.shape, "a tensor")
    return TensorSpec(like.shape, x.dtype)


def _sum_like(x: Array, like: Array, /) -> Any:
    if x.shape == like.shape:
        return x
    extra = x.ndim - like.ndim
    axes = tuple([axis for axis in range(x.ndim) if axis < extra or like.shape[axis - extra] == 1])
    return x.sum(axes, x.dtype).reshape(like.shape)


def _reshape_like_rule(x: TensorSpec, like: TensorSpec, /) -> TensorSpec:
    same_size(product(x.shape), product(like.shape), f"cannot reshape a tensor of shape {x.shape} to {like.shape}")
    return TensorSpec(like.shape, x.dtype)


def _reshape_like(x: Array, like: Array, /) -> Array:
    return x.reshape(like.shape)


def _tanh_rule(gradient: TensorSpec, y: TensorSpec, /) -> TensorSpec:
    if gradient.dtype != y.dtype or y.dtype.kind not in "fc":
        raise DTypeError(f"expected two tensors of one floating-point dtype, not {gradient.dtype} and {y.dtype}")
    return TensorSpec(broadcast(gradient.shape, y.shape), y.dtype)


def _tanh(gradient: Array, y: Array, /) -> Any:
    return gradient * (1 - y * y)


def _tanh_into(gradient: Array, y: Array, /, out: Array) -> Any:
    return np.multiply(gradient, np.subtract(_ones((), out.dtype), np.multiply(y, y, out), out), out)


@functools.lru_cache(maxsize=32)
def _ones(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ones(shape, dtype)


def _sum_rows_rule(x: TensorSpec, /) -> TensorSpec:
    if x.ndim != 2 or x.dtype.kind not in "fc":
        raise DTypeError(f"expected a floating-point matrix, not {x.dtype} with shape {x.shape}")
    return TensorSpec(x.shape[1:], x.dtype)


def _sum_rows(x: Array, /, out: Any = None) -> Any:
    """The gradient of a bias. For short rows, BLAS is several times faster than NumPy's sum."""
    if len(x) > _MOST_ONES or x.dtype.char not in "fd" or not x.flags.forc:  # BLAS would need a copy
        return np.add.reduce(x, 0, None, out)
    return _ones(x.shape[:1], x.dtype).dot(x, out)


def _cofactors_rule(x: TensorSpec, /) -> TensorSpec:
    """The derivative of the determinant, which a singular matrix has too."""
    (determinant,), _ = infer_outputs(OPS["linalg.det"], (x,), {})
    return TensorSpec(x.shape, determinant.dtype)


def _cofactors(x: Array, /) -> Any:
    det = np.asarray(np.linalg.det(x))[..., None, None]
    diagonal, singular = np.eye(x.shape[-1], dtype=bool), det[..., 0, 0] == 0
    result = det * np.linalg.inv(np.where(det == 0, diagonal, x)).mT
    if singular.any():
        u, s, vh = np.linalg.svd(x[singular])
        others = np.where(diagonal, 1, s[..., None, :]).prod(-1)
        result[singular] = (np.linalg.det(u @ vh)[..., None] * others)[..., None, :] * u.conj() @ vh.conj()
    return result


def _transposed(x: TensorSpec) -> TensorSpec:
    stack, rows, columns = matrices(x.shape)
    return TensorSpec((*stack, columns, rows), x.dtype)


def _matmul_nt_rule(x1: TensorSpec, x2: TensorSpec, /) -> Any:
    return OPS["matmul"].infer(x1, _transposed(x2))


def _matmul_nt(x1: Array, x2: Array, /, out: Any = None) -> Any:
    return x1 @ x2.mT if out is None else matmul_into(x1, x2.mT, out)


def _matmul_tn_rule(x1: TensorSpec, x2: TensorSpec, /) -> Any:
    return OPS["matmul"].infer(_transposed(x1), x2)


def _matmul_tn(x1: Array, x2: Array, /, out: Any = None) -> Any:
    return x1.mT @ x2 if out is None else matmul_into(x1.mT, x2, out)


STOP_GRADIENT = define("stop_gradient", _same, _same, allocates=False, pinned=True)
ADD_AT = define("add_at", _add_at_rule, _add_at, inplace=_add_at_in_place, scalars=Scalars.WEAK, promoted=slice(0, 2))
define("backward.positions", _positions_rule, _positions)
define("backward.sum_like", _sum_like_rule, _sum_like)
define("backward.reshape_like", _reshape_like_rule, _reshape_like, allocates=False)
define("backward.cofactors", _cofactors_rule, _cofactors)
TANH = define("backward.tanh", _tanh_rule, _tanh, into=_tanh_into)
SUM_ROWS = define("backward.sum_rows", _sum_rows_rule, _sum_rows, into=_sum_rows)
MATMUL_NT = define("backward.matmul_nt", _matmul_nt_rule, _matmul_nt, into=_matmul_nt)
MATMUL_TN = define("backward.matmul_tn", _matmul_tn_rule, _matmul_tn, into=_matmul_tn)
