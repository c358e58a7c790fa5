"""Where ops run, how values move, and when they are freed."""

import threading
import warnings

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.core.wire import protocol

PS = "/job:ps/replica:0/task:0/device:CPU:0"
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def where(tensor):
    return str(tensor.device)


def test_scopes_merge_and_reset(context):
    assert where(far.ones(1)) == CLIENT
    with far.device("/job:worker"):
        assert where(far.ones(1)) == W0
        with far.device("/task:1"), far.device("cpu:1"):
            assert where(far.ones(1)) == "/job:worker/replica:0/task:1/device:CPU:1"
            assert where(far.ones(1, device="/job:ps")) == PS
            with far.device(None):
                assert where(far.ones(1)) == CLIENT
        assert in_thread(lambda: where(far.ones(1))).result() == CLIENT
    assert len(set(context.devices("cpu"))) == 6
    assert context.devices("GPU") == []


def test_a_name_that_matches_nothing_lists_the_devices(context):
    with (
        pytest.raises(errors.InvalidArgumentError, match=f"/job:worker/task:7.*{W1}"),
        far.device("/job:worker/task:7"),
    ):
        pass
    assert where(far.ones(1)) == CLIENT


def test_an_op_goes_where_most_of_its_input_is(context):
    small, large = far.ones(1, device=W0), far.ones(100, device=W1)
    assert where(small + large) == where(large + small) == W1
    assert where(small + far.ones(1, device=W1)) == W0
    assert where(np.ones(1000) + small) == where(far.ones(1000) + small) == W0
    with far.device(PS):
        assert where(small + large) == PS
        large += small
        assert where(large) == W1


def test_connects_device_takes_only_ops_without_tensor_inputs(cluster):
    local = far.ones(2)
    with far.connect(cluster, device="/job:ps"):
        assert where(far.ones(2)) == where(far.asarray([1, 2])) == where(far.add(np.ones(2), 1)) == PS
        assert where(local + 1) == CLIENT


def test_the_fast_path_respects_a_change_of_scope(context):
    x = far.ones(2, device=W0)
    for _ in range(3):
        assert where(x + x) == where(-x) == W0
        with far.device(W1):
            assert where(x + x) == where(-x) == W1


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float32", "complex64", "bool"])
def test_the_fast_path_treats_scalars_as_numpy_does(context, dtype):
    array = np.array([0, 1], dtype)
    x = far.asarray(array, device=W0)
    for scalar in [2, 3, 1000, -1, 2**63, 0.1, 0.2, 1e300, True, True, 1j, 2, 0.3]:
        for op in ("multiply", "divide", "equal"):
            for swap in (1, -1):
                with np.errstate(all="ignore"):
                    try:
                        expected = getattr(np, op)(*(array, scalar)[::swap])
                    except OverflowError:
                        if op == "multiply":
                            with pytest.raises(OverflowError):
                                getattr(far, op)(*(x, scalar)[::swap])
                        continue
                np.testing.assert_array_equal(getattr(far, op)(*(x, scalar)[::swap]).numpy(), expected, strict=True)


