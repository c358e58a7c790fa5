"""Every test here that has a connection runs on each transport, through these versions of the usual fixtures.

`make test` has time for the data port alone. `make test-integration` runs the others.
"""

import contextlib

import pytest
from support.harness import DATA_PORT, TRANSPORTS, Fleet, await_transport, choose_transport, describe, eventually

import farside as far


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        others = metafunc.config.getoption("--other-transports")
        metafunc.parametrize("transport", [name for name in TRANSPORTS if (name != DATA_PORT) == others], indirect=True)


@pytest.fixture
def transport(request, monkeypatch):
    choose_transport(monkeypatch, request.param)
    return request.param


@pytest.fixture
def fleet(transport, fleet):
    fleet.transport = transport
    return fleet


@pytest.fixture(scope="session")
def _shared():
    """Makes a thing once for each key, from a function that gives a context manager."""
    made = {}
    with contextlib.ExitStack() as stack:
        yield lambda key, make: made[key] if key in made else made.setdefault(key, stack.enter_context(make()))


@pytest.fixture
def cluster(transport, _shared):
    return _shared((transport, "cluster"), lambda: far.LocalCluster(2))


@pytest.fixture
def context(transport, cluster):
    """Closing it must free all that it had on the workers."""
    addresses = list(cluster.cluster["worker"].values())
    with far.connect(cluster) as context:
        await_transport(context, addresses, transport)
        yield context
    eventually(
        lambda: not any(describe(context, address).status.live_tensors for address in addresses),
        "the workers to free the closed context's tensors",
    )


@pytest.fixture
def _gated_workers(transport, _shared, tmp_path_factory):
    @contextlib.contextmanager
    def start():
        with contextlib.closing(Fleet(tmp_path_factory.mktemp("gated"))) as fleet:
            yield fleet.workers(2)

    return _shared((transport, "gated"), start)


@pytest.fixture
def pair(transport, _gated_workers, pair):
    await_transport(pair, [worker.address for worker in _gated_workers], transport)
    return pair
