"""Workers that are killed, frozen, busy or stopped."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.workers.status import State
from farside.runtime.workers.worker import RemoteWorker
from farside_server import Server


def state(tensor):
    return far.debug_info(tensor).state


@pytest.mark.parametrize("doing", ["idle", "computing", "sending", "receiving"])
def test_a_killed_worker_is_noticed_within_a_second_and_rejoins(fleet, gate, doing):
    survivor, victim = fleet.workers(2)
    context = fleet.connect(survivor, victim)
    kept, lost = far.arange(2_000_000.0, device=W0), far.arange(2_000_000.0, device=W1)
    context.wait()
    pending = None
    if doing == "computing":
        slow = gate()
        pending = slow(lost).to_device(W0)
        slow.wait_until_entered()
    elif doing != "idle":
        # The workers reach each other through a proxy that stalls in the middle of the tensor.
        source, target, receiver = (lost, W0, 0) if doing == "sending" else (kept, W1, 1)
        link = fleet.link((survivor, victim)[receiver])
        context._state.roster.workers[receiver].peer_address = link.address
        link.warm(source.device, target)
        proxy, part = link.tensors, source[: min(source.size, link.largest // 8)]
        context.wait()
        proxy.stall_at = proxy.carried + 4_000_000
        pending = part.to_device(target)
        eventually(lambda: not proxy.flowing.is_set(), "the transfer to be under way")
    waits = [] if pending is None else [in_thread(pending.numpy), in_thread(pending.wait)]

    victim.kill()
    killed = time.monotonic()
    eventually(lambda: state(lost) == "lost", "the death to be noticed")
    assert time.monotonic() - killed < 1
    for wait in waits:
        with pytest.raises(errors.UnavailableError, match=f"task:1 at {victim.address}.*gone"):
            wait.result()
    report = far.clear_error()
    if doing == "sending":
        assert "task:0" in report.error.message
    if doing == "computing":
        assert [(op.op, op.device) for op in report.unknown_ops] == [("test.gate", W1)]
    assert (report is None) == (doing == "idle")
    assert not context.check_alive(W1)
    with pytest.raises(errors.UnavailableError):
        far.ones(1, device=W1)
    assert far.clear_error() is None
    assert float(kept[-1]) == 1_999_999

    victim.restart()
    eventually(lambda: context.check_alive(W1), "the worker to rejoin")
    context._state.roster.workers[0].peer_address, context._state.roster.workers[1].peer_address = (
        survivor.address,
        victim.address,
    )
    with pytest.raises(errors.UnavailableError, match="restarted"):
        lost + 1
    assert float((kept.to_device(W1) + 1).to_device(W0)[-1]) == 2_000_000


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_transfer_with_the_client_ends_when_the_worker_is_killed(fleet, direction):
    worker = fleet.worker()
    link = fleet.link(worker)
    fleet.connect(link)
    link.warm()
    proxy, x = link.tensors, far.ones(link.largest // 8, device=W0)
    x.wait()
    proxy.stall_at = proxy.carried + 4_000_000
    transfer = in_thread(x.numpy if direction == "download" else lambda: far.asarray(np.ones(x.size), device=W0))
    eventually(lambda: not proxy.flowing.is_set(), "the transfer to be under way")
    worker.kill()
    link.close()
    with pytest.raises(errors.UnavailableError, match="gone"):
        transfer.result()


def test_a_frozen_worker_is_noticed_and_keeps_its_tensors(fleet):
    healthy, frozen = fleet.workers(2)
    context = fleet.connect(healthy, frozen, heartbeat_timeout=1.5)
    x = far.arange(3, device=W1)
    x.wait()
    frozen.freeze()
    began = time.monotonic()
    pending = x + np.zeros((100_000, 3), int)  # more than a socket holds, so the sender is stuck too
    copy = x.to_device(W0)
    with pytest.raises(errors.UnavailableError, match=r"silent for 1\.5 s"):
        far.wait()
    assert 1.2 < time.monotonic() - began < 4
    assert [op.op for op in far.clear_error().unknown_ops] == ["add"]
    assert (state(x), state(pending)) == ("lost", "lost")
    assert state(copy) in ("failed", "discarded")

    frozen.thaw()
    eventually(lambda: context.check_alive(W1), "the worker to rejoin")
    assert (x + 2).to_device(W0).tolist() == [2, 3, 4]
    with pytest.raises(errors.UnavailableError):
        pending.numpy()
    del pending, copy
    eventually(lambda: context.worker_status(W1).live_tensors == 1, "the unknown op's output to be freed")


def test_ops_that_the_client_gave_up_on_do_not_run_after_a_rejoin(fleet):
    link = fleet.link(fleet.worker())
    context = fleet.connect(link, heartbeat_timeout=0.5)
    x = far.zeros(2, device=W0)
    x.wait()
    executed = context.worker_status(W0).ops_executed
    link.go_down()
    abandoned = [x + 1, x + 2]
    assert len(far.clear_error().unknown_ops) == len(abandoned)
    link.come_back()
    eventually(lambda: context.check_alive(W0), "the worker to rejoin")
    assert (x + 3).tolist() == [3, 3]
    assert context.worker_status(W0).ops_executed == executed + 1


def test_a_kernel_that_holds_the_gil_is_not_a_death(fleet):
    link = fleet.link(fleet.worker())
    context = fleet.connect(link, heartbeat_timeout=1)
    x = far.execute("test.hold_gil", far.ones(2, device=W0), seconds=3.5)
    eventually(lambda: not context.check_alive(W0, timeout=0.2), "the kernel to take the GIL")
    link.messages.cut()  # nor is it when the stream has to be resumed meanwhile
    assert context.check_alive(W0)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("size", [2, 1 << 20])
def test_sigterm_drains_tells_the_client_and_exits_zero(fleet, gate, size):
    worker = fleet.worker()
    context = fleet.connect(worker)
    slow = gate()
    x = far.ones(size, device=W0)
    result = slow(x) + 1
    reading = in_thread(result.numpy)
    slow.wait_until_entered()
    remote = context._state.roster.workers[0]
    eventually(lambda: remote._requests, "the fetch to be made")
    worker.process.send_signal(signal.SIGTERM)
    eventually(lambda: remote.status.state is State.DRAINING, "the notice")
    with pytest.raises(errors.UnavailableError, match="shutting down"):
        x + x
    slow.open()
    assert reading.result().sum() == 2 * size
    assert worker.process.wait(20) == 0
    assert far.clear_error() is None
    assert not context.check_alive(W0)


def test_a_worker_that_is_stopping_waits_until_a_download_has_arrived(transport, monkeypatch):
    monkeypatch.setattr("farside_server.sessions.session._GET_SECONDS", 0)
    download, stopping = RemoteWorker.download, []
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target) as context:
        (session,) = server._worker.sessions()

        def late(remote, *arguments):
            stopping.append(in_thread(lambda: server.stop(30)))
            eventually(lambda: remote.status.state is State.DRAINING, "the notice")
            context.worker_status(W0)  # which would confirm the notice
            assert not session.drained
            return download(remote, *arguments)

        monkeypatch.setattr(RemoteWorker, "download", late)
        assert far.ones(1 << 20, device=W0).numpy().all()
        stopping[0].result()
    assert session.replies.outbox.confirmed >= session.replies.drain_notice


def test_sigterm_gives_up_on_work_after_the_drain_timeout(fleet, gate):
    worker = fleet.worker("--drain-timeout", 0.2)
    fleet.connect(worker)
    slow = gate()
    stuck = slow(far.ones(2, device=W0))
    slow.wait_until_entered()
    worker.process.send_signal(signal.SIGTERM)
    with pytest.raises(errors.UnavailableError, match="was stopped"):
        stuck.numpy()
    assert worker.process.wait(20) == 0


@pytest.mark.parametrize("fate", ["SIGCONT", "SIGKILL", "SIGSTOP"])
def test_a_client_with_live_handles_exits_promptly_and_quietly(fleet, fate):
    worker = fleet.worker()
    program = f"""
