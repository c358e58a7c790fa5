"""Ops for neural networks, each of which would take several others and lose precision or time by it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, HALF, REAL_FLOATING, REAL_NUMERIC, Array, widened
from farside.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.blocks import fold
from farside.ops.shapes import check_integral, conversion_bytes, elements, flag, number, one_axis, replaced, same_size
from farside.ops.table import define


def _check_real(x: TensorSpec, name: str) -> None:
    if x.dtype not in REAL_FLOATING:
        raise DTypeError(f"{name} must have a real floating-point dtype, not {x.dtype}; convert with astype first")


def _same_shape(first: Shape, second: Shape, complaint: str) -> Shape:
    same_size(len(first), len(second), complaint)
    return tuple([same_size(a, b, complaint) for a, b in zip(first, second, strict=True)])


def _relu_rule(x: TensorSpec, /) -> TensorSpec:
    if x.dtype not in REAL_NUMERIC:
        raise DTypeError(f"relu takes real numbers, not {x.dtype}")
    return x


def _relu(x: Array, /) -> Any:
    return np.maximum(x, 0)


def _softmax_rule(x: TensorSpec, /, *, axis: Any = -1) -> TensorSpec:
    _check_real(x, "logits")
    one_axis(axis, x.ndim)
    return x


def _shifted(x: Array, axis: int) -> Any:
    """`x` less its largest element, whose exponential cannot overflow. Their sum needs more than 16 bits."""
    largest = np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf)
    return x - (largest.astype(np.float32) if x.dtype in HALF else largest)


def _softmax(x: Array, /, *, axis: int = -1) -> Any:
    result = _shifted(x, axis)
    np.exp(result, result)
    result /= np.add.reduce(result, axis, keepdims=True)
    return result.astype(x.dtype, copy=False)


def _wide_log_softmax(x: Array, axis: int) -> Any:
    result = _shifted(x, axis)
    result -= np.log(np.add.reduce(np.exp(result), axis, keepdims=True))
    return result


def _log_softmax(x: Array, /, *, axis: int = -1) -> Any:
    return _wide_log_softmax(x, axis).astype(x.dtype, copy=False)


def _softmax_workspace(x: TensorSpec, /, *, axis: int = -1, copies: int = 0) -> int:
    """Two numbers for each lane, a float32 result if that has to be narrowed, and `copies` more of its size."""
    lanes, wide = elements(x) // max(1, elements(x, [axis])), widened(x.dtype)
    return (2 * lanes + copies * elements(x)) * wide.itemsize + conversion_bytes(x, wide)


def _loss_workspace(labels: TensorSpec, logits: TensorSpec, /, *, axis: int = -1) -> int:
    wide = TensorSpec(logits.shape, widened(logits.dtype))
    return _softmax_workspace(wide, axis=axis, copies=2) + (16 * elements(labels) if labels.ndim < logits.ndim else 0)


def _cross_entropy_rule(labels: TensorSpec, logits: TensorSpec, /, *, axis: Any = -1) -> TensorSpec:
    _check_real(logits, "logits")
    if labels.dtype in COMPLEX:
        raise DTypeError(f"labels must be real, not {labels.dtype}")
    complaint = (
        f"labels of shape {labels.shape} must have the shape of the logits, {logits.shape}; "
        "for class numbers use sparse_softmax_cross_entropy_with_logits"
    )
    shape = _same_shape(labels.shape, logits.shape, complaint)
    return TensorSpec(replaced(shape, one_axis(axis, len(shape))), logits.dtype)


def _cross_entropy(labels: Array, logits: Array, /, *, axis: int = -1) -> Any:
    # A class that is masked with a logit of -inf has no weight, and must add 0 rather than NaN.
    terms = _wide_log_softmax(logits, axis)
    terms *= labels
    terms[labels == 0] = 0
    return (0 - terms.sum(axis)).astype(logits.dtype, copy=False)


def _sparse_cross_entropy_rule(labels: TensorSpec, logits: TensorSpec, /) -> TensorSpec:
    check_integral(labels, "labels")
    _check_real(logits, "logits")
    one_axis(-1, logits.ndim)
    complaint = f"logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, not {labels.shape}"
    return TensorSpec(_same_shape(labels.shape, logits.shape[:-1], complaint), logits.dtype)


def _sparse_cross_entropy(labels: Array, logits: Array, /) -> Any:
    classes = logits.shape[-1]
    positions = labels.astype(np.intp)  # first, since NumPy 2.1 may crash comparing int8 with a number beyond it
    if (wrong := (positions < 0) | (positions >= classes)).any():
        raise OutOfRangeError(f"label {labels[wrong].flat[0]} is out of range for {classes} classes")
    return -np.take_along_axis(_log_softmax(logits), positions[..., None], -1)[..., 0]


def _batch_norm_rule(
    x: TensorSpec, /, *vectors: TensorSpec, axis: Any = -1, epsilon: Any = 1e-3, is_training: Any = True
) -> list[TensorSpec]:
    """The vectors are the scale and the offset, then outside training the mean and the variance."""
    _check_real(x, "x")
    if not number(epsilon, "epsilon") >= 0:
        raise InvalidArgumentError(f"epsilon must not be negative, and is {epsilon}")
    names = ("scale", "offset") if flag(is_training, "is_training") else ("scale", "offset", "mean", "variance")
    if len(vectors) != len(names):
        raise InvalidArgumentError(f"with is_training={is_training} the inputs after x are {', '.join(names)}")
    channels: Shape = (x.shape[one_axis(axis, x.ndim)],)
    for name, vector in zip(names, vectors, strict=True):
        _check_real(vector, name)
        complaint = f"{name} must have one element for each channel, shape {channels}, not {vector.shape}"
        channels = _same_shape(channels, vector.shape, complaint)
    return [x, *[TensorSpec(channels, np.result_type(x.dtype, np.float32))] * 4]


def _batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    /,
    *given: Array,
    axis: int = -1,
    epsilon: float = 1e-3,
    is_training: bool = True,
) -> list[Any]:
    dtype = np.result_type(x.dtype, np.float32)
    last = np.moveaxis(x, axis, -1)
    others, count = tuple(range(x.ndim - 1)), x.size // max(1, x.shape[axis])
    mean = last.sum(others, dtype) / count if is_training else given[0].astype(dtype, copy=False)
    y = last - mean
    if is_training:
        variance = fold(np.square, [y], others, False, dtype) / count
        estimate = variance * (count / max(1, count - 1))
    else:
        estimate = variance = given[1].astype(dtype, copy=False)
    y *= scale / np.sqrt(variance + epsilon)
    y += offset
    return [np.moveaxis(y, -1, axis).astype(x.dtype, copy=False), mean, estimate, mean, variance]


def _batch_norm_workspace(x: TensorSpec, scale: TensorSpec, /, *vectors: TensorSpec, **attrs: Any) -> int:
    return conversion_bytes(x, widened(x.dtype)) + 16 * elements(scale)


define("nn.relu", _relu_rule, _relu, elementwise=True)
define("nn.softmax", _softmax_rule, _softmax, workspace=_softmax_workspace)
define("nn.log_softmax", _softmax_rule, _log_softmax, workspace=functools.partial(_softmax_workspace, copies=1))
define("nn.softmax_cross_entropy_with_logits", _cross_entropy_rule, _cross_entropy, workspace=_loss_workspace)
define(
    "nn.sparse_softmax_cross_entropy_with_logits",
    _sparse_cross_entropy_rule,
    _sparse_cross_entropy,
    workspace=_loss_workspace,
)
define("nn.fused_batch_norm", _batch_norm_rule, _batch_norm, workspace=_batch_norm_workspace)
