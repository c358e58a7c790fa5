"""The workers of a `LocalCluster` that one process has forked are as separate as those that start alone."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.harness import W0, W1, eventually

import farside as far
from farside.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers"),
    pytest.mark.usefixtures("nothing_is_left"),
]

PLUGIN = """
import json, os, random, sys
import numpy as np, threadpoolctl

FARSIDE_PLUGIN_API = 1
unused = [name for name in ("asyncio", "decimal", "grpc.aio", "ssl") if name in sys.modules]
import asyncio, grpc

async def use_grpcs_asyncio():
    await grpc.aio.server().stop(None)

asyncio.run(use_grpcs_asyncio())
blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
facts = [os.getpid(), np.random.random(), random.random(), os.environ["OMP_NUM_THREADS"], max(blas, default=1), unused]
print("facts", json.dumps(facts), file=sys.stderr, flush=True)
"""
ONE_FORK = """
import os

def refuse():
    raise BlockingIOError("no more processes")

os.register_at_fork(after_in_parent=lambda: setattr(os, "fork", refuse))
"""
ODD_CLIENT = """
import os, signal, sys
from farside.launch.local import LocalCluster
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for descriptor in range(3):
    os.close(descriptor)
with LocalCluster(2) as cluster:
    first, second = cluster._workers.values()
    os.kill(first.pid, signal.SIGUSR1)
    first.reap(20)
os._exit([first.exit_status, second.exit_status] != [-signal.SIGUSR1, 0])
"""


def processes(cluster):
    """The workers' parent, and then the workers."""
    return [psutil.Process(process.pid) for process in cluster._processes]


def statuses(cluster):
    return [worker.exit_status for worker in cluster._workers.values()]


def gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_each_has_its_own_id_log_random_numbers_and_fate(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "farside.launch")
    (tmp_path / "facts.py").write_text(PLUGIN)
    (tmp_path / "sitecustomize.py").write_text("import numpy.random")  # so that it is seeded before the fork
    monkeypatch.syspath_prepend(tmp_path)
    with far.LocalCluster(2, threads=1, plugins=tmp_path / "facts.py") as cluster:
        parent, *workers = processes(cluster)
        logged = [line.split(": facts ") for line in caplog.messages if ": facts " in line]
        facts = [json.loads(text) for _, text in sorted(logged)]
        pids, numpys, pythons, variables, _, unused = zip(*facts, strict=True)
        assert list(pids) == [worker.pid for worker in workers] == [os.getsid(worker.pid) for worker in workers]
        assert len({*numpys, *pythons}) == 4
        assert (variables, unused) == (("1", "1"), ([], []))
        assert {worker.ppid() for worker in workers} == {parent.pid}
        assert (parent.num_threads(), parent.net_connections("all")) == (1, [])

        workers[0].send_signal(signal.SIGUSR1)
        eventually(lambda: f"task:0 crashed (signal {signal.SIGUSR1:d}" in caplog.text, "the crash to be logged")
        assert statuses(cluster) == [-signal.SIGUSR1, None]
        with far.connect(cluster.cluster["worker"][1], token=cluster.token):
            assert int(far.sum(far.arange(4, device=W0))) == 6
        parent.suspend()
        workers[1].suspend()
    assert statuses(cluster) == [-signal.SIGUSR1, 0]
    assert not any(process.is_running() for process in (parent, *workers))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0)], ids=["killed", "drained"])
def test_workers_end_with_the_process_that_forked_them(number, status):
    with far.LocalCluster(2) as cluster:
        parent, *workers = processes(cluster)
        if status:
            workers[0].suspend()
        parent.send_signal(number)
        eventually(lambda: all(map(gone, workers)) and statuses(cluster) == [status] * 2, "the workers to end")


@pytest.mark.thorough
def test_blas_has_its_threads_after_the_fork(tmp_path, caplog):
    caplog.set_level(logging.INFO, "farside.launch")
    (tmp_path / "facts.py").write_text(PLUGIN)
    with far.LocalCluster(2, threads=2, plugins=tmp_path / "facts.py") as cluster, far.connect(cluster):
        counts = [json.loads(line.partition(": facts ")[2])[4] for line in caplog.messages if ": facts " in line]
        assert counts == [min(2, len(os.sched_getaffinity(0)))] * 2
        for device in (W0, W1):
            x = far.ones((600, 600), device=device)
            assert float(far.sum(x @ x)) == 600**3


@pytest.mark.thorough
def test_a_worker_that_fails_after_the_fork_is_quoted(tmp_path):
    (tmp_path / "broken.py").write_text("raise RuntimeError('no licence')")
    with pytest.raises((InvalidArgumentError, UnavailableError), match=r"(?s)task:\d did not start.*no licence"):
        far.LocalCluster(2, plugins=tmp_path / "broken.py")


def test_a_start_that_is_given_up_or_impossible_leaves_no_descriptor(monkeypatch):
    before = psutil.Process().num_fds()
    with pytest.raises(DeadlineExceededError, match=r"^/job:worker/task:0, /job:worker/task:1 did not start within"):
        far.LocalCluster(2, timeout=0)
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(UnavailableError, match=r"(?s)exit status 127.*cannot run /no/such/python"):
        far.LocalCluster(2)
    eventually(lambda: psutil.Process().num_fds() <= before, "the pipes to be closed")


@pytest.mark.thorough
def test_a_fork_that_is_refused_is_quoted_and_stops_the_others(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ONE_FORK)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=r"(?s)did not start.*no more processes"):
        far.LocalCluster(2)


@pytest.mark.thorough
def test_a_client_may_have_closed_its_standard_streams_and_ignore_its_children():
    assert subprocess.run([sys.executable, "-c", ODD_CLIENT]).returncode == 0


@pytest.mark.thorough
def test_with_gevents_patcher_each_worker_starts_on_its_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "gevent.monkey", None)
    with far.LocalCluster(2) as cluster:
        assert [process.ppid() for process in processes(cluster)] == [os.getpid()] * 2
    assert statuses(cluster) == [0, 0]
