"""Gradients across the edge of a parallel device and through its collectives, against the same sums on one device."""

import numpy as np
import pytest
from support.components import lists, values
from support.harness import W0, W1

import farside as far


class Simulated:
    """A parallel tensor as a list of tensors on the client, with the collectives written out."""

    @staticmethod
    def all_reduce(parts, op):
        return [getattr(far, op)(far.stack(parts), axis=0)] * len(parts)

    @staticmethod
    def all_gather(parts, axis):
        return [far.concat(parts, axis=axis)] * len(parts)

    @staticmethod
    def broadcast(parts, source):
        return [parts[source]] * len(parts)


def two_orders(function, source):
    with far.GradientTape() as outer:
        outer.watch(source)
        with far.GradientTape() as inner:
            inner.watch(source)
            target = function(source)
        first = inner.gradient(target, source)
        size = far.sum(first**2)
    return first, outer.gradient(size, source)


CASES = [("all_reduce", op) for op in ("sum", "mean", "max", "min", "prod")]
CASES += [("all_gather", 0), ("all_gather", -1), ("broadcast", 0), ("broadcast", -1)]


def test_each_collective_to_second_order(parallel):
    count = len(parallel.devices)
    for name, argument in CASES:
        axis = argument if name == "all_gather" else 0
        length = 2 * count + (name != "all_reduce")  # uneven wherever that is allowed
        whole = np.random.default_rng(0).normal(size=(length, length))
        whole[0, 0] = 0  # which the gradient of a product must not divide by
        runs = np.array_split(np.arange(length), count)

        def together(x, name=name, argument=argument, axis=axis):
            y = getattr(far, name)(parallel.split(x, axis), argument)
            return sum(part.to_device(W1) for part in parallel.unpack(far.sum(far.sin(y + parallel.device_ids))))

        def apart(x, name=name, argument=argument, axis=axis, runs=runs):
            parts = getattr(Simulated, name)([far.take(x, run, axis=axis) for run in runs], argument)
            return sum(far.sum(far.sin(y + n)) for n, y in enumerate(parts))

        source = far.asarray(whole, device=W1)
        for ours, theirs in zip(two_orders(together, source), two_orders(apart, far.asarray(whole)), strict=True):
            assert ours.device is source.device
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-10, err_msg=f"{name} {argument}")


@pytest.mark.parametrize("home", [W1, "/job:localhost"])
def test_a_replicated_tensor_gets_the_sum(parallel, home):
    count, w = len(parallel.devices), far.asarray([2.0], device=home)
    total = count * (count + 1) / 2

    def implicit(w):
        return w**3 * (parallel.device_ids + 1) + w

    def in_scope(w):
        with parallel:
            return implicit(w)

    for function in (implicit, in_scope, lambda w: implicit(w.to_device(parallel))):
        with far.GradientTape() as outer:
            outer.watch(w)
            with far.GradientTape() as inner:
                inner.watch(w)
                y = function(w)
            first = inner.gradient(y, w)
        second = outer.gradient(first, w)
        assert first.device is second.device is w.device
        assert (first.tolist(), second.tolist()) == ([12 * total + count], [12 * total])


def test_replicas_and_an_outside_variable_under_one_tape_in_the_scope(trio):
    rng = np.random.default_rng(0)
    data, start = rng.normal(size=(7, 2)), rng.normal(size=2)
    bias = far.Variable(far.asarray(0.5, device=W0))
    with trio:
        w, x = far.Variable(start), trio.split(data)
        with far.GradientTape() as tape:
            loss = far.mean((x @ w + bias) ** 2)
        by_w, by_bias = tape.gradient(loss, [w, bias])
    shards = np.array_split(data, 3)
    np.testing.assert_allclose(values(by_w), [2 * x.T @ (x @ start + 0.5) / len(x) for x in shards])
    np.testing.assert_allclose(by_bias.numpy(), sum(2 * np.mean(x @ start + 0.5) for x in shards))
    assert by_bias.device is bias.device


def test_what_goes_unused(trio):
    x, y, counts = trio.pack([1.0, 2.0, 3.0]), trio.pack([1.0, 2.0, 3.0]), trio.device_ids
    with far.GradientTape() as tape:
        tape.watch([x, y])
        target = trio.unpack(far.all_reduce([x, y, counts])[0] * x)[1]
    by_x, by_y = tape.gradient(target, [x, y])
    assert (lists(by_x), by_y) == ([2, 8, 2], None)


def test_components_that_tie_share_the_gradient(trio):
    x = trio.pack([5.0, 1.0, 5.0])
    with far.GradientTape() as tape:
        tape.watch(x)
        largest = far.all_reduce(x, "max")
    assert lists(tape.gradient(largest, x)) == [1.5, 0, 1.5]


def test_gradients_pass_through_a_custom_device(context):
    class Passing:
        def execute(self, op, inputs):
            return op.run(inputs, [W1])

        def copy_on(self, tensor):
            return [tensor]

        def copy_off(self, parts):
            return parts[0]

    device, x = far.register_device("/device:PASSING:0", Passing()), far.asarray(3.0, device=W0)

    def function(x):
        with device:
            y = x * x
        with far.device(W0):
            return y * x

    assert [float(gradient) for gradient in two_orders(function, x)] == [27, 2 * 27 * 18]


def test_a_component_is_not_taken_for_the_tensor_that_it_was_made_from(trio):
    a = far.asarray(2.0, device=W0)
    x = trio.pack([a, 0.0, 0.0])
    earlier = trio.unpack(x)[0]
    with far.GradientTape() as tape:
        tape.watch([x, a, earlier])
        target = trio.unpack(x)[0] + 10 * a + 100 * earlier
    by_x, by_a, by_earlier = tape.gradient(target, [x, a, earlier])
    assert (lists(by_x), float(by_a), float(by_earlier)) == ([1, 0, 0], 10, 100)


def test_unpacking_uneven_components(trio):
    x = trio.split(np.arange(4.0))
    with far.GradientTape() as tape:
        tape.watch(x)
        target = far.sum(trio.unpack(x)[0] ** 2)
    assert lists(tape.gradient(target, x)) == [[0, 2], [0], [0]]


def test_each_component_looks_up_its_own_rows_of_an_ordinary_variable(trio):
    table = far.Variable(far.asarray([1.0, 2.0, 3.0], device=trio.devices[1]))
    with far.GradientTape() as tape:
        rows = table[trio.pack([[0], [0, 1], [0]])]
    assert lists(rows) == [[1], [1, 2], [1]]
    assert tape.gradient(rows, table).tolist() == [3, 1, 0]


def test_a_missing_gradient_passes_through_all_reduce(trio):
    reduced = far.all_reduce({"used": trio.device_ids, "unused": None})
    assert (lists(reduced["used"]), reduced["unused"]) == ([3] * 3, None)
