"""Traced functions on a parallel device."""

import numpy as np
import pytest
from support.components import assert_everywhere, lists, values
from support.harness import W0, W1

import farside as far
from farside.errors import InvalidArgumentError, OutOfRangeError, UnimplementedError


def test_a_function_with_collectives(parallel):
    count, traces = len(parallel.devices), []

    @far.function
    def f(x):
        traces.append(x.shape)
        total = far.all_reduce(far.sum(x * parallel.device_ids))
        return total, far.all_gather(x) + far.all_reduce(total, "max"), far.broadcast(x, -1)

    for scale in (1.0, 2.0):
        whole = np.arange(2 * count + 1) * scale
        shards = np.array_split(whole, count)
        expected = sum(n * shard.sum() for n, shard in enumerate(shards))
        total, gathered, last = f(parallel.split(whole))
        assert_everywhere(total, expected)
        assert_everywhere(gathered, whole + expected)
        assert_everywhere(last, shards[-1])
    assert len(traces) == 1


def test_a_training_step_is_one_op_on_each_worker(context, trio):
    data = np.random.default_rng(0).normal(size=(10, 3))

    def step(w, x):
        with far.GradientTape() as tape:
            loss = far.sum(far.tanh(x @ w) ** 2)
        loss, gradient = far.all_reduce([loss, tape.gradient(loss, w)])
        w.assign_sub(0.05 * gradient)
        return loss

    with trio:
        x, eager, traced = trio.split(data), far.Variable(np.ones(3)), far.Variable(np.ones(3))
        function = far.function(lambda x: step(traced, x))
        for _ in range(3):
            assert lists(function(x)) == lists(step(eager, x))
        far.wait()
        before = context.worker_status(W1).ops_executed
        function(x).wait()
        assert context.worker_status(W1).ops_executed == before + 1
        step(eager, x)
    assert_everywhere(traced, values(eager)[0])


def test_a_loop_of_collectives(trio):
    @far.function
    def f(x):
        return far.while_loop(lambda x: far.all_reduce(x, "max") < 100, lambda x: (far.all_reduce(x) + x,), (x,))[0]

    assert lists(f(trio.device_ids)) == [255, 256, 257]


def test_a_function_that_crosses_the_edge(parallel):
    count = len(parallel.devices)

    @far.function
    def f(x):
        return parallel.unpack(far.all_reduce(far.sum(parallel.split(x) ** 2)))[-1] + 1

    x = far.arange(2.0 * count + 1, device=W0)
    for _ in range(2):
        with far.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        assert float(y) == float(far.sum(x**2)) + 1
        assert tape.gradient(y, x).tolist() == (2 * x).tolist()


def test_a_function_under_a_tape(trio):
    outside = far.Variable(far.asarray(2.0, device=W0))
    with trio:
        w = far.Variable(far.astype(trio.device_ids, far.float64))
        f = far.function(lambda x: far.all_reduce(w * w * x))
        with far.GradientTape() as tape:
            y = f(outside)
        by_w, by_outside = tape.gradient(y, [w, outside])
    assert (lists(y), lists(by_w), float(by_outside)) == ([10] * 3, [0, 12, 24], 15)


def test_random_streams_advance_on_each_component(trio):
    with trio:
        rng = far.random.default_rng(0)
        f = far.function(lambda: rng.uniform())
        draws = lists(f()) + lists(f())
    assert len(set(draws)) == 6


def test_a_failure_inside_names_the_component(trio):
    v = far.Variable(far.zeros((), device=trio))

    @far.function
    def f(x, index):
        v.assign_add(far.all_reduce(far.take(x, index, axis=0)))

    x = far.ones(2, device=trio)
    f(x, trio.pack([0, 9, 0]))
    report = far.clear_error()
    assert isinstance(report.error, OutOfRangeError)
    assert (report.error.device, report.other_errors, len(report.missed_updates)) == (W1, [], 3)
    f(x, trio.pack([0, 1, 0]))
    assert lists(v) == [3] * 3


@pytest.mark.parametrize("sizes", [(4, 3, 3), (20_000, 3, 3)])
def test_unequal_shapes_in_a_traced_reduction_fail_rather_than_hang(trio, sizes):
    with pytest.raises(InvalidArgumentError, match="same shape"):
        far.function(far.all_reduce)(trio.pack([np.ones(size) for size in sizes])).wait(timeout=20)
    far.clear_error()


@pytest.mark.parametrize("wrap", [lambda f: f, far.function])
def test_components_that_disagree_about_a_collective_fail_rather_than_hang(trio, wrap):
    def branch(x):
        return far.cond(x != 1, far.all_reduce, lambda x: x, x)

    def loop(x):
        return far.while_loop(lambda i, total: i < 1, lambda i, total: (i + 1, far.all_reduce(total)), (x, x))[1]

    def nested(x):
        return far.cond(x == 2, lambda: branch(x), lambda: x)

    for function, components in ((branch, "0, 2"), (loop, "0"), (nested, "2")):
        with trio, pytest.raises(InvalidArgumentError, match=rf"true on components \[{components}\]"):
            wrap(function)(trio.device_ids).wait(timeout=20)
        far.clear_error(timeout=20)
        assert lists(far.all_reduce(trio.device_ids)) == [3] * 3
    assert lists(wrap(branch)(trio.device_ids + 2)) == [9] * 3


def test_components_may_part_ways_where_there_is_no_collective(parallel):
    count = len(parallel.devices)

    @far.function
    def f():
        rng, ids = far.random.default_rng(0), parallel.device_ids
        x = far.cond(ids == 0, lambda: parallel.device_ids + rng.integers(5, 6), lambda: ids)
        (steps,) = far.while_loop(lambda n: n < parallel.device_ids, lambda n: n + 1, (0,))
        return far.all_reduce(x + steps)

    with parallel:
        total = f()
    total.wait(timeout=20)
    assert lists(total) == [5 + count * (count - 1)] * count


def test_a_collective_in_a_branch_needs_workers(context):
    device = far.ParallelDevice([W0, "/job:localhost"])
    with device, pytest.raises(UnimplementedError, match="every component is a device of a worker"):
        far.cond(device.device_ids >= 0, far.all_reduce, lambda x: x, device.device_ids)
