"""`connect`, `Context.update`, the ServerDef's options and the in-process server."""

import json
import socket
import subprocess
import sys
import threading

import psutil
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.core.wire import protocol
from farside_server import Server


def test_importing_starts_no_thread_and_no_grpc():
    program = (
        "import sys, threading, farside as f; f.ones(2) + 1; print(threading.active_count(), 'grpc' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "False"]


def test_connect_waits_for_a_late_worker(fleet):
    address = fleet.free_address()
    connecting = in_thread(lambda: far.connect(address))
    with Server(listen=address), connecting.result():
        assert float(far.ones((), device=W0)) == 1


def test_connect_names_each_missing_task_and_leaves_nothing(fleet):
    first, second = fleet.free_address(), fleet.free_address()
    with Server(listen="127.0.0.1:0") as server:
        with pytest.raises(errors.UnavailableError) as caught:
            far.connect({"worker": [server.target, first], "ps": [second]}, timeout=1)
        assert f"/job:worker/replica:0/task:1 at {first} (connection refused)" in str(caught.value)
        assert f"/job:ps/replica:0/task:0 at {second}" in str(caught.value)
        assert server.target not in str(caught.value)
        eventually(lambda: not server._worker.sessions(), "the session to be closed")


def test_a_worker_refuses_another_tasks_name_or_protocol(fleet, monkeypatch):
    with Server(far.ServerDef({"ps": ["127.0.0.1:0"]}, "ps", 0)) as server:
        with pytest.raises(errors.InvalidArgumentError, match=r"started as /job:ps/.*not /job:worker/"):
            far.connect(server.target)
        monkeypatch.setattr("farside.runtime.workers.connection.protocol", type("Future", (), {"VERSION": 99}))
        with pytest.raises(errors.FailedPreconditionError, match=f"version {protocol.VERSION} .* version 99"):
            far.connect({"ps": [server.target]})


def test_one_worker_under_two_addresses_is_refused(fleet):
    with Server(listen="127.0.0.1:0") as server:
        server.address = server.target
        with pytest.raises(errors.InvalidArgumentError, match="one worker"):
            fleet.connect(server, fleet.proxy(server))


def test_a_job_may_be_called_localhost(fleet):
    with Server(listen="127.0.0.1:0") as server, far.connect({"localhost": [server.target]}) as context:
        with far.device("/job:localhost/task:0"):
            assert float(far.ones(()) + 1) == 2
        assert context.worker_status("/job:localhost").ops_executed == 2


def test_the_options_of_a_server_def_are_honoured(fleet, gate):
    cluster = {"worker": [fleet.free_address(), fleet.free_address()]}
    config = {"deviceCount": {"CPU": 2}, "allowSoftPlacement": True, "logDevicePlacement": True}
    definition = {
        "cluster": {"job": [{"name": "worker", "tasks": dict(enumerate(cluster["worker"]))}]},
        "jobName": "worker",
        "defaultSessionConfig": {**config, "operationTimeoutInMs": "1000"},
        "clusterDeviceFilters": {"jobs": [{"name": "worker", "tasks": {"0": {"deviceFilters": ["/job:ps"]}}}]},
    }
    workers = []
    for index in range(2):
        path = fleet.folder / f"{index}.json"
        path.write_text(json.dumps({**definition, "taskIndex": index}))
        workers.append(fleet.worker("--server-def", path))
    context = fleet.connect(*workers)
    assert len(context.devices()) == 4
    with far.device("/job:worker/task:1/gpu:0"):
        x = far.tanh(far.ones(2))
    assert str(x.device) == W1
    with pytest.raises(errors.FailedPreconditionError, match="device filters"):
        x.to_device(W0)
    slow = gate()
    with pytest.raises(errors.DeadlineExceededError, match="1 s"):
        slow(x).numpy()
    slow.open()
    assert f"tanh on {W1}" in workers[1].log.read_text()


def test_update_adds_removes_and_moves_tasks(fleet, gate):
    first, second, third = fleet.workers(3)
    context = fleet.connect(first, second)
    slow = gate()
    pending, doomed = slow(far.ones(2, device=W0)), far.ones(2, device=W1)
    doomed.wait()

    with pytest.raises(errors.UnavailableError):
        context.update([first.address, fleet.free_address(), third.address], timeout=0.3)
    assert len(context.devices()) == 2
    assert doomed.tolist() == [1, 1]

    context.update({"worker": [fleet.proxy(first).address], "ps": [third.address]})
    slow.open()
    assert (pending.to_device("/job:ps") + 1).tolist() == [2, 2]
    with pytest.raises(errors.UnavailableError, match="removed"):
        doomed.numpy()
    with pytest.raises(errors.InvalidArgumentError, match="no device"):
        far.ones(1, device=W1)

    context.update([first.address, second.address])
    assert (pending.to_device(W1) + 1).tolist() == [2, 2]
    assert context.worker_status(W1).live_tensors == 0
    with pytest.raises(errors.UnavailableError, match="removed"):
        doomed + 1


def test_twenty_starts_and_stops_leave_no_thread_or_descriptor(fleet):
    address = fleet.free_address()

    def cycle():
        server = Server(listen=address).start()
        with far.connect(address):
            assert far.ones(100_000, device=W0).numpy().sum() == 100_000
            server.stop()
        assert server.join(0)

    def usage():
        return threading.active_count(), psutil.Process().num_fds()

    threads = threading.active_count()
    cycle()  # gRPC keeps a few descriptors for the life of the process
    eventually(lambda: threading.active_count() <= threads, "the first cycle's threads to end")
    descriptors = usage()[1]
    for _ in range(20):
        cycle()
    eventually(lambda: usage()[0] <= threads and usage()[1] <= descriptors, lambda: f"{usage()} to go down")


def test_a_port_in_use_is_refused(fleet):
    with Server(listen="127.0.0.1:0") as server, pytest.raises(errors.UnavailableError, match="port is in use"):
        Server(listen=server.target).start()


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_names_and_ipv6(fleet, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        if host == "[::1]":
            pytest.skip("this machine has no IPv6 loopback")
    with Server(listen=f"{host}:0") as server, far.connect(f"grpc://{server.target}"):
        assert float(far.ones((), device=W0)) == 1


def test_a_worker_that_is_down_can_be_found_at_a_new_address(fleet):
    worker = fleet.worker()
    proxy = fleet.proxy(worker)
    context = fleet.connect(proxy)
    x = far.ones(2, device=W0)
    x.wait()
    proxy.close()
    assert not context.check_alive(W0)
    context.update([worker.address])
    assert (x + 1).tolist() == [2, 2]


def test_a_device_that_a_restart_took_away_is_refused_at_the_call(fleet):
    with Server(listen="127.0.0.1:0", devices=2) as server:
        context = far.connect(server.target)
        gone = context.devices()[1]
    with context, Server(listen=server.target):
        eventually(lambda: len(context.devices()) == 1 and context.check_alive(W0), "the worker to rejoin")
        with pytest.raises(errors.UnavailableError, match="without this device"):
            far.ones(2, device=gone)
        assert far.ones(2, device=W0).tolist() == [1, 1]


def test_too_many_queues_are_refused_at_the_call(context, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_QUEUES", 1)
    x = far.ones(2, device=W0)
    with far.Executor(), pytest.raises(errors.ResourceExhaustedError, match="share an Executor"):
        x + 1
    assert (x + 1).tolist() == [2, 2]


def test_a_tiny_op_is_reported_at_once_while_another_queue_is_busy(fleet, gate, monkeypatch):
    monkeypatch.setattr("farside_server.sessions.stream._TICK", 3600)
    monkeypatch.setattr("farside_server.sessions.stream._DOZE_AFTER", 3600)
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target, device=W0):
        slow = gate()
        slow(far.ones(2))
        slow.wait_until_entered()
        try:
            with far.Executor():
                x = far.ones(2)
                for _ in range(4):
                    x = x + x
                    far.wait(timeout=10)
        finally:
            slow.open()
        assert x.tolist() == [16, 16]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_reader_that_fails_breaks_its_stream_which_is_then_resumed(fleet, monkeypatch):
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target, device=W0):
        (session,) = server._worker.sessions()
        monkeypatch.setattr(session, "take_in", lambda data: monkeypatch.undo() or 1 / 0)
        assert far.ones(2).numpy(timeout=20).tolist() == [1, 1]
