"""Gradients of the ops of `farside.nn`."""

from __future__ import annotations

from typing import Any

from farside.array_api import elementwise as xp
from farside.array_api.creation import ones_like
from farside.array_api.searching import where
from farside.array_api.tensor import Tensor, call
from farside.autodiff.registry import RecordedOp, builtin
from farside.autodiff.rules.products import column
from farside.autodiff.rules.reductions import count


def _total(x: Tensor, axis: Any) -> Tensor:
    return call("sum", x, axis=axis, keepdims=True)


@builtin("nn.relu", outputs=True)
def _relu(op: RecordedOp, g: Tensor) -> Any:
    return where(op.outputs[0] <= 0, 0, g)


@builtin("nn.softmax", outputs=True, sums=True)
def _softmax(op: RecordedOp, g: Tensor) -> Any:
    (y,) = op.outputs
    return y * (g - _total(g * y, op.attrs.get("axis", -1)))


@builtin("nn.log_softmax", outputs=True, sums=True)
def _log_softmax(op: RecordedOp, g: Tensor) -> Any:
    return g - xp.exp(op.outputs[0].astype(g.dtype, copy=False)) * _total(g, op.attrs.get("axis", -1))


@builtin("nn.softmax_cross_entropy_with_logits", inputs=True, sums=True)
def _cross_entropy(op: RecordedOp, g: Tensor) -> Any:
    (labels, logits), axis = op.inputs, op.attrs.get("axis", -1)
    labels, logits = labels.astype(g.dtype, copy=False), logits.astype(g.dtype, copy=False)
    g = call("expand_dims", g, axis=axis)
    return (
        -g * call("nn.log_softmax", logits, axis=axis) if op.needs[0] else None,
        g * (call("nn.softmax", logits, axis=axis) * _total(labels, axis) - labels) if op.needs[1] else None,
    )


@builtin("nn.sparse_softmax_cross_entropy_with_logits", inputs=True)
def _sparse_cross_entropy(op: RecordedOp, g: Tensor) -> Any:
    labels, logits = op.inputs
    if logits.shape[-1] is None:
        classes = call("cumulative_sum", ones_like(logits, dtype="int64"), axis=-1) - 1
    else:
        classes = call("arange", start=logits.shape[-1])
    return None, column(g) * (call("nn.softmax", logits) - (column(labels) == classes))


@builtin("nn.fused_batch_norm", inputs=True, outputs=True)
def _batch_norm(op: RecordedOp, g: Tensor | None, *for_statistics: Tensor | None) -> Any:
    (x, scale, *_), (*_, mean, variance) = op.inputs, op.outputs
    others = tuple([axis for axis in range(x.ndim) if axis != op.attrs.get("axis", -1) % x.ndim])
    training = op.attrs.get("is_training", True)

    def spread(vector: Tensor) -> Tensor:
        return call("expand_dims", vector, axis=others)

    for_mean, for_estimate, for_saved_mean, for_variance = (v if v is None else spread(v) for v in for_statistics)
    size, centred = count(op, others), x - spread(mean)
    if training and for_estimate is not None:
        for_estimate = for_estimate * size / (xp.maximum(size - 1, 1) if isinstance(size, Tensor) else max(size - 1, 1))
    to_x, to_mean, to_variance = [], [for_mean, for_saved_mean], [for_estimate, for_variance]
    for_scale = for_offset = None
    if g is not None:
        g = g.astype(mean.dtype, copy=False)
        inverse = 1 / xp.sqrt(spread(variance) + op.attrs.get("epsilon", 1e-3))
        gain, for_offset, for_scale = spread(scale) * inverse, _total(g, others), _total(g * centred, others) * inverse
        to_x.append(g * gain)
        to_mean.append(-for_offset * gain)
        to_variance.append(for_scale * gain * inverse * -0.5)
    for_mean, for_variance = _sum(to_mean), _sum(to_variance)
    vectors = [for_scale, for_offset]
    if not training:
        vectors += [for_mean, for_variance]
    elif op.needs[0]:
        to_x += [] if for_mean is None else [ones_like(centred) * (for_mean / size)]
        to_x += [] if for_variance is None else [centred * (for_variance * 2 / size)]
    return _sum(to_x), *[v if v is None else call("squeeze", v, axis=others) for v in vectors]


def _sum(terms: list[Any]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
