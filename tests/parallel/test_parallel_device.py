"""Ops on a parallel device, and getting tensors on and off it."""

import copy
import gc
import threading
import weakref

import numpy as np
import pytest
from support.components import lists, values
from support.harness import W0, W1, eventually

import farside as far
from farside.errors import DTypeError, InvalidArgumentError


def test_an_op_runs_once_on_each_component(parallel):
    count = len(parallel.devices)
    with parallel as entered:
        x = far.arange(3) * parallel.device_ids + np.array([0, 0, 100])
    assert entered is parallel is x.device
    assert (x.shape, x.dtype) == ((3,), far.int64)
    assert lists(x + 1) == [[1, n + 1, 2 * n + 101] for n in range(count)]
    assert [part.device for part in parallel.unpack(x)] == list(parallel.devices)


def test_it_is_a_device_like_any_other(trio):
    x = far.asarray([1.0], device=W1)
    with far.device(str(trio)):
        named = x + 0
    for tensor in (named, x.to_device(trio), far.asarray([1.0], device=trio), far.ones_like(named), copy.copy(named)):
        assert tensor.device is trio
        assert lists(tensor) == [[1.0]] * 3
    with trio, far.device(W0):
        assert str((x + 1).device) == W0


def test_pack_takes_tensors_from_anywhere_and_keeps_their_values(trio):
    array, remote = np.array([1.0]), far.asarray([2.0], device=W1)
    x = trio.pack([array, remote, far.asarray([3.0], device=W0)])
    array += 10
    remote += 10
    assert lists(x) == [[1.0], [2.0], [3.0]]


def test_pack_copies_memory_that_the_caller_can_change(context):
    device, array = far.ParallelDevice(["/job:localhost", W0]), np.zeros(2)
    shared = far.asarray(array, copy=False)
    packed, replicated = device.pack([shared, shared]), shared.to_device(device)
    array += 1
    assert lists(packed) == lists(replicated) == [[0, 0]] * 2


