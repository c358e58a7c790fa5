"""Rules for `farside.nn`. Where an op needs the split axis whole and has no other, it is spelt out in simpler ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import widened
from farside.mesh.alignment import by_labels, by_lanes
from farside.mesh.planner import Task, Value, rule
from farside.ops.shapes import one_axis


@rule("nn.softmax nn.log_softmax")
def _softmax(task: Task, x: Value, /, *, axis: int = -1) -> Any:
    if one_axis(axis, x.ndim) != x.axis:
        return by_lanes(task, x, axis)
    shifted = x.astype(widened(x.dtype)) - x.op("max", axis=axis, keepdims=True)
    powers = shifted.op("exp")
    total = powers.op("sum", axis=axis, keepdims=True)
    return (powers / total if task.op.name == "nn.softmax" else shifted - total.op("log")).astype(x.dtype)


def _by_row(task: Task, labels: Value, logits: Value, axis: int) -> list[Value] | None:
    own = [None if n == axis else n - (n > axis) for n in range(logits.ndim)]
    for_labels = own if labels.ndim == logits.ndim else range(labels.ndim)
    return None if logits.axis == axis else by_labels(task, [labels, logits], [for_labels, own], len(logits.specs))


@rule("nn.softmax_cross_entropy_with_logits")
def _cross_entropy(task: Task, labels: Value, logits: Value, /, *, axis: int = -1) -> Any:
    if made := _by_row(task, labels, logits, one_axis(axis, logits.ndim)):
        return made
    terms = logits.astype(widened(logits.dtype)).op("nn.log_softmax", axis=axis) * labels
    return labels.op("equal", 0).op("where", 0, terms.op("negative")).op("sum", axis=axis).astype(logits.dtype)


@rule("nn.sparse_softmax_cross_entropy_with_logits")
def _sparse_cross_entropy(task: Task, labels: Value, logits: Value, /) -> Any:
    if made := _by_row(task, labels, logits, logits.ndim - 1):
        return made
    positions = labels.astype(np.int64)
    positions = positions.op("less", 0).op("where", positions - logits.shape[-1], positions)  # so that they are refused
    chosen = logits.op("nn.log_softmax").op("take_along_axis", positions.op("expand_dims", axis=-1), axis=-1)
    return chosen.reshape(*labels.shape).op("negative")


@rule("nn.fused_batch_norm")
def _batch_norm(
    task: Task, x: Value, scale: Value, offset: Value, /, *given: Value, axis: int = -1, epsilon: float = 1e-3, **_: Any
) -> Any:
    dtype, axis = task.results[1].dtype, one_axis(axis, x.ndim)
    others, count = tuple([own for own in range(x.ndim) if own != axis]), x.size // x.shape[axis]
    wide = x.astype(dtype)
    mean, variance = [y.astype(dtype) for y in given] or [wide.op(name, axis=others) for name in ("mean", "var")]
    estimate = variance if given else variance * (count / max(1, count - 1))
    centre, gain, shift = (
        y.op("expand_dims", axis=others) for y in (mean, scale / (variance + epsilon).op("sqrt"), offset)
    )
    return ((wide - centre) * gain + shift).astype(x.dtype), mean, estimate, mean, variance
