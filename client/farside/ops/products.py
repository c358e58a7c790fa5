"""Products of matrices and tensors.

NumPy converts a whole operand that has another dtype than the result, and copies one whose layout BLAS cannot read.
Large ones like that are multiplied in blocks. BLAS has no 16-bit floats, so those are always converted to float32.

A long and thin matrix is multiplied a fixed number of rows at a time. So a worker can do the same while those rows are
in the cache for other ops, and get the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import HALF, Array, DType, widened
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.codec import cached_spec
from farside.ops import blocks
from farside.ops.blocks import Labels, blockwise, trailing
from farside.ops.linalg import matrices
from farside.ops.shapes import broadcast, elements, integer, integers, many_axes, one_axis, reduced, replaced, same_size
from farside.ops.table import Kernel, Op, Rule, define

PANEL_ROWS = 1 << 13
THIN = 64  # columns at most


def _matmul_rule(x1: TensorSpec, x2: TensorSpec, /) -> TensorSpec:
    if x1.ndim == x2.ndim == 1 and x1.shape == x2.shape and x1.dtype == x2.dtype:  # in loops, over ever new lengths
        return cached_spec((), x1.dtype)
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


def _specs(*arrays: Array) -> list[TensorSpec]:
    return [TensorSpec(x.shape, x.dtype) for x in arrays]


def _in_blocks(kernel: Kernel, inputs: Sequence[tuple[Array, Labels]], result: TensorSpec) -> Array:
    dtype = widened(result.dtype)
    return blockwise(lambda x1, x2: kernel(x1.astype(dtype), x2.astype(dtype)), inputs, result)


def _widening(kernel: Kernel, dtype: DType) -> Kernel:
    """For a 16-bit product whose operands and result together fit in a block."""
    wide = widened(dtype)
    return lambda x1, x2: kernel(x1.astype(wide), x2.astype(wide)).astype(dtype)


def _either_is_half(x1: Array | TensorSpec, x2: Array | TensorSpec) -> bool:
    return x1.dtype in HALF or x2.dtype in HALF


def suits_blas(x: Array) -> bool:
    """Whether each matrix has rows, or columns, that are contiguous and follow one another."""
    if x.ndim == 1 or 1 in x.shape[-2:]:
        return all(stride > 0 for stride, size in zip(x.strides[-2:], x.shape[-2:], strict=True) if size > 1)
    return any(y.strides[-1] == y.itemsize and y.strides[-2] >= y.shape[-1] * y.itemsize for y in (x, x.mT))


def long_axis(x1: Array | TensorSpec, x2: Array | TensorSpec) -> int | None:
    """The axis along which `x1 @ x2` takes `x1` in panels, if it does."""
    if x1.ndim != 2 or x2.ndim > 2 or x1.dtype != x2.dtype or x1.dtype.char not in "fd" or blocks.fits(x1, x2):
        return None
    rows, inner, columns = elements(x1, [0]), elements(x1, [1]), elements(x2, range(1, x2.ndim))
    return None if not 0 < columns <= THIN or not 0 < min(rows, inner) <= THIN else int(inner > rows)


def _by_panels(x1: Array, x2: Array, axis: int) -> Array:
    out = np.zeros((len(x1), *x2.shape[1:]), x1.dtype) if axis else np.empty((len(x1), *x2.shape[1:]), x1.dtype)
    for start in range(0, x1.shape[axis], PANEL_ROWS):
        panel = slice(start, start + PANEL_ROWS)
        if axis:
            out += x1[:, panel] @ x2[panel]
        else:
            np.matmul(x1[panel], x2, out[panel])
    return out


def _matmul(x1: Array, x2: Array, /) -> Any:
    if (axis := long_axis(x1, x2)) is not None and suits_blas(x1) and suits_blas(x2):
        return _by_panels(x1, x2, axis)
    readable = blocks.fits(x1, x2) or (x1.dtype == x2.dtype and suits_blas(x1) and suits_blas(x2))
    if readable and not _either_is_half(x1, x2):
        return np.matmul(x1, x2)
    result = _matmul_rule(*_specs(x1, x2))
    stack, inner = max(x1.ndim, x2.ndim, 2) - 2, result.ndim
    labels1 = [*trailing(x1.ndim - 2, stack), stack, inner] if x1.ndim > 1 else [inner]
    labels2 = [*trailing(x2.ndim - 2, stack), inner, inner - 1] if x2.ndim > 1 else [inner]
    return _in_blocks(np.matmul, [(x1, labels1), (x2, labels2)], result)


def _matmul_into(x1: Array, x2: Array, /, out: Array) -> Any:
    if x1.size + x2.size > blocks.ELEMENTS:
        return np.copyto(out, _matmul(x1, x2))
    if out.itemsize == 2 and out.dtype in HALF:
        small = x1.size + x2.size + out.size <= blocks.ELEMENTS
        return np.copyto(out, (_widening(np.matmul, out.dtype) if small else _matmul)(x1, x2))
    # `dot` starts a microsecond sooner. But it takes a single element for a scale, and scales NaN by zero to zero.
    return x1.dot(x2, out) if x1.ndim == x2.ndim == 2 and len(x2) > 1 else np.matmul(x1, x2, out)


def _tensordot(x1: Array, x2: Array, /, *, axes: Any = 2) -> Any:
    result: Any = _tensordot_rule(*_specs(x1, x2), axes=axes)
    axes1, axes2 = contracted_axes(axes, x1.ndim, x2.ndim)
    free1, free2 = ([axis for axis in range(x.ndim) if axis not in summed] for x, summed in ((x1, axes1), (x2, axes2)))
    try:
        left = np.reshape(x1.transpose(*free1, *axes1), (elements(x1, free1), elements(x1, axes1)), copy=False)
        right = np.reshape(x2.transpose(*axes2, *free2), (elements(x2, axes2), elements(x2, free2)), copy=False)
    except ValueError:  # To be seen as a matrix, an operand would have to be copied.
        inner = range(result.ndim, result.ndim + len(axes1))
        labels1 = dict(zip((*free1, *axes1), (*range(len(free1)), *inner), strict=True))
        labels2 = dict(zip((*free2, *axes2), (*range(len(free1), result.ndim), *inner), strict=True))
        inputs = [(x, [labels[axis] for axis in range(x.ndim)]) for x, labels in ((x1, labels1), (x2, labels2))]
        return _in_blocks(functools.partial(np.tensordot, axes=(axes1, axes2)), inputs, result)
    return _matmul(left, right).reshape(result.shape)


def _vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Any:
    x1, x2 = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    if x1.dtype == x2.dtype and x1.dtype not in HALF:
        return np.vecdot(x1, x2)
    result = _vecdot_rule(*_specs(x1, x2))
    return _in_blocks(np.vecdot, [(x, trailing(x.ndim, result.ndim + 1)) for x in (x1, x2)], result)


def _transposed(x: TensorSpec) -> TensorSpec:
    stack, rows, columns = matrices(x.shape)
    return TensorSpec((*stack, columns, rows), x.dtype)


def _define(name: str, rule: Rule, quick: Kernel, general: Kernel, into: Kernel | None = None) -> Op:
    def specialize(x1: TensorSpec, x2: TensorSpec, /, **attrs: Any) -> Kernel:
        small = blocks.fits(x1, x2)
        if _either_is_half(x1, x2):
            result: Any = rule(x1, x2, **attrs)
            if result.dtype in HALF and (small := blocks.fits(x1, x2, result)):
                return _widening(functools.partial(quick, **attrs), result.dtype)
        kernel = quick if small else general
        return functools.partial(kernel, **attrs) if attrs else kernel

    return define(name, rule, general, specialize=specialize, into=into)


_define("matmul", _matmul_rule, np.matmul, _matmul, _matmul_into)
_define("tensordot", _tensordot_rule, np.tensordot, _tensordot)
_define("vecdot", _vecdot_rule, np.vecdot, _vecdot)
MATMUL_NT = _define(
    "backward.matmul_nt",
    lambda x1, x2, /: _matmul_rule(x1, _transposed(x2)),
    lambda x1, x2: x1 @ x2.mT,
    lambda x1, x2: _matmul(x1, x2.mT),
    lambda x1, x2, out: _matmul_into(x1, x2.mT, out),
)
MATMUL_TN = _define(
    "backward.matmul_tn",
    lambda x1, x2, /: _matmul_rule(_transposed(x1), x2),
    lambda x1, x2: x1.mT @ x2,
    lambda x1, x2: _matmul(x1.mT, x2),
    lambda x1, x2, out: _matmul_into(x1.mT, x2, out),
)
