"""Tokens, TLS, and the limits that keep a worker alive."""

import socket

import grpc
import numpy as np
import psutil
import pytest
import trustme
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.transport.grpc.options import channel_options, server_options
from farside_server import Server

TOKEN = "correct horse ✓"
MIB = 1 << 20


def round_trip():
    """Uses every kind of call, between the workers too."""
    for size in (3, 700_000):
        assert far.asarray(np.ones(size), device=W0).to_device(W1).numpy().sum() == size


def test_every_call_needs_the_token_and_it_is_never_shown(fleet):
    workers = fleet.workers(2, "--log-level", "debug", FARSIDE_TOKEN=TOKEN)
    for token, problem in ((None, "needs a token"), ("wrong", "token is wrong")):
        with pytest.raises(errors.UnauthenticatedError, match=problem):
            fleet.connect(*workers, token=token)
    with grpc.insecure_channel(workers[0].address, channel_options(10)) as channel:
        calls = [
            lambda: next(channel.stream_stream("/farside.Worker/Session")(iter([b""]))),
            lambda: next(channel.stream_stream("/farside.Worker/Put")(iter([b""]))),
            lambda: next(channel.stream_stream("/farside.Worker/Get")(iter([b""]))),
            lambda: next(channel.stream_stream("/farside.Worker/Admit")(iter([b""]))),
            lambda: channel.unary_unary("/farside.Worker/Deliver")(b""),
        ]
        for call in calls:
            with pytest.raises(grpc.RpcError) as caught:
                call()
            assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
    context = fleet.connect(*workers, token=TOKEN)
    round_trip()
    assert "horse" not in repr(context) + "".join(worker.log.read_text() for worker in workers)


def test_a_local_cluster_has_a_token_that_is_on_no_command_line(cluster):
    with pytest.raises(errors.UnauthenticatedError):
        far.connect(cluster.cluster)
    assert not any(cluster.token in " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True))


def test_beyond_loopback_a_worker_needs_a_token():
    with pytest.raises(errors.PermissionDeniedError, match="--insecure"):
        Server(listen="0.0.0.0:0").start()


def test_a_worker_binds_only_its_address(fleet):
    with Server(listen="127.0.0.2:0") as server, pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(server.target.rpartition(":")[2])))


@pytest.fixture
def pems(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    paths = {name: tmp_path / f"{name}.pem" for name in ("ca", "cert", "key", "stranger")}
    authority.cert_pem.write_to_path(paths["ca"])
    certificate.cert_chain_pems[0].write_to_path(paths["cert"])
    certificate.private_key_pem.write_to_path(paths["key"])
    trustme.CA().cert_pem.write_to_path(paths["stranger"])
    return paths


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(fleet, pems, mutual):
    flags = [word for name in ("ca", "cert", "key") for word in (f"--tls-{name}", pems[name])]
    workers = fleet.workers(2, *flags, *["--tls-require-client-cert"] * mutual)
    anonymous, identified = far.TLS(pems["ca"]), far.TLS(pems["ca"], pems["cert"], pems["key"])
    for tls in (far.TLS(pems["stranger"]), far.TLS(pems["ca"], pems["cert"], pems["key"], server_name="other.test")):
        with pytest.raises(errors.UnauthenticatedError, match="not trusted"):
            fleet.connect(*workers, tls=tls)
    for tls in [None] + [anonymous] * mutual:
        with pytest.raises(errors.UnavailableError, match="TLS"):
            fleet.connect(*workers, tls=tls, timeout=0.5)
    fleet.connect(*workers, tls=identified if mutual else anonymous)
    round_trip()


def test_bad_tls_files_are_named(pems):
    with pytest.raises(errors.InvalidArgumentError, match=r"key\.pem holds no PEM certificate"):
        far.connect("127.0.0.1:1", tls=far.TLS(pems["key"]))
    with pytest.raises(errors.InvalidArgumentError, match=r"stranger\.pem and .*key\.pem"):
        Server(listen="127.0.0.1:0", tls=far.TLS(cert=pems["stranger"], key=pems["key"]))


def test_the_memory_limit_refuses_before_allocating(fleet):
    small, large = fleet.worker("--memory-limit", "32MiB"), fleet.worker()
    context = fleet.connect(small, large, asynchronous=False)
    idle = small.resident()
    kept = far.ones(20 * MIB, dtype=far.uint8, device=W0)
    attempts = [
        lambda: far.zeros((1 << 20, 1 << 20), device=W0),
        lambda: kept + 1,
        lambda: far.asarray(np.ones(20 * MIB, np.uint8), device=W0),
        lambda: far.ones(20 * MIB, dtype=far.uint8, device=W1).to_device(W0),
        lambda: [far.ones(4000, device=W0) for _ in range(1000)],
    ]
    for attempt in attempts:
        with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
            attempt()
    assert small.resident() < idle + 64 * MIB
    assert far.reshape(kept, (2, -1)).shape == (2, 10 * MIB)  # a view takes nothing
    kept += 1  # nor does an op that reuses its buffer
    kept = None
    for _ in range(5):
        far.ones(30 * MIB, dtype=far.uint8, device=W0)
    assert context.worker_status(W0).memory_limit == 32 * MIB


def test_clients_past_the_limit_are_refused_at_once(fleet):
    with Server(listen="127.0.0.1:0", max_clients=2) as server, far.connect(server.target):
        with far.connect(server.target), pytest.raises(errors.ResourceExhaustedError, match="--max-clients"):
            far.connect(server.target, timeout=None)
        far.connect(server.target).close()


def test_a_rank_past_the_limit_is_refused(context):
    with pytest.raises(errors.InvalidArgumentError, match="64 dimensions"):
        far.ones((1,) * 65, device=W0)


def test_an_oversized_message_is_refused_and_the_worker_lives(fleet):
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target):
        with grpc.insecure_channel(server.target, channel_options(10)) as channel:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary("/farside.Worker/Deliver")(bytes(33 * MIB))
            assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert float(far.ones((), device=W0)) == 1


