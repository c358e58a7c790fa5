"""Building blocks of neural networks."""

from __future__ import annotations

from typing import NamedTuple

from farside.array_api.tensor import Tensor, TensorLike, call, call_many, unary
from farside.core.errors import InvalidArgumentError
from farside.ops.table import OPS

__all__ = [
    "fused_batch_norm",
    "log_softmax",
    "relu",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "sparse_softmax_cross_entropy_with_logits",
]


class BatchNormResult(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor  # in training with Bessel's correction, as a running average wants it
    saved_mean: Tensor  # these two are what `y` was normalised by
    saved_variance: Tensor


def relu(x: TensorLike, /) -> Tensor:
    return unary(OPS["nn.relu"], x)


def softmax(logits: TensorLike, axis: int = -1) -> Tensor:
    return call("nn.softmax", logits, axis=axis)


def log_softmax(logits: TensorLike, axis: int = -1) -> Tensor:
    return call("nn.log_softmax", logits, axis=axis)


def softmax_cross_entropy_with_logits(labels: TensorLike, logits: TensorLike, axis: int = -1) -> Tensor:
    """The loss of each row, where `labels` holds a probability for each class."""
    return call("nn.softmax_cross_entropy_with_logits", labels, logits, axis=axis)


def sparse_softmax_cross_entropy_with_logits(labels: TensorLike, logits: TensorLike) -> Tensor:
    """The loss of each row, where `labels` holds the number of its class, and classes are the last axis of `logits`."""
    return call("nn.sparse_softmax_cross_entropy_with_logits", labels, logits)


def fused_batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    epsilon: float = 1e-3,
    *,
    axis: int = -1,
    is_training: bool = True,
) -> BatchNormResult:
    """Normalise each channel along `axis`: in training by the batch's statistics, otherwise by those given."""
    given = [vector for vector in (mean, variance) if vector is not None]
    if len(given) != (0 if is_training else 2):
        raise InvalidArgumentError("give both mean and variance with is_training=False, and neither in training")
    attrs = {"axis": axis, "epsilon": epsilon, "is_training": is_training}
    return BatchNormResult(*call_many("nn.fused_batch_norm", x, scale, offset, *given, **attrs))
