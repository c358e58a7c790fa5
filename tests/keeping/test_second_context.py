"""What happens when the cell that connects is run again."""

import warnings

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside.errors import CancelledError, InvalidArgumentError, OutOfRangeError, UnavailableError
from farside.launch import base


@pytest.fixture
def again(pair, _gated_workers):
    """Connects once more to the workers of `pair`."""
    contexts = []
    yield lambda: contexts.append(far.connect([worker.address for worker in _gated_workers])) or contexts[-1]
    for context in contexts:
        context.close()


def test_the_advice_of_an_error_works_in_every_context(pair, again):
    old = far.ones(1, device=W0)
    with pytest.raises(OutOfRangeError):
        fail(old, "first").wait()
    again()
    with pytest.raises(OutOfRangeError):
        fail(far.ones(1, device=W0), "second").wait()
    with pytest.raises(OutOfRangeError, match=r"until farside\.clear_error\(\) is called"):
        old + 1
    report = far.clear_error()
    assert [error.message for error in (report.error, *report.other_errors)] == ["second", "first"]
    assert (old + 1).tolist() == [2] and far.clear_error() is None


def test_an_error_that_nobody_has_seen_stays_with_its_context(pair, again):
    broken = fail(far.ones(1, device=W0))
    eventually(lambda: far.debug_info(broken).state == "failed", "the op to fail")
    again()
    assert far.clear_error() is None
    with pytest.raises(OutOfRangeError):
        pair.wait()
    assert far.clear_error() is not None


def test_an_executor_of_ones_own_is_named_in_the_advice(pair):
    with far.Executor() as executor:
        with pytest.raises(OutOfRangeError):
            fail(far.ones(1, device=W0)).wait()
        with pytest.raises(OutOfRangeError, match=r"until its clear_error\(\) is called"):
            far.ones(1, device=W0)
    assert executor.clear_error() is not None


def test_cancel_acts_on_the_current_executor_alone(pair, gate):
    held = gate()
    running = held(far.ones(1, device=W0))
    queued = running + 1
    with far.Executor():
        elsewhere = running * 3
    held.wait_until_entered()
    far.cancel()
    held.open()
    with pytest.raises(CancelledError):
        queued.wait()
    assert far.clear_error().discarded == {W0: 1} and elsewhere.tolist() == [3]


def test_tensors_move_between_contexts_without_the_client(pair, again):
    data = np.arange(1 << 18).reshape(-1, 4)
    sources = [far.asarray(data, device=W0), far.shard(data, far.Mesh()), far.asarray(data[:2], device=W1)]
    with pytest.raises(OutOfRangeError):
        fail(sources[2]).wait()
    new = again()
    mesh, before = far.Mesh(), pair.traffic().bytes_received + new.traffic().bytes_sent
    sent = new.worker_status(W0).peer_bytes_sent
    sources[0].to_device(new.devices()[0]).wait()  # even while the old executor is in its error state
    assert new.worker_status(W0).peer_bytes_sent == sent
    far.clear_error()
    moved = [(x, x.to_device(device)) for x in sources for device in (new.devices()[-1], mesh)]
    far.wait()
    assert pair.traffic().bytes_received + new.traffic().bytes_sent - before < 1 << 16
    for x, copy in moved:
        with pytest.raises(InvalidArgumentError, match=r"two contexts.*to_device"):
            copy + x
    pair.close()
    for x, copy in moved:
        np.testing.assert_array_equal((copy + 1).numpy(), data[: x.shape[0]] + 1)


@pytest.mark.thorough
def test_tensors_move_to_a_cluster_with_another_token(fleet):
    workers = [fleet.worker(FARSIDE_TOKEN=token) for token in ("one", "two")]
    old = fleet.connect(workers[0], token="one")
    tensors = [far.arange(size, device=W0) for size in (3, 1 << 21)]
    new = fleet.connect(workers[1], token="two")
    moved = [x.to_device(new.devices()[0]) for x in tensors]
    assert old.traffic().bytes_received < 1 << 16
    workers[0].kill()
    assert [int(x[-1]) for x in moved] == [2, (1 << 21) - 1]
    with pytest.raises(UnavailableError):
        tensors[0].to_device(new.devices()[0])
    guest = new._state.roster.workers[0].welcome.guest_key.decode()
    with pytest.raises(far.errors.UnauthenticatedError):
        far.connect(workers[1].address, token=guest)
    assert far.clear_error() is None


@pytest.mark.thorough
def test_a_move_ends_when_its_source_is_lost_on_the_way(fleet):
    source, target = fleet.workers(2)
    old = fleet.connect(source, heartbeat_timeout=1)
    x = far.ones(4, device=W0)
    x.wait()
    new = fleet.connect(target)
    source.freeze()
    with pytest.raises(UnavailableError):
        in_thread(lambda: x.to_device(new.devices()[0])).result()
    source.thaw()
    new.wait()
    eventually(lambda: old.check_alive(W0), "the worker to come back")
    assert x.to_device(new.devices()[0]).tolist() == [1] * 4


@pytest.mark.thorough
def test_a_new_local_cluster_tells_of_one_that_was_forgotten():
    before = set(base._running)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            cluster = far.LocalCluster(1)
            other = far.LocalCluster(1)
        with pytest.warns(UserWarning, match=f"still running at {cluster.cluster['worker'][0]}") as told:
            cluster = far.LocalCluster(1)
        assert [warning.filename for warning in told] == [__file__]
        other.close()
        with pytest.warns(UserWarning, match="has let go of it") as told:
            other = far.LocalCluster(1)
        assert len(told) == 1
    finally:
        for started in base._running - before:
            started.close()