def test_placement_policies(context):
    a, b = far.ones(2, device=W0), far.ones(2, device=W1)
    a + b
    with far.placement_policy("explicit"):
        assert context.placement == "explicit"
        for other in (b, far.ones(2)):
            with pytest.raises(errors.InvalidArgumentError, match="to_device"):
                a + other
        assert (a + b.to_device(W0) + 1 + np.ones(2)).tolist() == [4, 4]
    with far.placement_policy("silent_for_int32"):
        assert (a + far.ones(2, dtype=far.int32, device=W1)).tolist() == [2, 2]
        with pytest.raises(errors.InvalidArgumentError):
            a + b
    with far.placement_policy("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (a + b).tolist() == [2, 2]
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(errors.InvalidArgumentError, match="silent"):
        far.placement_policy("loud")


def test_a_copy_goes_worker_to_worker_and_is_kept_until_its_source_changes(context):
    x, size = far.ones(1 << 17, device=W0), 1 << 20
    start, client = context.worker_status(W0).peer_bytes_sent, context.traffic()

    def copies():
        return (context.worker_status(W0).peer_bytes_sent - start) // size

    with far.device(W1):
        assert [float(far.sum(x)) for _ in range(3)] == [1 << 17] * 3
        assert copies() == 1
        x += 1
        assert float(far.sum(x)) == 1 << 18
        assert copies() == 2
    assert context.traffic().bytes_received - client.bytes_received < 10_000
    assert context.traffic().bytes_sent - client.bytes_sent < 10_000
    del x
    eventually(lambda: context.worker_status(W1).live_bytes < size, "the copy to die with its source")


@pytest.mark.parametrize("count", [0, 1, 40_000, 600_000, 3_000_001])
def test_tensors_of_every_size_move_up_across_and_down(context, count):
    array = np.arange(count)
    expected = array.copy()
    x = far.asarray(array, device=W0)
    array[:] = -1
    result = x.to_device(W1).to_device("/job:worker/task:1/cpu:1").numpy()
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.flags.writeable


def test_large_tensors_that_are_not_contiguous_move(context):
    array = np.arange(3 * 700 * 800, dtype=">f8").reshape(3, 700, 800)[::-1, :, ::-1]
    x = far.permute_dims(far.asarray(array.astype("=f8", order="K")[:, ::-1], device=W0), (0, 2, 1))
    np.testing.assert_array_equal(x.to_device(W1).numpy(), array[:, ::-1].transpose(0, 2, 1))
    np.testing.assert_array_equal(x.numpy(), array[:, ::-1].transpose(0, 2, 1))


def test_many_medium_uploads_span_several_messages(context):
    parts = [np.full(400_000, number) for number in range(12)]
    np.testing.assert_array_equal(far.concat([far.asarray(p, device=W0) for p in parts]).numpy(), np.concat(parts))


def test_dropping_a_handle_frees_it_while_the_client_is_idle(context, _observer):
    before = _observer.worker_status(W0).live_bytes
    x = far.ones(1 << 20, device=W0)
    x.wait()
    assert _observer.worker_status(W0).live_bytes == before + (8 << 20)
    assert far.debug_info(x).nbytes == 8 << 20
    del x
    eventually(lambda: _observer.worker_status(W0).live_bytes == before, "the release")


def test_a_release_and_a_reuse_wait_for_uses_on_other_executors(pair, gate):
    slow, x, y = gate(), far.arange(3.0, device=W0), far.arange(3.0, device=W0)
    with far.Executor():
        total = slow(far.zeros(3, device=W0)) + x + y
    x += 10
    del y
    assert x.tolist() == [10, 11, 12]
    slow.open()
    assert total.tolist() == [0, 2, 4]


def test_ops_travel_in_batches_and_tables_stay_bounded(context):
    x = far.arange(6000.0, device=W0)
    before, executed = context.traffic(), context.worker_status(W0).ops_executed
    total = far.zeros(2, device=W0)
    for start in range(3000):
        total = total + x[start : start + 2] * start
    expected = sum(np.arange(start, start + 2) * start for start in range(3000))
    assert total.tolist() == expected.tolist()
    assert context.traffic().messages_sent - before.messages_sent < 3000
    assert context.worker_status(W0).ops_executed - executed == 6001  # A slice is no op of its own.
    queue = total._h.epoch.queue
    assert len(queue.definitions) <= protocol.MAX_SIGNATURES
    assert total._h.epoch.log == []


def test_contexts_do_not_mix(cluster, context):
    first = far.ones(2, device=W0)
    with far.connect(cluster):
        second = far.ones(2, device=W0)
        with pytest.raises(errors.InvalidArgumentError, match="two contexts"):
            first + second
        with far.device(W1):
            moved = first + 1
    assert (moved + first).tolist() == [3, 3]
    assert (far.ones(2, device=W0) + first).tolist() == [2, 2]


def test_a_value_dependent_shape_waits_only_when_it_is_needed(pair, gate):
    slow = gate()
    (indices,) = far.nonzero(slow(far.asarray([0, 3, 4], device=W0)))
    assert far.debug_info(indices).nbytes is None
    slow.open()
    assert (indices + 1).tolist() == [2, 3]
    assert indices.shape == (2,)


def test_a_client_leaves_no_thread(cluster):
    before = set(threading.enumerate())
    with far.connect(cluster):
        far.asarray(np.ones(1 << 20), device=W0).numpy()
    eventually(lambda: set(threading.enumerate()) <= before, "the client's threads to end")
