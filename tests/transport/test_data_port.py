"""Who gets into the data port, what can be seen of its traffic, and how it is chosen and reported."""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import trustme
from support.harness import DATA_PORT, GRPC, W0, W1, await_transport, choose_transport, eventually, paths

import farside as far
from farside import errors
from farside.transport.grpc.calls import Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.tcp.dial import Obstacle, enter, get_ticket
from farside.transport.terms import Terms, caller_terms
from farside_protos import worker_pb2 as pb
from farside_server import Server
from farside_server.rpc import data_port

MARK = b"a tensor's bytes"
MARKED = np.frombuffer(MARK * (400 << 10), np.uint8)  # 6.25 MiB


@pytest.fixture
def fleet(fleet, monkeypatch):
    choose_transport(monkeypatch, DATA_PORT)
    fleet.transport = DATA_PORT
    return fleet


@contextlib.contextmanager
def tickets(address, tls=None):
    dialer = Dialer(None, tls, heartbeat_timeout=15)
    with contextlib.closing(Channel(dialer, address)) as channel:
        yield lambda: get_ticket(channel.call, address, dialer.terms)


def is_dropped(connection):
    connection.settimeout(20)
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def listening(worker):
    ends = psutil.Process(worker.process.pid).net_connections()
    return {(end.laddr.ip.removeprefix("::ffff:"), end.laddr.port) for end in ends if end.status == "LISTEN"}


def status(worker, *flags):
    command = [sys.executable, "-m", "farside_server", "status", "--cluster", worker.address, "--timeout", "20", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_missing_wrong_or_reused_ticket_and_junk_are_dropped_and_disturb_nobody(fleet):
    worker = fleet.worker()
    link = fleet.link(worker)
    fleet.connect(link)
    link.warm()
    connections = link.data.connections, link.grpc.connections
    with tickets(worker.address) as issue:
        enter(used := issue(), worker.address, Terms()).close()
        wrong = [used, issue(), issue(), issue()]
        wrong[1].knock, wrong[2].secret, wrong[3].secret = os.urandom(16), os.urandom(16), b""
        for ticket in wrong:
            with pytest.raises(Obstacle, match="cannot be used"):
                enter(ticket, worker.address, Terms())
        for junk in (b"", b"x", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 100_000, issue().knock + b"\xf0" * 100):
            with socket.create_connection(("127.0.0.1", used.port)) as connection:
                with contextlib.suppress(ConnectionError):
                    connection.sendall(junk)
                assert is_dropped(connection)
        for method in ("Session", "Deliver", "Put", "Get", "Nonsense"):  # and junk from a caller that was admitted
            with contextlib.closing(enter(issue(), worker.address, Terms())) as pipe:
                pipe.begin(method)
                pipe.send(b"\xff" * 50)
                answer = pipe.receive()
                assert (
                    answer is None or (pb.Chunk if method == "Get" else pb.Receipt).FromString(answer).refusal.message
                )
    before = link.data.carried
    assert np.array_equal(far.asarray(MARKED, device=W0).numpy(), MARKED)
    assert link.data.carried - before > 2 * MARKED.nbytes
    assert (link.data.connections, link.grpc.connections) == connections
    assert "Traceback" not in worker.log.read_text()


def test_hundreds_of_idle_connections_cost_a_bounded_amount(fleet):
    worker = fleet.worker()
    process, (host, port) = psutil.Process(worker.process.pid), worker.data_address.split(":")
    descriptors, threads = process.num_fds(), process.num_threads()
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port))) for _ in range(500)]
        assert all(map(is_dropped, idle[: -data_port.MAX_STRANGERS]))
        assert process.num_fds() <= descriptors + data_port.MAX_STRANGERS + 1
        assert process.num_threads() <= threads + 2  # gRPC's come and go
        fleet.connect(worker)  # which waits until it is on the data port
        assert np.array_equal(far.asarray(MARKED, device=W0).numpy(), MARKED)
        assert all(map(is_dropped, idle))


def test_tickets_expire_and_both_they_and_connections_are_limited(monkeypatch):
    ahead = [0]
    monkeypatch.setattr(data_port, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0]))
    port = data_port.DataPort(data_port.open_listeners(["127.0.0.1"], 0), None, {}, most=2)
    with contextlib.ExitStack() as stack:
        stack.callback(port.close, 20)

        def use(ticket):
            stack.callback(enter(ticket, "127.0.0.1:1", Terms()).close)

        stale, ahead[0] = port.issue(), 11
        with pytest.raises(Obstacle):
            use(stale)
        withdrawn, *valid = (port.issue() for _ in range(data_port.MAX_TICKETS + 1))
        with pytest.raises(Obstacle):
            use(withdrawn)
        use(valid[0])
        use(valid[1])
        with pytest.raises(Obstacle):
            use(valid[2])
        assert "2 data connections already" in port.issue().obstacle


def test_a_caller_sends_nothing_to_a_port_that_cannot_prove_itself(fleet):
    worker = fleet.worker()
    with tickets(worker.address) as issue:
        ticket = issue()
    ticket.answer = os.urandom(16)
    with pytest.raises(Obstacle, match="did not take the ticket"):
        enter(ticket, worker.address, Terms())


@pytest.fixture
def certified(tmp_path):
    """A worker's flags for mutual TLS, and a client's settings."""
    authority, ca, cert = trustme.CA(), tmp_path / "ca.pem", tmp_path / "cert.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1", "127.0.0.2").private_key_and_cert_chain_pem.write_to_path(cert)
    return ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", cert, "--tls-require-client-cert"], far.TLS(ca, cert, cert)


