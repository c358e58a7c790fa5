import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from farside.core import cores
from farside.core.addresses import split_address
from farside.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from farside.launch import base, local
from farside.launch.base import LaunchedCluster
from farside.launch.local import LocalCluster
from farside.launch.process import Command

ANNOUNCE = "print('farside worker listening on 127.0.0.1:1', flush=True)"
PARENT = """
import os, signal, sys
from farside.core import cores
from farside.launch.local import LocalCluster
signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may run with it ignored
cluster = LocalCluster(int(sys.argv[1]))
if os.fork() == 0:
    cluster.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(cluster.cluster["worker"][0], cluster._workers["worker", 0].pid, flush=True)
    sys.stdin.read()
    os._exit(0)
signal.pause()
"""


def processes(cluster):
    return [psutil.Process(worker.pid) for worker in cluster._workers.values()]


def python(code):
    return Command([sys.executable, "-S", "-c", code])


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) == 0


def ends(process):
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return False
            time.sleep(0.01)
    return True


pytestmark = pytest.mark.usefixtures("nothing_is_left")


def test_a_cluster_made_in_a_thread_outlives_it(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "not for these workers")
    made = []
    thread = threading.Thread(target=lambda: made.append(LocalCluster({"worker": 2, "ps": 1})))
    thread.start()
    thread.join()
    with made[0] as cluster:
        workers = processes(cluster)
        assert {job: list(tasks) for job, tasks in cluster.cluster.items()} == {"worker": [0, 1], "ps": [0]}
        assert sum(listens(address) for tasks in cluster.cluster.values() for address in tasks.values()) == 3
        assert len(cluster.token) >= 32
        assert cluster.token not in repr([cluster, *((w.cmdline(), w.environ()) for w in workers)])
    assert [worker.exit_status for worker in cluster._workers.values()] == [0, 0, 0]
    cluster.close()


def test_close_ends_a_suspended_worker():
    with LocalCluster(1) as cluster:
        (worker,) = processes(cluster)
        worker.suspend()
    assert not worker.is_running()


def test_close_kills_a_worker_that_will_not_stop(monkeypatch):
    monkeypatch.setattr(base, "_KILL_AFTER_SECONDS", 0.05)
    with LaunchedCluster({("w", 0): python(f"import signal; {ANNOUNCE}; signal.pause()")}) as cluster:
        (worker,) = processes(cluster)
    assert not worker.is_running()


@pytest.mark.parametrize(
    ("count", "ending"),
    [
        (1, "kill"),
        (1, "kill with the worker suspended"),
        (2, "kill with the worker suspended"),
        (2, "exception"),
        pytest.param(2, "kill", marks=pytest.mark.thorough),
        pytest.param(1, "exception", marks=pytest.mark.thorough),
    ],
)
def test_workers_end_with_their_parent_though_its_fork_lives(count, ending):
    if "suspended" in ending and sys.platform != "linux":
        pytest.skip("only Linux has a parent-death signal")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", PARENT, str(count)]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        try:
            address, pid = parent.stdout.readline().split()
            worker = psutil.Process(int(pid))
            family = [worker] if worker.ppid() == parent.pid else [worker.parent(), *worker.parent().children()]
            assert listens(address)
            # A terminal sends Ctrl-C to the foreground process group, which is the parent's.
            assert os.getpgid(parent.pid) not in [os.getpgid(process.pid) for process in family]
            if "suspended" in ending:
                worker.suspend()
            parent.send_signal(signal.SIGINT if ending == "exception" else signal.SIGKILL)
            assert all([ends(process) for process in family])  # noqa: C419 - each call kills what is left
        finally:
            parent.kill()


@pytest.mark.parametrize("count", [1, 2])
def test_a_wrong_option_shows_the_workers_own_words(count):
    with pytest.raises(InvalidArgumentError, match=r"(?s)/job:worker/task:\d did not start.*'lots' is not a size"):
        LocalCluster(count, memory_limit="lots")


def test_one_failed_worker_stops_the_rest():
    commands = {("w", 0): python(f"{ANNOUNCE}; open(0).read()"), ("w", 1): python("raise SystemExit('no disk')")}
    with pytest.raises(UnavailableError, match=r"(?s)/job:w/task:1 did not start \(exit status 1\).*no disk"):
        LaunchedCluster(commands)
    with pytest.raises(UnavailableError, match="cannot run /no/such/program"):
        LaunchedCluster({("w", 0): Command(["/no/such/program"])})


def test_a_worker_that_never_gets_ready_is_named():
    with pytest.raises(DeadlineExceededError, match="/job:w/task:0 did not start within"):
        LaunchedCluster({("w", 0): python("open(0).read()")}, timeout=0)


def test_a_talkative_worker_never_blocks():
    flood = "sys.stderr.write('x' * 2**20 + '\\n'); sys.stdout.write('line\\n' * 50_000)"
    command = python(f"import sys; {flood}; {ANNOUNCE}; {flood}; open(0).read()")
    with LaunchedCluster({("w", 0): Command(command.argv, host="node-7")}) as cluster:
        assert cluster.cluster == {"w": {0: "node-7:1"}}
    assert cluster._workers["w", 0].exit_status == 0


@pytest.mark.parametrize("jobs", [0, -1, 1.5, True, {}, {"a/b": 1}, ["a:1"]])
def test_a_bad_size_is_refused(jobs):
    with pytest.raises(InvalidArgumentError):
        LocalCluster(jobs)


def test_cores_are_shared_out(monkeypatch):
    for module in (local, cores):
        monkeypatch.setattr(module, "usable_cores", lambda: 8)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert [local._fair_share(workers) for workers in (1, 3, 16)] == [8, 2, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert local._fair_share(1) == 3


def test_what_the_launcher_does_not_need_is_imported_while_the_workers_start():
    program = """
import sys
from farside.core import cores
from farside.launch import base, local
print({"decimal", "grpc", "secrets", "farside.ops", "farside.transport.credentials"} & set(sys.modules))
with local.LocalCluster(2):
    print(set(base._NEEDED_NEXT) - set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\nset()\n"
