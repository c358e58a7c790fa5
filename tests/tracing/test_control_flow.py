"""`cond` and `while_loop`, called directly and inside a function."""

import gc

import numpy as np
import pytest
from support.harness import W0, W1, eventually

import farside as far
from farside import errors

PS = "/job:ps/replica:0/task:0/device:CPU:0"


@pytest.fixture(params=["direct", "traced"])
def maybe_traced(request, context):
    return far.function if request.param == "traced" else lambda function: function


def variable(value, device):
    with far.device(device):
        return far.Variable(value)


def test_only_the_chosen_branch_runs(maybe_traced):
    taken, factor = variable(0, W0), variable(3.0, PS)

    @maybe_traced
    def choose(x):
        return far.cond(
            x[0] > 0,
            lambda: {"y": x * factor, "n": far.asarray(taken.assign_add(1))},
            lambda: {"n": -1, "y": far.linalg.inv(far.diff(x, append=x[:1])[None, :1])[0] + x},
        )

    results = [choose(far.asarray(x, device=W0)) for x in ([1.0, 1.0], [-1.0, 1.0])]
    assert [(r["y"].tolist(), int(r["n"]), str(r["y"].device)) for r in results] == [
        ([3, 3], 1, W0),
        ([-0.5, 1.5], -1, W0),
    ]


