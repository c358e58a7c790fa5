"""Sums that stall or overflow if they are taken in float16, each with its right value.

A case is a function of tensors, its float16 inputs, and what every element of its result should be.
"""

import numpy as np

import farside as far


def ones(*shape, value=1):
    return np.full(shape, value, np.float16)


def gradient(loss):
    """For the first argument."""

    def function(source, *rest):
        with far.GradientTape() as tape:
            tape.watch(source)
            target = loss(source, *rest)
        return tape.gradient(target, source)

    return function


def _rows(count):
    return np.zeros(count, np.int32)


def _shared(x, weights):
    """The parts of one gradient, the first of which is so large that float16 would lose the others."""
    return far.stack([x] * 41) * weights


def _add_at(x, values, *operands, index=("operand",)):
    return far.execute("add_at", x, values, *operands, index=index)


TALL = ones(5000, 2)
WAVE = np.resize(np.float16([0, 2]), 100_000)
PAIRS = np.stack([WAVE, WAVE], 1)
HEAVY_FIRST = np.float16([2048, *[1] * 40])

SUMS = {
    "sum": (lambda x: far.sum(x, axis=0), [TALL], 5000),
    "sum that cancels": (lambda x: far.sum(x, axis=0), [np.float16([[6e4] * 2] * 2 + [[-6e4] * 2])], 6e4),
    "sum as float16": (lambda x: far.sum(x, axis=0, dtype=far.float16), [TALL.astype(np.int8)], 5000),
    "sum of blocks": (lambda x: far.sum(far.broadcast_to(x, (600_000, 2)), axis=0), [ones(2, value=2**-4)], 37500),
    "cumulative_sum": (lambda x: far.cumulative_sum(x, axis=0, include_initial=True)[-1], [TALL], 5000),
    "mean": (lambda x: far.mean(x, axis=0), [PAIRS], 1),
    "var": (lambda x: far.var(x, axis=0), [PAIRS], 1),
    "std": (far.std, [WAVE], 1),
    "std whose square overflows": (far.std, [np.float16([-1000, 1000])], 1000),
    "vector_norm": (far.linalg.vector_norm, [ones(90_000)], 300),
    "vector_norm 1": (lambda x: far.linalg.vector_norm(x, axis=0, ord=1), [TALL], 5000),
    "vector_norm 0": (lambda x: far.linalg.vector_norm(x, axis=0, ord=0), [TALL], 5000),
    "matrix_norm": (far.linalg.matrix_norm, [ones(300, 300)], 300),
    "trace": (lambda x: far.linalg.trace(far.broadcast_to(x, (2, 3000, 3000))), [ones(1)], 3000),
    "matmul": (lambda x: x.T @ x + 0, [TALL], 5000),
    "matmul by a vector": (lambda x: x[:, 0] @ x + x.T @ x[:, 0], [TALL], 10_000),
    "matmul of stacks": (lambda x: x.mT @ x, [ones(2, 5000, 2)], 5000),
    "tensordot": (lambda x: far.tensordot(x, x, axes=((0,), (0,))), [TALL], 5000),
    "vecdot": (lambda x: far.vecdot(x, x, axis=-2), [TALL], 5000),
    "softmax": (lambda x: far.nn.softmax(x, axis=0), [ones(8192, 2)], 2**-13),
    "log_softmax": (lambda x: far.nn.log_softmax(x, axis=0), [ones(100_000, 2)], -np.log(1e5)),
    "cross-entropy": (
        lambda labels, x: far.nn.softmax_cross_entropy_with_logits(labels, x, axis=0),
        [ones(8192, 2, value=2**-13), ones(8192, 2)],
        np.log(8192),
    ),
    "sparse cross-entropy": (far.nn.sparse_softmax_cross_entropy_with_logits, [_rows(1), ones(1, 10**5)], np.log(1e5)),
    "batch norm": (lambda x, v: abs(far.nn.fused_batch_norm(x, v, v - 1, epsilon=0).y), [PAIRS, ones(2)], 1),
    "sum_rows": (lambda x: far.execute("backward.sum_rows", x) + 0, [TALL], 5000),
    "sum_like": (lambda x: far.execute("backward.sum_like", x, x[:1]), [TALL], 5000),
    "add_at": (_add_at, [ones(1, 2, value=0), TALL, _rows(5000)], 5000),
    "add_at a few rows of many": (
        lambda x, values, rows: _add_at(x, values, rows)[-1],
        [ones(30_000, 2, value=2048), ones(1), np.resize([-1, 29_999], 40)],
        2088,
    ),
    "add_at on two axes": (
        lambda x, values, rows: _add_at(x, values, rows, rows, index=("operand", "operand")),
        [ones(1, 1, value=0), ones(5000), _rows(5000)],
        5000,
    ),
    "gradient of a bias": (gradient(lambda b, x: far.mean(x + b)), [ones(2), ones(8192, 2)], 0.5),
    "gradient of a row": (gradient(lambda b, x: x * b), [ones(1, 2), TALL], 5000),
    "gradient under a mask": (gradient(lambda b, x: x[x[:, 0] > 0] + b), [ones(2), TALL], 5000),
    "gradient of a wider fill": (
        gradient(lambda fill, x: far.full_like(x, fill)),
        [np.float32(1), ones(100_000)],
        np.float32(100_000),
    ),
    "gradient of take": (gradient(lambda x, rows: far.take(x, rows, axis=0)), [ones(1, 2), _rows(5000)], 5000),
    "gradient of an index": (gradient(lambda x, rows: x[:, rows]), [ones(2, 1), _rows(5000)], 5000),
    "gradient of take_along_axis": (gradient(far.take_along_axis), [ones(1), _rows(5000)], 5000),
    "gradient of repeat": (gradient(lambda x: far.repeat(x, 5000)), [ones(2)], 5000),
    "gradient of tile": (gradient(lambda x: far.tile(x, (5000,))), [ones(2)], 5000),
    "gradient of cumulative_sum": (lambda x: gradient(far.cumulative_sum)(x)[0], [ones(5000)], 5000),
    "gradient of weights": (gradient(lambda w, x: x @ w), [ones(2, 2), TALL], 5000),
    "gradient of a stack's weights": (gradient(lambda w, x: w @ x), [ones(2, 2), ones(5000, 2, 1)], 5000),
    "gradient of std": (lambda x: abs(gradient(lambda x: far.std(x) * 1e4)(x)), [WAVE], 0.1),
    "gradient of var": (lambda x: abs(gradient(lambda x: far.var(x) * 2**-7)(x)), [WAVE[: 2**16] * 200], 200 * 2**-22),
    "gradient of max": (gradient(lambda x: far.max(x) * 1e4), [ones(100_000)], 0.1),
    "gradient of log_softmax": (lambda x: 1 + gradient(far.nn.log_softmax)(x) / 100, [ones(100_000)], 1),
    "gradient of a source used often": (gradient(_shared), [ones(), HEAVY_FIRST], 2088),
    "gradient of a result used often": (gradient(lambda x, w: _shared(x * 1, w)), [ones(), HEAVY_FIRST], 2088),
}


def check_sum(run, name, dtype="float16"):
    """With bfloat16, that takes the place of float16 among the inputs."""
    function, inputs, expected = SUMS[name]
    dtype = getattr(far, dtype) if any(x.dtype == np.float16 for x in inputs) else far.float16
    inputs = [x.astype(dtype) if x.dtype == np.float16 else x for x in inputs]
    (result,) = run(lambda *tensors: [function(*tensors)], inputs)
    assert result.dtype == result.numpy().dtype == (far.float32 if type(expected) is np.float32 else dtype), name
    np.testing.assert_allclose(result.numpy().astype(float), expected, rtol=1.024 * far.finfo(dtype).eps, err_msg=name)
