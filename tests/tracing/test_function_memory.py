"""The memory of a running function: buffers that are used again, and what it reserves."""

import itertools
import random
import sys
import tracemalloc

import numpy as np
import pytest
from support.harness import W0, in_thread

import farside as far
from farside import errors

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - b,
    lambda a, b: far.tanh(a),
    lambda a, b: far.maximum(a, b),
    lambda a, b: far.tanh(a @ b),
    lambda a, b: a.T,
    lambda a, b: far.reshape(a, (4, 4)),
    lambda a, b: far.real(a),
    lambda a, b: a - far.mean(b, axis=0),
    lambda a, b: a + far.sum(far.sin(b)[b > 0]),
    lambda a, b: far.execute("backward.tanh", a, far.tanh(b)),
    lambda a, b: far.cond(far.sum(a) > 0.123, lambda: a, lambda: b),
]


@pytest.mark.parametrize("device", [W0, "/job:localhost"])
def test_random_programs_match_eager_and_keep_their_results(context, device):
    for seed in range(40):

        def program(x, kept, seed=seed):
            chance, values = random.Random(seed), [x, -x]
            for _ in range(14):
                values.append(chance.choice(STEPS)(chance.choice(values[-4:]), chance.choice(values)))
            kept.assign(chance.choice(values))
            return [values[-1], chance.choice(values), kept + 0]

        with far.device(device):
            inputs = [far.asarray(array) for array in np.random.default_rng(seed).normal(size=(3, 4, 4))]
            variables = [far.Variable(np.zeros((4, 4))) for _ in inputs]
            traced = far.function(program)
            results = [traced(x, kept) for x, kept in zip(inputs, variables, strict=True)]
            for x, kept, result in zip(inputs, variables, results, strict=True):
                np.testing.assert_array_equal(kept.numpy(), result[2].numpy())
                for got, expected in zip(result, program(x, kept), strict=True):
                    np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=1e-12, err_msg=f"seed {seed}")


def test_threads_that_run_one_function_have_buffers_of_their_own():
    function = far.function(lambda x: far.sum((x + 1) * 2 - x))

    def totals(value):
        x = far.full((100, 100), value)
        return {function(x).item() for _ in range(300)}

    threads = [in_thread(lambda value=value: totals(value)) for value in (1.0, 2.0, 3.0)]
    assert [thread.result() for thread in threads] == [{30_000}, {40_000}, {50_000}]


def test_steps_of_unknown_size_reserve_only_what_is_live(fleet):
    fleet.connect(fleet.worker("--memory-limit", "48MiB"))
    x = far.ones(1 << 19, device=W0)

    @far.function
    def chains(x):
        y = x[x > 0]
        for _ in range(20):
            y = y + 1
            x = far.cond(x[0] > 0, lambda x=x: x + 1, lambda x=x: x)
        return far.max(y), far.max(x)

    @far.function
    def hoard(x):
        y = x[x > 0]
        return far.max(sum([y + n for n in range(20)]))

    @far.function
    def windows(x):
        y = x[x > 0]
        return far.max(sum([y[n : n - 20] for n in range(20)]))

    assert [result.item() for result in chains(x)] == [21, 21]
    assert windows(x).item() == 20
    with pytest.raises(errors.ResourceExhaustedError):
        hoard(x).item()
    far.clear_error()


@pytest.mark.parametrize("op", ["matmul", "backward.matmul_nt", "backward.matmul_tn"])
def test_a_product_in_a_buffer_keeps_nan(op):
    for rows, inner, columns in np.ndindex(3, 3, 3):
        for first, second in ((0.0, np.nan), (np.inf, 0.0)):
            a, b = np.full((rows + 1, inner + 1), first), np.full((inner + 1, columns + 1), second)
            a, b = a.T if op.endswith("tn") else a, b.T if op.endswith("nt") else b
            assert far.function(lambda a, b: far.isnan(far.execute(op, a, b)))(a, b).numpy().all()


def test_the_gradient_of_a_bias_does_not_copy_a_broadcast():
    x = far.broadcast_to(far.ones(()), (1000, 1000))
    tracemalloc.start()
    try:
        assert set(far.execute("backward.sum_rows", x).tolist()) == {1000}
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("first", [True, False], ids=["traced and run", "run again"])
def test_work_is_linear_in_the_number_of_live_mask_results(first):
    def calls(count):
        function = far.function(lambda x: sum([far.sum(y) for y in [x[x > n] for n in range(count)]]))
        x, events = far.arange(4), itertools.count()
        if not first:
            function(x)
        sys.setprofile(lambda *_: next(events))
        try:
            total = function(x)
        finally:
            sys.setprofile(None)
        assert int(total) == 6 + 5 + 3
        return next(events)

    assert calls(200) < 4.2 * calls(50)