def test_a_long_error_text_is_cut_to_fit(pair):
    bad = far.execute("test.fail", far.ones(1, device=W0), message="x" * MIB)
    with pytest.raises(errors.OutOfRangeError) as caught:
        bad.to_device(W1).numpy()
    assert 1000 < len(str(caught.value)) < 10_000


def test_frequent_pings_are_not_punished(fleet):
    link = fleet.link(fleet.worker())
    fleet.connect(link, heartbeat_timeout=0.4)
    before = link.grpc.carried
    eventually(lambda: link.grpc.carried > before + 3 * 34, "three pings and their answers")
    assert link.grpc.connections == link.messages.connections == 1


def test_the_memory_limit_holds_for_sizes_that_only_the_worker_can_know(fleet):
    context = fleet.connect(fleet.worker("--memory-limit", "32MiB"), device=W0, asynchronous=False)
    matrix = far.ones((3000, 4000), dtype=far.bool)
    attempts = [
        lambda: [far.reshape(matrix.T, (-1,)) for _ in range(4)],
        lambda: far.repeat(far.ones(1), far.asarray([1 << 40])),
        lambda: far.nonzero(matrix),
        lambda: [matrix[matrix] for _ in range(4)],
    ]
    for attempt in attempts:
        with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
            attempt()
        assert context.worker_status(W0).live_bytes <= 32 * MIB


def test_uploads_wait_for_a_slow_worker_instead_of_filling_it(fleet, gate):
    fleet.connect(fleet.worker("--memory-limit", "32MiB"))
    slow, executor, batch = gate(), far.Executor(), np.ones(6 * MIB, np.uint8)

    def stream():
        with executor:
            total = slow(far.zeros((), device=W0))
            for _ in range(10):
                total = total + far.max(far.asarray(batch, device=W0))
            return float(total)

    streaming = in_thread(stream)
    eventually(lambda: executor._state.sequencer.signal._waiters, "issuing to block")
    slow.open()
    assert streaming.result() == 10


def test_tls_with_one_certificate_for_every_worker(fleet, pems):
    authority = trustme.CA()
    certificate = authority.issue_cert("farside.test")
    authority.cert_pem.write_to_path(pems["ca"])
    certificate.private_key_and_cert_chain_pem.write_to_path(pems["cert"])
    flags = ["--tls-ca", pems["ca"], "--tls-cert", pems["cert"], "--tls-key", pems["cert"]]
    workers = fleet.workers(2, *flags, "--tls-server-name", "farside.test")
    fleet.connect(*workers, tls=far.TLS(pems["ca"], server_name="farside.test"))
    round_trip()


def test_a_call_may_wait_for_a_busy_worker_far_longer_than_grpcs_default():
    assert dict(server_options())["grpc.server_max_unrequested_time_in_server"] >= 86400
