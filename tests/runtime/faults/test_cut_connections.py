"""Connections that break, stall or cannot be made."""

import itertools
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.harness import GRPC, ONE_HOST, W0, W1, await_transport, bytes_received, eventually, in_thread

import farside as far
from farside import errors
from farside.core.traffic import TrafficMeter
from farside.transport.faults import Broken, Fault
from farside.transport.tcp import dial
from farside.transport.transfer import Transfer


@pytest.fixture
def eager(monkeypatch):
    """The client goes back to the data port at once, however often it is cut."""
    monkeypatch.setattr(dial, "_AFTER_CUT", dial.Pauses(0.001, 0.001))


def test_increments_are_exact_though_the_connection_is_cut_again_and_again(fleet, eager):
    link = fleet.link(fleet.worker())
    context, proxy = fleet.connect(link), link.messages
    counter, total = far.Variable(far.zeros((), dtype=far.int64, device=W0)), far.zeros(2, device=W0)
    context.wait()
    executed, count = context.worker_status(W0).ops_executed, 0
    proxy.cut_every = 9000
    while proxy.cuts < 20:
        for step in range(40):
            counter.assign_add(1)
            total = total + 1
            if fleet.transport == ONE_HOST and step == count % 39:  # where the proxy has no bytes to count
                proxy.cut()
        count += 40
        assert total.tolist() == [count, count]
    assert context.worker_status(W0).ops_executed == executed + 2 * count
    assert int(counter) == count


def test_cuts_while_the_client_runs_ahead_lose_nothing(fleet, eager):
    link = fleet.link(fleet.worker())
    context = fleet.connect(link)
    x = far.zeros(2, device=W0)
    for step in range(20_000):
        x = x + 1
        if step % 2000 == 0:
            link.messages.cut()
        elif step % 2000 == 1000:
            await_transport(context, [link.worker.address], fleet.transport)
    assert x.tolist() == [20_000, 20_000]
    assert link.messages.connections > 10


def test_large_transfers_resume_where_they_were_cut(fleet, eager):
    links = [fleet.link(worker) for worker in fleet.workers(2)]
    context, addresses = fleet.connect(*links), [link.worker.address for link in links]
    array = np.random.default_rng(0).integers(0, 256, links[0].largest, dtype=np.uint8)
    for link in links:
        link.tensors.cut_every = array.nbytes * 5 // 24

    def resumes(link, warm, transfer):
        """After a data connection is cut, gRPC may carry all the rest. So it takes several transfers to see as many."""
        cuts = 0
        while cuts < 4:
            warm()
            before, received = link.tensors.cuts, bytes_received(context, addresses)
            result = transfer()
            assert link.tensors.cuts - before >= (4 if fleet.transport == GRPC else 1)
            assert array.nbytes <= bytes_received(context, addresses) - received < array.nbytes + 100_000
            assert np.array_equal(result if isinstance(result, np.ndarray) else result.numpy(), array)
            cuts += link.tensors.cuts - before
        return result

    def arrived(x):
        x.wait()
        return x

    first, second = links
    x = resumes(first, first.warm, lambda: arrived(far.asarray(array, device=W0)))
    y = resumes(second, lambda: second.warm(W0, W1), lambda: arrived(x.to_device(W1)))
    resumes(second, lambda: second.warm(target=W1), y.numpy)


def test_a_transfer_goes_on_while_more_arrives_though_no_more_is_sent():
    transfer = Transfer(lambda: None, TrafficMeter(), patience=1e-9)

    def attempt(channel):
        transfer.sent, transfer.moved = 100, min(transfer.moved + 10, 50)
        raise Broken(Fault.OTHER, "cut")

    with pytest.raises(Broken):
        transfer._persist(attempt)
    assert transfer.moved == 50


def test_a_connection_that_swallows_everything_is_replaced(fleet):
    link = fleet.link(fleet.worker())
    fleet.connect(link, heartbeat_timeout=2)
    x = far.ones(2, device=W0)
    x.wait()
    link.messages.swallow()
    assert (x + 1).tolist() == [2, 2]
    eventually(lambda: link.grpc.connections > 1, "a new stream")
    assert (x + 2).tolist() == [3, 3]