import os, signal, farside as far
far.connect("{worker.address}", device="/job:worker")
tensors = [far.ones(100_000) for _ in range(10)]
tensors[-1].numpy()
os.kill({worker.process.pid}, signal.{fate})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=10)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_late_news_of_a_lost_worker_spares_its_replacement(fleet, gate, monkeypatch):
    survivor, victim, replacement = fleet.workers(3)
    context = fleet.connect(survivor, victim)
    assert float(far.asarray(1.0, device=W0)) == 1
    held, go_on, on_worker_lost = threading.Event(), threading.Event(), ExecutorState.on_worker_lost

    def hold_the_first(*arguments):
        if not held.is_set():
            held.set()
            go_on.wait(30)
        on_worker_lost(*arguments)

    monkeypatch.setattr(ExecutorState, "on_worker_lost", hold_the_first)
    victim.kill()
    assert held.wait(20)
    try:
        updating = in_thread(lambda: context.update([survivor.address, replacement.address]))
        eventually(lambda: context.check_alive(W1), "the replacement to be a member")
        slow = gate()
        copy = slow(far.asarray(2.0, device=W1)).to_device(W0)
    finally:
        go_on.set()
    updating.result()
    assert context.check_alive(W0)  # so it has all that it was told of the victim
    slow.open()
    assert float(copy) == 2
