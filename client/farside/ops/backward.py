"""Ops that gradient rules are written in: fused steps, and steps whose shapes may be known only when they run."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN, FLOATING, HALF, Array, DType
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.blocks import blockwise, by_element, fold, quick_if_small
from farside.ops.indexing import ROW, check_position, checked_key, mask_bytes, selected_shape
from farside.ops.linalg import svd_scratch
from farside.ops.manipulation import reshape_demand
from farside.ops.shapes import INDEX, broadcast, check_broadcasts_to, elements, product, same_size
from farside.ops.table import OPS, VIEW, Scalars, define, infer_outputs

_MOST_ONES = 8192


def _same(x: Any, /) -> Any:
    return x


def _add_at_rule(x: TensorSpec, values: TensorSpec, /, *operands: TensorSpec, index: Any) -> TensorSpec:
    """`x` with `values` added to `x[index]`, once for each time that the index names an element."""
    if values.dtype != x.dtype:
        raise DTypeError(f"cannot add {values.dtype} to a tensor of {x.dtype}; convert with astype first")
    check_broadcasts_to(values.shape, selected_shape(x.shape, index, operands), "an update")
    return x


def _may_repeat(operands: Sequence[Array | TensorSpec]) -> bool:
    return any(operand.ndim and operand.dtype not in BOOLEAN for operand in operands)


def _rows_bytes(x: Array | TensorSpec, operands: Sequence[Array | TensorSpec], index: Any) -> float:
    """What it takes to find the rows that an index names, and to hold them in both 16 and 32 bits."""
    return elements(operands[0]) * (64 + 6 * elements(x, range(1, x.ndim))) if index == ROW else math.inf


def _add_at_in_place(x: Array, values: Array, /, *operands: Array, index: tuple[Any, ...]) -> Array:
    key = checked_key(x, index, operands)
    # Every index is checked before anything is written.
    if not _may_repeat(operands):
        x[key] += values
    elif x.dtype not in HALF:
        # Left to broadcast the values for a vector, NumPy 2.4 reads past their end.
        if x.ndim == 1 and values.ndim and (index != ROW or values.shape != operands[0].shape):
            values = np.broadcast_to(values, np.broadcast_to(False, x.shape)[key].shape)
        np.add.at(x, key, values)
    elif _rows_bytes(x, operands, index) >= 4 * x.size:
        x[...] = _add_at_in_place(x.astype(np.float32), values.astype(np.float32), *operands, index=index)
    elif (named := operands[0]).size:  # Widening a whole table would cost far more than updating a few rows of it.
        for extreme in (named.min(), named.max()):
            check_position(int(extreme), 0, len(x))
        rows, places = np.unique_inverse(named.astype(INDEX) % len(x))
        x[rows] = _add_at_in_place(x[rows].astype(np.float32), values.astype(np.float32), places, index=ROW)
    return x


def _add_at_workspace(x: TensorSpec, values: TensorSpec, /, *operands: TensorSpec, index: Any) -> int:
    needed = mask_bytes(x, operands, index)
    if not _may_repeat(operands):  # What a mask selects is copied, and may be everything.
        return needed + (x.nbytes or 0) * any(operand.dtype in BOOLEAN for operand in operands)
    if x.dtype in HALF:
        needed += int(min(_rows_bytes(x, operands, index), 4 * elements(x))) + 4 * elements(values)
    return needed + sum(map(elements, operands)) * (x.ndim == 1)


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
    total = fold(np.asarray, [x], axes, False, x.dtype) if x.dtype in HALF else x.sum(axes, x.dtype)
    return total.reshape(like.shape)


def _reshape_like_rule(x: TensorSpec, like: TensorSpec, /) -> TensorSpec:
    same_size(product(x.shape), product(like.shape), f"cannot reshape a tensor of shape {x.shape} to {like.shape}")
    return TensorSpec(like.shape, x.dtype)


def _reshape_like(x: Array, like: Array, /) -> Array:
    return x.reshape(like.shape)


def _tanh_rule(gradient: TensorSpec, y: TensorSpec, /) -> TensorSpec:
    if gradient.dtype != y.dtype or y.dtype not in FLOATING:
        raise DTypeError(f"expected two tensors of one floating-point dtype, not {gradient.dtype} and {y.dtype}")
    return TensorSpec(broadcast(gradient.shape, y.shape), y.dtype)


def _tanh(gradient: Array, y: Array, /) -> Any:
    return gradient * (1 - y * y)


def _tanh_in_blocks(gradient: Array, y: Array, /) -> Array:
    return by_element(_tanh, [gradient, y], y.dtype)


def _tanh_into(gradient: Array, y: Array, /, out: Array) -> Any:
    return np.multiply(gradient, np.subtract(_ones((), out.dtype), np.multiply(y, y, out), out), out)


@functools.lru_cache(maxsize=32)
def _ones(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.ones(shape, dtype)


def _sum_rows_rule(x: TensorSpec, /) -> TensorSpec:
    if x.ndim != 2 or x.dtype not in FLOATING:
        raise DTypeError(f"expected a floating-point matrix, not {x.dtype} with shape {x.shape}")
    return TensorSpec(x.shape[1:], x.dtype)


def _sum_rows(x: Array, /, out: Any = None) -> Any:
    """The gradient of a bias. For short rows, BLAS is several times faster than NumPy's sum."""
    if len(x) > _MOST_ONES or x.dtype.char not in "fd" or not x.flags.forc:  # BLAS would need a copy
        if x.dtype in HALF:
            total = fold(np.asarray, [x], (0,), False, x.dtype)
            return total if out is None else np.copyto(out, total)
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


def _cofactors_in_blocks(x: Array, /) -> Array:
    labels = [*range(x.ndim - 2), None, None]
    return blockwise(_cofactors, [(x, labels)], _cofactors_rule(TensorSpec(x.shape, x.dtype)))


def _cofactors_workspace(x: TensorSpec, /) -> int:
    """Enough for one singular matrix, which takes the most."""
    size = elements(x, [-1])
    return (3 * size**2 + svd_scratch(size, size)) * np.result_type(x.dtype, np.float64).itemsize


STOP_GRADIENT = define("stop_gradient", _same, _same, pinned=True, elementwise=True, **VIEW)
ADD_AT = define(
    "add_at",
    _add_at_rule,
    _add_at,
    inplace=_add_at_in_place,
    scalars=Scalars.WEAK,
    promoted=slice(0, 2),
    workspace=_add_at_workspace,
)
define("backward.positions", _positions_rule, _positions)
define(
    "backward.sum_like",
    _sum_like_rule,
    _sum_like,
    allocates=False,
    demand=lambda x, like: 0 if x.shape == like.shape else like.size * x.itemsize,
)
define(
    "backward.reshape_like",
    _reshape_like_rule,
    _reshape_like,
    allocates=False,
    demand=lambda x, like: reshape_demand(x, shape=like.shape),
)
define(
    "backward.cofactors",
    _cofactors_rule,
    _cofactors_in_blocks,
    specialize=quick_if_small(_cofactors, _cofactors_in_blocks),
    workspace=_cofactors_workspace,
)
TANH = define(
    "backward.tanh",
    _tanh_rule,
    _tanh_in_blocks,
    into=_tanh_into,
    specialize=quick_if_small(_tanh, _tanh_in_blocks),
    elementwise=True,
)
SUM_ROWS = define("backward.sum_rows", _sum_rows_rule, _sum_rows, into=_sum_rows)
