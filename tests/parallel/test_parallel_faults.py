"""One component fails, stalls or dies."""

import sys

import numpy as np
import pytest
from support.components import lists
from support.gated_ops import Gate
from support.harness import W0, W1, eventually

import farside as far
from farside.errors import CancelledError, OutOfRangeError, ResourceExhaustedError, UnavailableError

W2 = "/job:worker/replica:0/task:2/device:CPU:0"
COLLECTIVES = [far.all_reduce, lambda x: far.all_reduce(x, "max"), far.all_gather, lambda x: far.broadcast(x, 1)]


def failing_on_second(device, size):
    return far.take(far.ones((2, size), device=device), device.pack([0, 9, 0]), axis=0)


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_failure_before_a_collective_names_its_component(trio, size):
    for collective in COLLECTIVES:
        with pytest.raises(OutOfRangeError) as caught:
            collective(failing_on_second(trio, size)).wait()
        assert (caught.value.op, caught.value.device) == ("take", W1)
        assert caught.value.call_site.startswith(__file__)
        report = far.clear_error()
        assert (report.error.device, report.other_errors) == (W1, [])
        assert lists(far.all_reduce(trio.device_ids)) == [3] * 3


def test_the_other_components_of_a_failed_op_are_good(trio):
    x = failing_on_second(trio, 1)
    far.clear_error()
    first, second, third = trio.unpack(x)
    assert first.tolist() == third.tolist() == [1]
    assert far.debug_info(x).state == far.debug_info(second).state == "failed"
    with pytest.raises(OutOfRangeError):
        x + 1
    assert far.clear_error() is None


def test_a_synchronous_executor_raises_at_the_call_and_keeps_the_target(trio):
    x = far.zeros(2, device=trio)
    with far.Executor(asynchronous=False) as executor:
        with pytest.raises(OutOfRangeError) as caught:
            x[trio.pack([[0], [9], [0]])] = 1
        assert (caught.value.device, executor.error) == (W1, None)
        assert lists(far.all_reduce(x)) == [[0, 0]] * 3


def test_the_report_names_the_replica_that_missed_an_update(trio):
    v = far.Variable(far.zeros(2, device=trio))
    v.scatter_add(trio.pack([[0], [9], [1]]), [1.0])
    report = far.clear_error()
    (replica,) = report.missed_updates
    assert replica.variable is v
    assert replica.device == W1
    assert f"missed updates: {v.name}, replica on {W1}" in str(report)
    assert lists(v) == [[1, 0], [0, 0], [0, 1]]
    assert lists(v.assign(far.broadcast(v))) == [[1, 0]] * 3


def test_all_components_start_before_any_is_waited_for(pair, gate):
    new_gate, device = gate, far.ParallelDevice([W0, W1])
    gate, v = new_gate(), far.Variable(far.zeros(2, device=device))
    x = device.pack([gate(far.ones(2, device=W0)), far.ones(2, device=W1)]) * 2
    total = far.all_reduce(x)
    v.assign_add(total).assign_add(total)
    assert (total.shape, device.unpack(x)[1].tolist()) == ((2,), [2, 2])
    assert far.debug_info(total).state == "pending"
    with pytest.raises(TimeoutError):
        total.wait(timeout=0.01)
    gate.open()
    assert lists(v) == [[8, 8]] * 2

    gate = new_gate()
    with far.Executor() as executor:
        total = far.all_reduce(device.pack([gate(far.ones(2, device=W0)), far.ones(2, device=W1)]))
        v.assign_add(total).assign_add(total)
        gate.wait_until_entered()
        executor.cancel()
        with pytest.raises(CancelledError):
            device.unpack(total)[1].wait(timeout=20)  # while its peer is still held up
        gate.open()
        assert sorted(replica.device for replica in executor.clear_error().missed_updates) == [W0, W1]
        assert lists(far.all_reduce(v)) == [[16, 16]] * 2


def test_a_failure_inside_a_collective(fleet):
    fleet.connect(fleet.worker(), fleet.worker("--memory-limit", 12_000_000))
    device = far.ParallelDevice([W0, W1])
    x = far.ones(1_000_000, device=device)
    line, total = sys._getframe().f_lineno, far.all_reduce(x)
    with pytest.raises(ResourceExhaustedError) as caught:
        total.wait()
    assert (caught.value.op, caught.value.device, caught.value.call_site) == ("all_reduce", W1, f"{__file__}:{line}")
    assert far.clear_error().other_errors == []
    assert lists(far.all_reduce(x[:2])) == [[2, 2]] * 2


@pytest.mark.thorough
def test_a_worker_dies_or_freezes_while_the_others_wait_for_it(fleet, tmp_path):
    workers = fleet.workers(3)
    context, device = fleet.connect(*workers), far.ParallelDevice([W0, W1, W2])
    v, gate = far.Variable(far.ones(100_000, device=device)), Gate(tmp_path)
    parts = device.unpack(v)
    parts[1] = gate(parts[1])
    total = far.all_reduce(device.pack(parts))
    v.assign(total)
    gate.wait_until_entered()
    workers[1].kill()
    for wait in (far.wait, *[part.wait for part in device.unpack(total)]):
        with pytest.raises(UnavailableError, match="task:1") as caught:
            wait(timeout=30)
    report = far.clear_error()
    assert (report.error.device, report.other_errors) == (W1, [])
    assert sorted(replica.device for replica in report.missed_updates) == [W0, W1, W2]

    with pytest.raises(UnavailableError) as caught:
        v.assign_add(1.0)
    assert (caught.value.device, far.clear_error()) == (W1, None)
    first, lost, third = device.unpack(v)
    with pytest.raises(UnavailableError):
        lost.numpy()
    rest = far.ParallelDevice([W0, W2])
    assert lists(far.max(far.all_reduce(rest.pack([first, third])))) == [2, 2]  # no replica took that update

    workers[1].restart()
    eventually(lambda: context.check_alive("/job:worker/task:1"), "the worker to rejoin")
    assert lists(far.all_reduce(device.device_ids)) == [3] * 3

    context.close()
    fleet.connect(*workers[:2], heartbeat_timeout=1)
    device = far.ParallelDevice([W0, W1])
    x = device.pack([np.ones(200_000)] * 2)
    far.all_reduce(x).wait()
    workers[0].freeze()
    with pytest.raises(UnavailableError) as caught:
        far.all_reduce(x).wait(timeout=30)
    report = far.clear_error()
    assert caught.value.device == report.error.device == W0