@pytest.mark.parametrize("secure", [False, True])
def test_the_token_never_crosses_and_with_tls_no_tensor_is_in_the_clear(fleet, certified, monkeypatch, secure):
    flags, tls = certified if secure else ([], None)
    monkeypatch.setenv("FARSIDE_TOKEN", token := "the-token-of-this-test")
    links = [fleet.link(worker) for worker in fleet.workers(2, *flags)]
    for link in links:
        link.data.recorded, link.grpc.recorded = [], []
    fleet.connect(*links, tls=tls)
    links[0].warm(), links[1].warm(W0, W1), links[1].warm(target=W1)
    for array in (MARKED[:160], MARKED[:1_000_000], MARKED):
        assert np.array_equal(far.asarray(array, device=W0).to_device(W1).numpy(), array)
    on_data = b"".join(record for link in links for record in link.data.recorded)
    on_grpc = b"".join(record for link in links for record in link.grpc.recorded)
    assert len(on_data) > 3 * MARKED.nbytes
    assert token.encode() not in on_data
    assert (MARK in on_data, MARK in on_grpc and secure, token.encode() in on_grpc) == (not secure, False, not secure)


def test_with_tls_the_data_port_makes_the_same_checks(fleet, certified):
    flags, tls = certified
    worker, roots = fleet.worker(*flags), tls.ca.read_bytes()
    wrong = {
        "clear text": Terms(),
        "no certificate": caller_terms(0, far.TLS(tls.ca), roots),
        "another authority": caller_terms(0, tls, trustme.CA().cert_pem.bytes()),
        "another name": caller_terms(0, far.TLS(tls.ca, tls.cert, tls.key, server_name="other.test"), roots),
    }
    with tickets(worker.address, tls) as issue:
        enter(issue(), worker.address, caller_terms(0, tls, roots)).close()
        for terms in wrong.values():
            with pytest.raises(Obstacle, match="cannot be used"):
                enter(issue(), worker.address, terms)


def test_the_port_is_any_or_the_one_given_or_off(fleet):
    number = int(fleet.free_address().split(":")[1])
    free, fixed, off = fleet.worker(), fleet.worker(FARSIDE_DATA_PORT=str(number)), fleet.worker("--data-port", "off")
    assert [host for host, _ in listening(free)] == ["127.0.0.1"] * 2
    assert ("127.0.0.1", number) in listening(fixed)
    assert listening(off) == {("127.0.0.1", int(off.address.split(":")[1]))}
    with pytest.raises(errors.FarsideError, match=rf"cannot open the data port 127.0.0.1:{number}.*--data-port"):
        Server(listen="127.0.0.1:0", data_port=number).start()


@pytest.mark.parametrize("value", ["on", "-1", "65536"])
def test_a_wrong_setting_is_named(monkeypatch, value):
    with pytest.raises(errors.InvalidArgumentError, match="is not a data port"):
        Server(listen="127.0.0.1:0", data_port=value)
    monkeypatch.setenv("FARSIDE_DATA_PORT", value)
    with pytest.raises(errors.InvalidArgumentError, match=r"FARSIDE_DATA_PORT: .* is not a data port"):
        far.connect("127.0.0.1:1")


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("none", "share memory"),
        ("worker", "the worker has its data port turned off"),
        ("client", "the caller has the data port turned off"),
        ("tunnel", "reached through a proxy or a tunnel"),
        ("refusal", "cannot be used"),
    ],
)
def test_status_and_the_log_give_the_path_and_the_reason(fleet, monkeypatch, caplog, obstacle, reason):
    caplog.set_level(logging.DEBUG, "farside.transport")
    worker = fleet.worker("--log-level", "debug", *["--data-port", "off"] * (obstacle == "worker"))
    if obstacle == "client":
        monkeypatch.setenv("FARSIDE_DATA_PORT", "off")
    target = fleet.proxy(worker, same_port=obstacle == "refusal") if obstacle in ("tunnel", "refusal") else worker
    path, fleet.transport = DATA_PORT if obstacle == "none" else GRPC, None
    context = fleet.connect(target)
    assert np.array_equal(far.asarray(MARKED, device=W0).numpy(), MARKED)
    await_transport(context, [worker.address], path)
    (task,) = json.loads(status(target, "--json"))["tasks"]
    (connection,) = task["connections"]
    assert (task["path"], connection["path"]) == (path, path)
    assert reason in task["path_reason"] and reason in connection["reason"]
    for text in (status(target), caplog.text, worker.log.read_text()):
        assert path in text and reason in text


def test_small_tensors_between_workers_take_the_data_port(fleet):
    links = [fleet.link(worker) for worker in fleet.workers(2)]
    context, x = fleet.connect(*links), far.ones(10_000, dtype=np.uint8, device=W0)

    def crosses():
        before = links[1].data.carried
        x.to_device(W1).wait()
        return links[1].data.carried > before + x.size

    eventually(crosses, "a small tensor on the data port")
    assert paths(context, links[0].worker.address)["/job:worker/replica:0/task:1"].name == DATA_PORT


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.thorough
def test_a_connection_that_loses_only_what_the_client_sends_is_replaced(fleet, certified, secure):
    flags, tls = certified if secure else ([], None)
    link = fleet.link(fleet.worker(*flags))
    fleet.connect(link, tls=tls)
    x = far.ones(2, device=W0)
    x.wait()
    link.data.swallow(replies=False)
    assert (x + 1).numpy(timeout=30).tolist() == [2, 2]
    assert link.grpc.connections > 1
