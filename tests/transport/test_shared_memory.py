"""The one-host paths, shared memory for large tensors and a socket for the session, and their faults.

A proxy on another loopback address with the worker's own port counts as a direct connection, so it carries the stream
of a shared-memory transfer and can cut or stall it.
"""

import logging
import os
import select
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.transport.local import ring, shortcut
from farside_protos import worker_pb2 as pb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

MIB = 1 << 20
DATA = np.random.default_rng(0).integers(0, 256, 64 * MIB + 3, dtype=np.uint8)


def rings(worker):
    links = Path(f"/proc/{worker.process.pid}/fd").iterdir()
    return [link for link in links if "memfd:farside" in os.path.realpath(link)]


@pytest.mark.parametrize("path", ["shared", "switched off", "cannot attach", "another port"])
def test_each_path_is_exact_and_counted(fleet, monkeypatch, caplog, path):
    caplog.set_level(logging.DEBUG, "farside.transfer")
    if path == "switched off":
        monkeypatch.setenv("FARSIDE_SHARED_MEMORY", "0")
    if path == "cannot attach":
        monkeypatch.setattr(ring.Ring, "attach", lambda offer: None)
    proxies = [fleet.proxy(worker, same_port=path != "another port") for worker in fleet.workers(2)]
    context, data = fleet.connect(*proxies), DATA[: 20 * MIB + 3]
    assert np.array_equal(far.asarray(data, device=W0).to_device(W1).numpy(), data)
    assert caplog.text.count("through shared memory" if path == "shared" else "through gRPC") == 2
    crossings = {"shared": 0, "cannot attach": 2}.get(path, 3)
    assert sum(proxy.carried for proxy in proxies) // data.nbytes == crossings
    traffic = context.traffic()
    for count in (traffic.bytes_sent, traffic.bytes_received, context.worker_status(W0).peer_bytes_sent):
        assert data.nbytes <= count < data.nbytes + 10_000


@pytest.mark.parametrize("broken", ["stream", "line"])
def test_a_cut_transfer_resumes_in_a_new_ring(fleet, monkeypatch, broken):
    proxy = fleet.proxy(fleet.worker(), same_port=True)
    fleet.connect(proxy)
    offers, lines, copies = [], [], iter(range(1000))
    enter, copy = ring.Passage.enter, np.copyto

    def note(offer):
        passage = enter(offer)
        offers.append(offer.nonce)
        lines.append(passage.line)
        return passage

    def copy_and_cut(target, source):
        copy(target, source)
        if next(copies) % 11 == 10:
            proxy.cut() if broken == "stream" else lines[-1].stop()
            ended = select.poll()
            ended.register(lines[-1]._socket, select.POLLRDHUP)
            assert ended.poll(10_000)

    monkeypatch.setattr(ring.Passage, "enter", note)
    monkeypatch.setattr(np, "copyto", copy_and_cut)
    assert np.array_equal(far.asarray(DATA, device=W0).numpy(), DATA)
    assert len(set(offers)) >= 5


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("direction", ["upload", "download"])
@pytest.mark.thorough
def test_a_transfer_ends_when_the_worker_is_lost_and_leaves_nothing(fleet, monkeypatch, direction, fault):
    names = set(os.listdir("/dev/shm"))
    worker = fleet.worker()
    context = fleet.connect(worker, heartbeat_timeout=1)
    x = far.asarray(DATA, device=W0)
    x.wait()
    faults, copy = [getattr(worker, fault)], np.copyto
    monkeypatch.setattr(np, "copyto", lambda *arrays: (copy(*arrays), faults and faults.pop()()))
    with pytest.raises(errors.UnavailableError, match="task:0"):
        in_thread(x.numpy if direction == "download" else lambda: far.asarray(DATA, device=W0)).result()
    worker.kill()
    context.close()
    assert not [name for name in set(os.listdir("/dev/shm")) - names if "farside" in name]
    maps = Path("/proc/self/maps")
    eventually(lambda: "memfd:farside" not in maps.read_text(), "the client to unmap the ring")


def test_rings_are_private_and_freed_when_idle(fleet):
    worker = fleet.worker()
    fleet.connect(worker)
    far.asarray(DATA[: 8 * MIB], device=W0).numpy()
    assert [link.stat().st_mode & 0o777 for link in rings(worker)][:1] == [0o600]
    eventually(lambda: not rings(worker), "the idle ring to be freed")
    assert "memfd:farside" not in Path("/proc/self/maps").read_text()


def test_an_offer_of_anything_but_a_ring_is_declined(tmp_path):
    path = tmp_path / "precious"
    path.write_bytes(bytes(ring.CELLS * ring.CELL_BYTES))
    with path.open("r+b") as file:
        assert ring.Ring.attach(pb.Ring(pid=os.getpid(), descriptor=file.fileno(), nonce=b"x")) is None


@pytest.mark.parametrize("path", ["socket", "cannot dial", "another user"])
def test_the_session_takes_the_socket_only_if_it_can(fleet, monkeypatch, path):
    if path == "cannot dial":
        monkeypatch.setattr(shortcut, "_address", lambda nonce: "\0farside-nowhere")
    if path == "another user":
        monkeypatch.setattr(shortcut, "_is_own_user", lambda connection: False)
    proxy = fleet.proxy(fleet.worker(), same_port=True)
    context, data = fleet.connect(proxy), DATA[:200_000]
    assert np.array_equal(far.asarray(data, device=W0).numpy(), data)
    assert proxy.carried // data.nbytes == (0 if path == "socket" else 2)
    assert min(context.traffic().bytes_sent, context.traffic().bytes_received) >= data.nbytes


def test_a_session_on_the_socket_resumes_when_either_connection_breaks(fleet):
    worker = fleet.worker()
    proxy = fleet.proxy(worker, same_port=True)
    context = fleet.connect(proxy)
    (connection,) = context._state.membership._connections.values()
    total = far.zeros(1000, device=W0)
    for round_number in range(1, 21):
        for _ in range(50):
            total = total + np.ones(1000)
        if round_number % 2:
            proxy.cut()
        elif (stream := connection._stream) and stream._shortcut:
            stream._shortcut.stop()
        assert int(total[0]) == 50 * round_number
    assert proxy.connections > 10
    sockets = psutil.Process(worker.process.pid).net_connections
    eventually(lambda: sum("farside" in end.laddr for end in sockets("unix")) == 1, "the old sockets to close")
