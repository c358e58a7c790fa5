"""Kernels for neural networks."""

from __future__ import annotations

import torch
from torch import Tensor

from farside.core.errors import OutOfRangeError
from farside_server.backends.torch.table import native

native("nn.relu")(lambda x: x.clamp(min=0))
native("nn.softmax", widen=True)(lambda x, *, axis=-1: x.softmax(axis))
native("nn.log_softmax", widen=True)(lambda x, *, axis=-1: x.log_softmax(axis))
native("backward.tanh")(lambda gradient, y: gradient * (1 - y * y))


@native("nn.softmax_cross_entropy_with_logits", widen=True)
def _cross_entropy(labels: Tensor, logits: Tensor, /, *, axis: int = -1) -> Tensor:
    return torch.where(labels == 0, 0, labels.to(logits.dtype) * -logits.log_softmax(axis)).sum(axis)


@native("nn.sparse_softmax_cross_entropy_with_logits", widen=True)
def _sparse_cross_entropy(labels: Tensor, logits: Tensor, /) -> Tensor:
    labels, classes = labels.long(), logits.shape[-1]
    if (wrong := (labels < 0) | (labels >= classes)).any():
        raise OutOfRangeError(f"label {int(labels[wrong][0])} is out of range for {classes} classes")
    return -logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


@native("nn.fused_batch_norm", widen=True)
def _batch_norm(
    x: Tensor, /, *vectors: Tensor, axis: int = -1, epsilon: float = 1e-3, is_training: bool = True
) -> list[Tensor]:
    scale, offset, *given = (vector.to(x.dtype) for vector in vectors)
    x = x.movedim(axis, -1)
    if is_training:
        rows = x.reshape(-1, x.shape[-1])
        variance, mean = torch.var_mean(rows, 0, correction=0)
        estimate = variance * (len(rows) / max(1, len(rows) - 1))
    else:
        mean, variance = given
        estimate = variance
    y = (x - mean) * (scale / torch.sqrt(variance + epsilon)) + offset
    return [y.movedim(-1, axis), mean, estimate, mean, variance]