@pytest.mark.parametrize("length", [0, 1, 7, 12])
def test_split_deals_out_runs_as_numpy_does(parallel, length):
    whole = np.arange(2.0 * length).reshape(2, length)
    expected = np.array_split(whole, len(parallel.devices), axis=1)
    for source in (whole, far.asarray(whole, device=W1), far.asarray(whole, device=parallel)):
        with parallel:
            x = parallel.split(source, axis=-1)
        np.testing.assert_equal(values(x), expected)
        assert x.shape == (2, None if length % len(expected) else length // len(expected))


def test_ops_on_uneven_components(trio):
    x = trio.split(np.arange(14.0).reshape(7, 2))
    assert (x @ far.ones((2, 5))).shape == (None, 5)
    assert (x.T @ x).shape == (2, 2)
    assert lists(far.mean(x[:, 0])) == [2.0, 7.0, 11.0]
    assert lists(x[-1]) == [[4, 5], [8, 9], [12, 13]]
    assert [value.shape for value in values(far.zeros_like(x))] == [(3, 2), (2, 2), (2, 2)]
    x[1:] = 0
    assert lists(far.sum(x)) == [1, 13, 21]
    with pytest.raises(ValueError, match="broadcast") as caught:
        x + far.ones((3, 2))
    assert caught.value.device == W1
    assert far.clear_error() is None


def test_writes_reach_views_but_not_what_was_packed_or_unpacked(parallel):
    count = len(parallel.devices)
    sources = [far.zeros((2, 2), device=device) for device in parallel.devices]
    x = parallel.pack(sources)
    x += 1
    unpacked, row = parallel.unpack(x), x[0]
    x += 1
    row *= 3
    unpacked[0] -= 1
    assert lists(x) == [[[6, 6], [2, 2]]] * count
    assert [float(far.sum(part)) for part in (*sources, *unpacked)] == [0] * (count + 1) + [4] * (count - 1)


def test_a_write_that_does_not_fit_changes_nothing(parallel):
    x = far.ones(2, dtype=far.int32, device=parallel)
    with pytest.raises(TypeError):
        x += 0.5
    with pytest.raises(ValueError, match="shape"):
        x += far.ones((3, 2), dtype=far.int32)
    x += far.ones(2, dtype=far.int64)
    assert x.dtype == far.int32
    assert lists(x) == [[2, 2]] * len(parallel.devices)


def test_a_write_reuses_each_components_buffer(fleet):
    fleet.connect(fleet.worker("--devices", 2, "--memory-limit", 50_000_000))
    device = far.ParallelDevice(["/task:0/cpu:0", "/task:0/cpu:1"])
    x = far.ones(2_500_000, device=device)
    x += 1
    x[0] = 5
    assert lists(far.sum(x)) == [5_000_003] * 2


def test_a_copy_off_raises_and_points_to_unpack(trio):
    x, plain, variable = far.ones((), device=trio), far.ones((), device=W0), far.Variable(1.0)

    def in_another_scope():
        with far.device(W0):
            return x + 1

    for mistake in (
        x.numpy,
        in_another_scope,
        lambda: float(x),
        lambda: np.asarray(x),
        lambda: x.to_device(W0),
        lambda: plain.__iadd__(x),
        lambda: variable.assign(x),
        lambda: x + far.ones((), device=far.ParallelDevice([W0, W1])),
    ):
        with pytest.raises(InvalidArgumentError, match="unpack"):
            mistake()
    assert float(plain) == float(variable) == 1
    assert far.clear_error() is None


def test_repr_shows_each_component(trio):
    text = repr(trio.split(np.arange(4)))
    assert all(part in text for part in ("[0, 1]", "[2]", "[3]", "shape=(None,)", str(trio)))


def test_mistakes_raise_at_the_call(trio):
    for error, words, mistake in [
        (InvalidArgumentError, "needs 3 tensors", lambda: trio.pack([1, 2])),
        (DTypeError, "int64, float64, int64", lambda: trio.pack([1, 2.0, 3])),
        (InvalidArgumentError, "dimensions", lambda: trio.pack([1, [2], 3])),
        (DTypeError, "split", lambda: trio.pack(far.ones(3))),
        (InvalidArgumentError, "axis 1", lambda: trio.split(np.ones(3), 1)),
        (InvalidArgumentError, "no one length", lambda: trio.split(trio.split(np.ones(4)))),
        (InvalidArgumentError, "at least one", lambda: far.ParallelDevice([])),
        (InvalidArgumentError, "twice", lambda: far.ParallelDevice([W0, "/job:worker"])),
        (InvalidArgumentError, "no device matches", lambda: far.ParallelDevice([W0, "/job:nowhere"])),
        (InvalidArgumentError, "names no device", lambda: far.ParallelDevice([None])),
        (DTypeError, "list", lambda: far.ParallelDevice(W0)),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert far.clear_error() is None


def test_contexts_do_not_mix(cluster, trio):
    with far.connect(cluster):
        foreign = far.ones(2, device=W1)
        with pytest.raises(InvalidArgumentError, match="one context"):
            far.ParallelDevice([trio.devices[0], foreign.device])
        with pytest.raises(InvalidArgumentError, match="two contexts"):
            far.ones(2, device=trio) + foreign
        assert lists(far.all_reduce(trio.device_ids)) == [3] * 3


def test_the_placement_policy_applies_to_replication(trio):
    x, plain = far.ones(2, device=trio), far.ones(2, device=W0)
    with far.placement_policy("explicit"):
        with pytest.raises(InvalidArgumentError, match="to_device"):
            x + plain
        assert lists(far.all_reduce(x + plain.to_device(trio) + trio.pack([plain] * 3))) == [[9, 9]] * 3


def test_a_tensor_is_replicated_once(context, trio):
    x, plain = far.ones(20_000, device=trio), far.ones(20_000)
    (x + plain).wait()
    before = context.traffic().bytes_sent
    (x * plain).wait()
    assert context.traffic().bytes_sent - before < 2000


def test_two_devices_at_work_at_once(context):
    pair, reverse = far.ParallelDevice([W0, W1]), far.ParallelDevice([W1, "/job:ps", W0])
    results = {}

    def work(key):
        x, y = pair.device_ids, reverse.device_ids
        for _ in range(20):
            x, y = far.all_reduce(x), far.all_reduce(y)
        results[key] = lists(x) + lists(y)

    threads = [threading.Thread(target=work, args=(key,)) for key in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {key: [2**19] * 2 + [3**20] * 3 for key in range(2)}


def test_a_parallel_device_of_parallel_devices(context):
    rows = [far.ParallelDevice([f"/job:worker/task:{task}/cpu:{n}" for n in range(2)]) for task in range(2)]
    grid = far.ParallelDevice(rows)
    x = grid.pack([row.device_ids for row in rows]) + 10 * grid.device_ids
    assert [lists(row) for row in grid.unpack(x)] == [[0, 1], [10, 11]]


def test_nothing_outlives_its_last_use(context):
    def live():
        return context.worker_status("/job:worker/task:1").live_tensors

    before = live()
    gc.disable()
    try:
        device = far.ParallelDevice([W0, W1])
        with device:
            variable = far.Variable(far.all_reduce(device.device_ids + far.ones(100))).assign_add(1.0)
        far.wait()
        name, reference = str(device), weakref.ref(device)
        del device, variable
        eventually(lambda: live() <= before, "the components to be freed")
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(InvalidArgumentError, match="no device matches"):
        far.ones(1, device=name)


def test_variables_made_in_the_scope_have_a_replica_on_each(parallel):
    count, outside = len(parallel.devices), far.Variable(far.asarray([100, 200], device=W1))
    with parallel:
        v = far.Variable([1, 2])
        before = parallel.unpack(v)
        v.assign_add(parallel.device_ids)
        v.scatter_add([0], outside[:1])
    v[1] = v[1] * 2
    assert v.device is parallel
    assert lists(v + outside) == [[201 + n, 204 + 2 * n] for n in range(count)]
    assert [part.tolist() for part in before] == [[1, 2]] * count


def test_a_variable_with_uneven_replicas(trio):
    v = far.Variable(trio.split(np.arange(4.0)))
    v.assign_add(v)
    assert (v.shape, lists(v)) == ((None,), [[0, 2], [4], [6]])


def test_a_stream_made_in_the_scope_differs_between_components(trio):
    def draws():
        with trio:
            rng = far.random.default_rng(7)
            first = rng.normal(size=4)
        return [tuple(row) for draw in (first, rng.normal(size=4), rng.permutation(20)) for row in lists(draw)]

    assert len(set(draws())) == 9
    assert draws() == draws()


def test_a_stream_made_outside_gives_every_component_the_same(trio):
    rng = far.random.default_rng(7)
    with trio:
        x = rng.uniform(size=4)
    assert lists(x) == [far.random.default_rng(7).uniform(size=4).tolist()] * 3
