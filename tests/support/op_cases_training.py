"""The op suite's cases for `farside.nn` and for the ops that gradients are written in."""

import numpy as np
from scipy import special

from support.op_cases import case

_FLOATS = ["float32", "float64"]


def _by_op(name, reference):
    return case(name, lambda xp, *inputs, **attrs: xp.execute(name, *inputs, **attrs), reference)


@case("nn.relu", reference=lambda x: np.where(x < 0, 0, x))
def _(d):
    return [d.array(dtypes=[*_FLOATS, "float16", "int8", "uint32"], special=True)], {}


@case("nn.softmax", reference=special.softmax)
@case("nn.log_softmax", reference=special.log_softmax)
def _(d):
    x = d.array(d.shape(1, min_size=1), _FLOATS)
    return [x + d.pick(0, 1000)], {"axis": d.axis(x.ndim)}


@case(
    "nn.softmax_cross_entropy_with_logits",
    reference=lambda labels, logits, axis: -(labels * special.log_softmax(logits, axis)).sum(axis),
)
def _(d):
    logits = d.array(d.shape(1, min_size=1), _FLOATS)
    return [abs(d.array(logits.shape, [logits.dtype])), logits], {"axis": d.axis(logits.ndim)}


@case(
    "nn.sparse_softmax_cross_entropy_with_logits",
    reference=lambda labels, x: -special.log_softmax(x, -1).sum(-1, where=labels[..., None] == np.arange(x.shape[-1])),
)
def _(d):
    logits = d.array((*d.shape(), d.int(1, 4)), _FLOATS)
    return [np.asarray(d.positions(logits.shape[-1], logits.shape[:-1]) % logits.shape[-1]), logits], {}


def _batch_norm(x, scale, offset, *given, epsilon, is_training):
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = given or (rows.mean(0), rows.var(0))
    estimate = rows.var(0, ddof=1) if is_training else variance
    return (x - mean) / np.sqrt(variance + epsilon) * scale + offset, mean, estimate, mean, variance


@case("nn.fused_batch_norm", reference=_batch_norm)
def _(d):
    x, training = d.array(d.shape(2, min_size=2), _FLOATS), d.flag()
    vectors = [abs(d.array(x.shape[-1:], [x.dtype])) for _ in range(2 if training else 4)]
    return [x, *vectors], {"epsilon": 0.5, "is_training": training}


@case("stop_gradient", reference=np.copy)
@_by_op("backward.positions", lambda x: np.arange(x.size).reshape(x.shape))
def _(d):
    return [d.array()], {}


def _add_at(x, values, rows, index):
    x = x.copy()
    for row, value in zip(rows, values, strict=True):
        x[row] += value
    return x


@_by_op("add_at", _add_at)
def _(d):
    x, count = d.array(d.shape(1, min_size=1), [*_FLOATS, "int32", "complex64"]), d.int(0, 5)
    return [x, d.array((count, *x.shape[1:]), [x.dtype]), d.positions(len(x), count)], {"index": ("operand",)}


def _sum_like(x, like):
    total = np.zeros(like.size, x.dtype)
    np.add.at(total, np.broadcast_to(np.arange(like.size).reshape(like.shape), x.shape), x)
    return total.reshape(like.shape)


@_by_op("backward.sum_like", _sum_like)
def _(d):
    shape = d.shape()
    return [d.array(shape, _FLOATS).round(), d.array(d.narrower(shape))], {}


@_by_op("backward.sum_rows", lambda x: x.sum(0))
def _(d):
    return [d.array((d.int(0, 5), d.int(0, 5)), _FLOATS).round()], {}


@_by_op("backward.reshape_like", lambda x, like: x.reshape(like.shape))
def _(d):
    shape = d.shape()
    return [d.array(shape), d.array(d.pick(shape[::-1], shape[::-1], (7,)))], {}


def _cofactors(x):
    result = np.empty_like(x)
    for *stack, i, j in np.ndindex(x.shape):
        result[(*stack, i, j)] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x[tuple(stack)], i, 0), j, 1))
    return result


@_by_op("backward.cofactors", _cofactors)
def _(d):
    size = d.int(0, 3)
    x = d.array((*d.shape(0, 1), size, size), ["float64"]).round().clip(-3, 3)
    x[..., : d.int(0, 1), :] = 0
    return [x], {}


@_by_op("backward.tanh", lambda gradient, y: gradient - gradient * y**2)
def _(d):
    y = d.array(dtypes=_FLOATS)
    return [d.array(y.shape, [y.dtype]), np.asarray(np.tanh(y))], {}


@_by_op("backward.matmul_nt", lambda a, b: np.einsum("...ij,...kj->...ik", a, b))
@_by_op("backward.matmul_tn", lambda a, b: np.einsum("...ji,...jk->...ik", a, b))
def _(d):
    shape = (*d.shape(0, 1), d.int(0, 3), d.int(0, 3))
    return [d.array(shape, _FLOATS).round(), d.array(shape, _FLOATS).round()], {}
