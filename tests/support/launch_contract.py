"""What every launcher promises. Its tests inherit `Contract`, and supply the fixtures `launch` and `source`."""

import contextlib
import subprocess
import sys

import numpy as np
import psutil
import pytest

import farside as far
from support.doc_blocks import ROOT, activated
from support.harness import W0, W1, eventually
from support.machines import BEFORE

STUCK = """
import ctypes, pathlib, threading, time

FARSIDE_PLUGIN_API = 1

def hold_the_gil():
    while not pathlib.Path({trigger!r}).exists():
        time.sleep(0.01)
    pathlib.Path({trigger!r}).unlink(missing_ok=True)
    ctypes.PyDLL(None).sleep(600)

threading.Thread(target=hold_the_gil, daemon=True).start()
"""


def processes(matches):
    """Those started during this test. The tests have a process table to themselves."""
    found = []
    for process in set(psutil.process_iter()) - BEFORE.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if matches(process.cmdline()):
                found.append(process)
    return found


def workers():
    return processes(lambda words: words[1:4] == ["-m", "farside_server", "worker"])


def ports_of(worker):
    """gRPC's and the data port."""
    return {end.laddr.port for end in worker.net_connections() if end.status == "LISTEN"}


def worker_at(address):
    (worker,) = [each for each in workers() if int(address.rpartition(":")[2]) in ports_of(each)]
    return worker


def leftovers():
    """Workers, their watchdogs, and the commands that carry them."""
    return [
        " ".join(process.cmdline())
        for process in processes(lambda words: any("farside_server" in w or "farside tunnel" in w for w in words))
    ]


def nothing_is_left():
    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return not leftovers()

    eventually(gone, lambda: f"these to end: {leftovers()}", 60)


def check_transfers(cluster):
    """Small and large tensors go from task 0 to task 1, and not by way of the client."""
    with far.connect(cluster) as context:
        for size in (3, 1 << 20):
            moved = far.arange(size, device=W0).to_device(W1)
            assert int(far.sum(moved)) == size * (size - 1) // 2
        assert context.traffic().bytes_received < 1 << 16
        assert context.worker_status(W0).peer_bytes_sent >= 8 << 20
        np.testing.assert_array_equal(moved.numpy(), np.arange(size))


class Contract:
    """`launch(jobs, **options)` makes a cluster here. `source` is an expression that makes one of a single worker."""

    @pytest.fixture(autouse=True)
    def _nothing_is_left(self, launch):
        yield
        nothing_is_left()

    def test_workers_compute_keep_their_token_private_and_are_gone_after_close(self, launch):
        with launch({"worker": 2, "ps": 1}, devices=2, memory_limit="64 MiB", flags="--max-clients 5") as cluster:
            assert len(workers()) == 3
            check_transfers(cluster)
            with far.connect(cluster) as context:
                assert len(context.devices()) == 6
                assert context.worker_status("/job:ps").memory_limit == 64 << 20
            with pytest.raises(far.errors.UnauthenticatedError):
                far.connect(cluster, token="another")
            assert not processes(lambda words: cluster.token in " ".join(words))
            assert not any(cluster.token in repr(worker.environ()) for worker in workers())
        assert not workers()

    def test_a_worker_that_cannot_start_is_quoted(self, launch):
        with pytest.raises(far.errors.InvalidArgumentError, match=r"(?s)/job:worker/task:\d.*'lots' is not a size"):
            launch({"worker": 2}, memory_limit="lots")

    def test_an_interface_is_bound_or_the_choices_are_listed(self, launch):
        with launch({"worker": 1}, interface="lo") as cluster:
            (worker,) = workers()
            assert cluster.cluster in [{"worker": {0: f"127.0.0.1:{port}"}} for port in ports_of(worker)]
            assert len(ports_of(worker)) == 2
            far.connect(cluster).close()  # so the address has gRPC's port, and not the other
        with pytest.raises(far.errors.InvalidArgumentError, match=r"no network interface 'ib9'.*lo \(127.0.0.1\)"):
            launch({"worker": 1}, interface="ib9")

    @pytest.mark.parametrize("ending", ["exit", "kill", "kill with the worker stuck", "kill with the worker suspended"])
    def test_workers_end_with_the_client(self, source, ending, tmp_path):
        trigger, plugin = tmp_path / "trigger", tmp_path / "stuck.py"
        plugin.write_text(STUCK.format(trigger=str(trigger)))
        options = f"plugins={str(plugin)!r}" if "stuck" in ending else ""
        program = f"import farside as far; far.connect({source.format(options)}); print('up', flush=True); input()"
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen([sys.executable, "-c", program], text=True, cwd=ROOT, env=activated(), **pipes) as client:
            try:
                assert "up\n" in iter(client.stdout.readline, "")
                (worker,) = workers()
                if "stuck" in ending:
                    trigger.touch()
                    eventually(lambda: not trigger.exists(), "the worker to take the GIL")
                if "suspended" in ending:
                    worker.suspend()
                if ending == "exit":
                    client.communicate("\n", 60)
                    assert client.returncode == 0
                    assert not workers()
            finally:
                client.kill()
        nothing_is_left()
