"""Fixtures for all tests: one shared cluster of real workers, and checks that a test leaves nothing behind."""

import gc
import os
import threading

import psutil
import pytest
from support.gated_ops import Gates
from support.harness import Fleet, eventually

import farside as far

# The tests start hundreds of workers, and each would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--other-transports", action="store_true", help="run the faults on every path but the data port")


@pytest.fixture(scope="session")
def cluster():
    with far.LocalCluster({"worker": 2, "ps": 1}, devices=2) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _observer(cluster):
    """A client that is never the current context, and looks at the shared workers from outside."""
    context = far.connect(cluster)
    far.runtime.devices.OPEN.remove(context._state)
    yield context
    context.close()


@pytest.fixture
def context(cluster, _observer):
    """A context on the shared cluster. Closing it must free all that it had on the workers."""
    tasks = [f"/job:{job}/task:{index}" for job, tasks in cluster.cluster.items() for index in tasks]

    def live():
        return sum(_observer.worker_status(task).live_tensors for task in tasks)

    before = live()
    with far.connect(cluster) as context:
        yield context
    eventually(lambda: live() <= before, "the workers to free the closed context's tensors")


@pytest.fixture
def fleet(tmp_path):
    """Workers of the test's own, to kill, freeze and restart. No thread or process may outlive the test."""
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    fleet = Fleet(tmp_path)
    try:
        yield fleet
    finally:
        fleet.close()
    gc.collect()

    def new_threads():
        return [thread.name for thread in set(threading.enumerate()) - threads]

    eventually(lambda: not new_threads(), lambda: f"threads to end: {new_threads()}")
    assert not set(psutil.Process().children()) - children


@pytest.fixture(scope="session")
def _gated_workers(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("gated"))
    try:
        yield fleet.workers(2, "--devices", 2)
    finally:
        fleet.close()


@pytest.fixture
def pair(_gated_workers, gate):
    """A context on two shared workers that have the ops of `gated_ops`, and two devices each."""
    with far.connect([worker.address for worker in _gated_workers]) as context:
        yield context
        gate.open_all()


@pytest.fixture
def gate(tmp_path):
    """Makes gates. All are opened at the end, so that a failed test leaves no worker stuck."""
    gates = Gates(tmp_path)
    yield gates
    gates.open_all()
