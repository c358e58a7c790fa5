"""A release's clients, workers, launchers and commands work with today's."""

import contextlib
import json
import sys

import numpy as np
import pytest
from support import releases
from support.harness import W0, W1
from support.releases import TODAY

import farside as far

TOKEN = "a secret that both versions are given"
OTHER = {"released": "today", "today": "released"}


@pytest.fixture(scope="module")
def sources(release):
    return {"released": release, "today": TODAY}


@pytest.fixture(
    scope="module", params=[pytest.param("1", marks=pytest.mark.thorough), "0"], ids=["one_host", "network"]
)
def shared_memory(request):
    return request.param


@pytest.fixture(scope="module")
def workers(sources, shared_memory, tmp_path_factory):
    """Two workers of each version, with one data directory."""
    logs, data = tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("data")
    flags = ["--data-dir", data, "--log-level", "debug"]
    env = {"FARSIDE_TOKEN": TOKEN, "FARSIDE_SHARED_MEMORY": shared_memory}
    started = {}
    with contextlib.ExitStack() as cleanup:
        for version, source in sources.items():
            for index in range(2):
                started[version, index] = source.start_worker(logs / f"{version}{index}.log", *flags, **env)
                cleanup.callback(started[version, index].close)
        yield {name: worker.ready() for name, worker in started.items()}


@pytest.mark.parametrize(
    ("client", "first", "second"),
    [
        ("released", "today", "today"),
        ("today", "released", "released"),
        ("released", "released", "today"),
        ("today", "released", "today"),
    ],
)
def test_the_scenario(sources, workers, shared_memory, tmp_path, client, first, second):
    pair = [workers[first, 0], workers[second, 1]]
    logged = [len(worker.log.read_text()) for worker in pair]
    arguments = [pair[0].address, sources[first].root, pair[1].address, sources[second].root]
    env = {"SCENARIO_TOKEN": TOKEN, "FARSIDE_SHARED_MEMORY": shared_memory}
    assert sources[client].run("support.scenario", "connect", *arguments, cwd=tmp_path, **env) == "passed\n"
    # Workers that could not share memory would fall back on gRPC, and every value would still be right.
    for worker, start in zip(pair, logged, strict=True):
        log = worker.log.read_text()[start:]
        assert ("through shared memory" in log) == (shared_memory == "1" and sys.platform == "linux"), log


@pytest.mark.thorough
@pytest.mark.parametrize("shared_memory", ["1"], indirect=True)
def test_bfloat16_is_refused_by_name_where_the_release_would_meet_it(sources, workers, tmp_path):
    old, new = workers["released", 0], workers["today", 0]
    with far.connect([new.address, old.address], token=TOKEN):
        x = far.ones(3, dtype=far.bfloat16, device=W0)
        far.save("half", {"w": x, "count": far.arange(2, device=W0)})
        for use in (
            lambda: x.to_device(W1),
            lambda: far.ones(3, device=W1).astype(far.bfloat16),
            lambda: far.asarray(np.ones(1 << 20, far.bfloat16), device=W1),
            lambda: far.load("half", device=W1),
        ):
            with pytest.raises(far.errors.UnimplementedError, match=r"task:1 .* the dtype bfloat16; upgrade"):
                use()
        assert far.load("half", device={"count": W1})["count"].tolist() == [0, 1]
    (tmp_path / "load_half.py").write_text(f"""
import farside as far

with far.connect({new.address!r}, token={TOKEN!r}, device={W0!r}):
    print(far.load("half", device={{"count": {W0!r}}})["count"].tolist())
    try:
        far.load("half")
    except far.errors.DTypeError as error:
        print(error)
""")
    printed = sources["released"].run("load_half", cwd=tmp_path)
    assert printed.startswith("[0, 1]") and "'w' has dtype BF16, which no tensor can have" in printed


@pytest.mark.parametrize("version", OTHER)
def test_status_shows_workers_of_both_versions(sources, workers, tmp_path, version):
    addresses = [worker.address for worker in workers.values()]
    command = ["status", "--cluster", json.dumps({"worker": addresses}), "--json", "--timeout", "20"]
    status = json.loads(sources[version].run("farside_server", *command, cwd=tmp_path, FARSIDE_TOKEN=TOKEN))
    assert status["ok"]
    assert [(task["address"], task["state"]) for task in status["tasks"]] == [(address, "up") for address in addresses]
    assert all(task["version"] and task["devices"] and task["memory_limit"] for task in status["tasks"])


@pytest.mark.parametrize("version", OTHER)
def test_a_launcher_starts_workers_of_the_other_version(sources, tmp_path, version):
    other = sources[OTHER[version]]
    assert sources[version].run("support.scenario", "launch", other.root, other.path, cwd=tmp_path) == "passed\n"


def test_a_process_that_falls_back_on_the_installed_version_fails(release, tmp_path):
    with pytest.raises(AssertionError, match="should run the code in"):
        release.run("farside_server", "--help", cwd=tmp_path, PYTHONPATH=TODAY.path)


@pytest.mark.parametrize(("needed", "outcome"), [("1", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_release_is_explained(monkeypatch, tmp_path, needed, outcome):
    monkeypatch.setitem(releases.RELEASES, "missing", "1" * 40)
    monkeypatch.setenv("FARSIDE_TESTS_NEED_RELEASES", needed)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="use a full clone") as caught:
        releases.extract("missing", tmp_path)
    assert caught.type is outcome


@pytest.mark.thorough
@pytest.mark.parametrize("shared_memory", ["1"], indirect=True)
def test_keeping_data_is_refused_by_name_on_a_released_worker_and_works_beside_it(workers):
    with far.connect([workers["released", 0].address, workers["today", 0].address], token=TOKEN) as context:
        tensors = [far.arange(3, device=device) for device in (W0, W1)]
        for x in tensors:
            x[far.asarray([99], device=x.device)] = 1
            assert len(far.clear_error().restorable) == (x is tensors[1])
        for call in (
            lambda: far.restore(tensors[0]),
            context.memory,
            lambda: context.publish("x", far.ones(1, device=W0)),
        ):
            with pytest.raises(far.errors.UnimplementedError, match=r"task:0 runs Farside .* upgrade that worker"):
                call()
        context.publish("x", far.restore(tensors[1]))
        assert context.published() == ["x"] and context.lookup("x").to_device(W0).tolist() == [0, 1, 2]
        context.unpublish("x")