@pytest.mark.parametrize("size", [2, 200_000])
def test_workers_that_cannot_reach_each_other_are_both_named(fleet, size):
    workers = fleet.workers(2)
    context = fleet.connect(*workers, heartbeat_timeout=1)
    wall = fleet.link(workers[1])
    context._state.roster.workers[1].peer_address = wall.address
    wall.warm(W0, W1)
    wall.go_down()
    x = far.ones(size, device=W0)
    copies = [x.to_device(W1) for _ in range(20)]
    with pytest.raises(errors.UnavailableError, match=f"task:0 cannot send to .*task:1 at {wall.address}"):
        copies[0].numpy()
    far.clear_error()
    wall.come_back()
    assert float(x.to_device(W1)[0]) == 1


def test_no_traffic_goes_to_an_http_proxy(fleet):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}"
        env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), url) | {"no_proxy": "", "no_grpc_proxy": ""}
        addresses = [worker.address for worker in fleet.workers(2, **env)]
        program = f"""
import os
os.environ.update({env})
import farside as far
far.connect({addresses}, timeout=10)
print(far.ones(200_000, device="/task:0").to_device("/task:1").numpy().sum())
"""
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == "200000.0\n"
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@pytest.mark.timeout(240)  # about 500 threads, which share the cores with whatever else runs
@pytest.mark.thorough
def test_32_clients_copy_both_ways_while_health_checks_answer(fleet):
    """They go on until the checks are answered, so it is their order that is tested, and not the machine's speed."""
    workers = fleet.workers(2)
    contexts = [fleet.connect(*workers, timeout=None) for _ in range(32)]
    under_way, answered = threading.Barrier(33), threading.Event()

    def copy(number):
        first, second = contexts[number].devices()
        tensors = [far.full(size, number, device=device) for size in (3, 100_000) for device in (first, second)]
        for rounds in itertools.count(1):
            tensors = [x.to_device(second if x.device is first else first) + 1 for x in tensors]
            if rounds == 2:
                under_way.wait()
            elif rounds > 3:
                tensors[-1].wait()
            if rounds >= 4 and answered.is_set():
                return {int(value) - rounds for x in tensors for value in np.unique(x.numpy())}

    clients = [in_thread(lambda number=number: copy(number)) for number in range(32)]
    try:
        under_way.wait()
        with grpc.insecure_channel(workers[0].address, [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            for _ in range(3):
                assert check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    finally:
        answered.set()
    assert [client.result(timeout=200) for client in clients] == [{number} for number in range(32)]


def test_a_transfer_that_has_outlasted_the_heartbeat_timeout_still_resumes(fleet, monkeypatch):
    link = fleet.link(fleet.worker())
    fleet.connect(link, heartbeat_timeout=10)
    link.warm()
    proxy, array, ahead = link.tensors, np.arange(link.largest // 8), [0]
    monkeypatch.setattr(
        "farside.transport.transfer.time",
        SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0], sleep=time.sleep),
    )
    proxy.stall_at = proxy.carried + array.nbytes // 4
    upload = in_thread(lambda: far.asarray(array, device=W0))
    eventually(lambda: not proxy.flowing.is_set(), "the transfer to be under way")
    ahead[0] = 3600
    proxy.cut()
    proxy.flowing.set()
    assert np.array_equal(upload.result().numpy(), array)


@pytest.mark.parametrize("obstacle", ["cut", "busy"])
def test_close_frees_the_session_despite_an_obstacle(fleet, obstacle):
    worker = fleet.worker()
    link, observer = fleet.link(worker), fleet.connect(worker)
    context = fleet.connect(link)
    x = far.ones(2, device=W0)
    x.wait()
    if obstacle == "cut":
        link.messages.cut()
    else:
        far.execute("test.hold_gil", far.ones(1, device=observer.devices()[0]), seconds=1.6)
        eventually(lambda: not context.check_alive(W0, timeout=0.2), "the kernel to take the GIL")
    context.close()
    eventually(lambda: observer.worker_status(W0).live_tensors == 0, "the session to be freed")