def test_a_loop_is_one_op(maybe_traced, context):
    @maybe_traced
    def collatz(n):
        def step(n, count):
            return far.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return far.while_loop(lambda n, count: n != 1, step, (n, 0))[1]

    start = far.asarray(27, device=W0).wait()
    before = context.worker_status(W0).ops_executed
    assert int(collatz(start)) == 111 and context.worker_status(W0).ops_executed == before + 1
    assert int(collatz(start // 27)) == 0


def test_loops_nest_write_in_place_and_update_variables(maybe_traced):
    total, increment = variable(0.0, W0), variable(0.5, PS)

    def row(i, state):
        far.while_loop(lambda j: j < i, lambda j: (total.assign_add(increment), j + 1)[1], 0)
        state["seen"][i] = total
        return [i + 1, state]

    zeros = far.zeros(5000, device=W0)
    run = maybe_traced(lambda x: far.while_loop(lambda *_: True, row, [0, {"seen": x}], maximum_iterations=4))
    count, state = run(zeros)
    assert (int(count), state["seen"][:5].tolist(), float(zeros.sum())) == (4, [0, 0.5, 1.5, 3, 0], 0)


def test_each_iteration_and_each_call_draws_anew(maybe_traced):
    rng = far.random.default_rng(0)

    def fill(i, x):
        x[i] = rng.random() + far.cond(i >= 0, rng.random, lambda: 0.0)
        return i + 1, x

    run = maybe_traced(lambda x: far.while_loop(lambda i, x: i < 5, fill, (0, x))[1])
    assert len({value for _ in range(2) for value in run(far.zeros(5, device=W0)).tolist()}) == 10


def test_mistakes_raise_at_the_call(maybe_traced):
    a, b = variable(0.0, W0), variable(0.0, W1)
    mistakes = {
        "same shapes and dtypes": lambda x: far.cond(x[0] > 0, lambda: x, lambda: x[:1]),
        "nested alike": lambda x: far.cond(x[0] > 0, lambda: [x, x], lambda: x),
        "must be one value": lambda x: far.cond(x > 0, lambda: x, lambda: x),
        "must be a boolean": lambda x: far.while_loop(far.sum, abs, x),
        "must be a function": lambda x: far.cond(x[0] > 0, x, x),
        "keep shapes and dtypes": lambda x: far.while_loop(lambda x: x[0] > 0, lambda x: far.concat([x, x]), x),
        "nested as loop_vars": lambda x: far.while_loop(lambda x, y: True, lambda x, y: x, (x, x)),
        "runs on one device": lambda x: far.cond(x[0] > 0, lambda: a.assign(1), lambda: b.assign(1)),
    }
    for complaint, mistake in mistakes.items():
        with pytest.raises(errors.InvalidArgumentError, match=complaint):
            maybe_traced(mistake)(far.ones(2, device=W0))
    assert far.clear_error() is None


def test_a_shape_that_changes_only_when_the_loop_runs_is_caught(context):
    with pytest.raises(errors.InvalidArgumentError, match="keep shapes"):
        far.while_loop(lambda x: x[0] < 5, lambda x: x[x > 0] + 1, far.arange(3, device=W0)).wait()
    far.clear_error()


def test_cond_has_gradients_of_every_order(maybe_traced):
    w = variable(2.0, PS)
    function = maybe_traced(lambda x: far.cond(x > 0, lambda: x**3 * w, lambda: -x))
    for value, expected in ((2.0, [24, 8, 24, 12]), (-2.0, [-1, 0, 0, 0])):
        x = far.asarray(value, device=W0)
        with far.GradientTape() as outer:
            outer.watch(x)
            with far.GradientTape() as inner:
                inner.watch(x)
                y = function(x)
            first = inner.gradient(y, [x, w])
        assert [float(g) for g in (*first, *outer.gradient(first[0], [x, w]))] == expected


def test_a_gradient_through_cond_repeats_no_update_and_gives_no_silent_zero(maybe_traced):
    count, x = variable(1.0, W0), far.asarray(2.0, device=W0)

    def differentiate(function):
        with far.GradientTape() as tape:
            tape.watch(x)
            y = maybe_traced(function)(x)
        return tape.gradient(y, [x, count])

    gradients = differentiate(lambda x: far.cond(x > 0, lambda: (count.assign_add(1), x * x)[1], lambda: x))
    assert (float(gradients[0]), gradients[1], float(count)) == (4, None, 2)
    with pytest.raises(errors.UnimplementedError, match="also updates"):
        differentiate(lambda x: far.cond(x > 0, lambda: count.assign_add(1) * x, lambda: x))
    with pytest.raises(errors.UnimplementedError, match="while_loop"):
        differentiate(lambda x: far.while_loop(lambda y: y < 9, lambda y: y * count, far.stop_gradient(x)))


def test_cancel_stops_a_loop_between_iterations(context):
    count, executor = variable(0, W0).wait(), far.Executor()
    with executor:
        far.while_loop(lambda: count >= 0, lambda: (count.assign_add(1), ())[1], ())
    eventually(lambda: int(count) > 3, "the loop to run")
    executor.cancel()
    assert isinstance(executor.clear_error(timeout=20).error, errors.CancelledError)
    assert int(count) == int(count)


def test_a_loop_keeps_nothing_alive_once_it_is_issued(context):
    gc.disable()
    try:
        x = far.ones(1 << 17, device=W0)
        far.while_loop(lambda total: total < x[0], lambda total: total + x[1], 0.0).wait()
        x = None
        eventually(lambda: context.worker_status(W0).live_bytes < 1 << 20, "the captured tensor to be freed")
    finally:
        gc.enable()


def test_a_number_from_one_branch_takes_the_dtype_of_the_other():
    x = far.asarray(2, dtype="float32")
    results = [far.cond(x > 0, lambda: 1, lambda: x), far.cond(x < 0, lambda: x, lambda: 0.5)]
    assert [(result.dtype, float(result)) for result in results] == [(np.float32, 1), (np.float32, 0.5)]


def test_a_branch_may_hold_functions_and_custom_gradients_that_use_distant_variables(maybe_traced):
    w, x = variable(3.0, PS), far.asarray([2.0, 1.0], device=W0)
    inner, steep = far.function(lambda x: x * w), far.custom_gradient(lambda x: (x, lambda g: g * w))
    with far.GradientTape() as tape:
        tape.watch(x)
        y = maybe_traced(lambda x: far.cond(x[0] > 0, lambda: inner(steep(x)), lambda: x))(x)
    assert [g.tolist() for g in tape.gradient(y, [x, w])] == [[9, 9], 3]


def test_a_python_predicate_chooses_at_once():
    assert far.cond(np.True_, lambda x: x + 1, lambda x: 1 / 0, 1) == 2
