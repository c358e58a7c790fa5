"""A save that raised never replaces a later one, wherever its worker had stopped."""

import itertools
import math
import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.harness import W0, W1, Fleet, eventually, in_thread

import farside as far
from farside import errors
from farside.checkpoints.file_ops import FileOps
from farside.core import waiting
from farside.ops.files import kernels
from farside.ops.files.data_dir import store_at
from farside_server import Server

W2 = "/job:worker/task:2"


def spread(value, *devices):
    return {f"t{number}": far.full(2, value, device=device) for number, device in enumerate(devices)}


def saved(device=W1):
    return {value for tensor in far.load("state", device=device).values() for value in tensor.tolist()}


class Site:
    """Three workers that share a folder. The first freezes where it is told to."""

    def __init__(self, fleet, root):
        self.folder, self._countdown = root / "data", root / "countdown"
        self.folder.mkdir()
        self.freeze_at(0)
        plugin = Path(__file__).parents[1] / "support" / "freezing_plugin.py"
        self.victim = fleet.worker("--data-dir", self.folder, "--plugin", plugin, COUNTDOWN=str(self._countdown))
        self.addresses = [worker.address for worker in (self.victim, *fleet.workers(2, "--data-dir", self.folder))]

    def freeze_at(self, step):
        self._countdown.write_text(str(step))

    def frozen(self):
        return psutil.Process(self.victim.process.pid).status() == psutil.STATUS_STOPPED


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("late"))
    try:
        yield Site(fleet, fleet.folder)
    finally:
        fleet.close()


@pytest.fixture
def site(_site, monkeypatch):
    monkeypatch.chdir(_site.folder)
    with far.connect(_site.addresses, heartbeat_timeout=600) as _site.context:
        yield _site
        _site.freeze_at(0)
        _site.victim.thaw()


@pytest.mark.parametrize(
    ("late", "later"),
    [((W0,), (None,)), ((W0,), (W1, W2)), ((W0, W1), (W1, W2))],
    ids=["a file under the client's", "a file under parts", "parts under parts"],
)
@pytest.mark.thorough
def test_a_worker_frozen_at_any_step_of_a_save_that_timed_out(site, late, later, monkeypatch):
    ahead = [0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(waiting, "_SLICE", 0.005)
    stale, fresh = spread(1, *late), spread(2, *later)
    for step in itertools.count():
        far.save("state", spread(0, W1, W2))
        site.freeze_at(step) if step else site.victim.freeze()
        saving = in_thread(lambda: far.save("state", stale, timeout=100))
        eventually(lambda saving=saving: site.frozen() or saving.done(), "the worker to freeze")
        if saving.done():
            break
        with pytest.raises(errors.DeadlineExceededError):
            while not saving.done():
                ahead[0] += 100
                time.sleep(0.001)
            saving.result()
        assert saved() in ({0}, {1})
        far.save("state", fresh)
        for part in site.folder.glob("state.parts/*"):
            os.utime(part, (0, 0))  # the worker stays frozen for days
        site.victim.thaw()
        eventually(lambda: not any(executor.busy for executor in site.context._state.executors.all), "the late save")
        assert saved() == {2}, step
    saving.result()
    assert step > 10 and saved() == {1}
    assert not list(site.folder.glob(".*"))


def test_ctrl_c_during_the_sync_and_then_a_save_on_the_same_worker(fleet, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, time\n"
        "FARSIDE_PLUGIN_API = 1\n"
        f"here, sync = pathlib.Path({str(tmp_path)!r}), os.fsync\n"
        "def slow(file):\n"
        "    if not (here / 'entered').exists():\n"
        "        (here / 'entered').touch()\n"
        "        while not (here / 'go').exists():\n"
        "            time.sleep(0.002)\n"
        "    sync(file)\n"
        "os.fsync = slow\n"
    )
    context = fleet.connect(fleet.worker("--data-dir", tmp_path, "--plugin", tmp_path / "slow.py"))

    def interrupt():
        eventually((tmp_path / "entered").exists, "the sync")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_thread(interrupt)
            far.save("state", spread(1, W0))
        far.save("state", spread(2, W0))
    finally:
        signal.signal(signal.SIGINT, previous)
        (tmp_path / "go").touch()
    eventually(lambda: not any(executor.busy for executor in context._state.executors.all), "the late save")
    assert saved(W0) == {2}


@pytest.mark.parametrize("devices", [(W0,), (W0, W1)], ids=["one file", "parts"])
def test_a_save_that_is_overtaken_while_its_caller_waits_starts_again(site, devices, monkeypatch):
    for entry in far.files.listdir():
        far.files.rmtree(entry)
    tensors, ask, overtaken = spread(1, *devices), FileOps.ask, []

    def overtake(file_ops, op, *arguments, **attrs):
        answer = ask(file_ops, op, *arguments, **attrs)
        if op is kernels.claim and not overtaken:
            overtaken.append(True)
            far.save("state", spread(2, W1, W2))
        return answer

    monkeypatch.setattr(FileOps, "ask", overtake)
    far.save("state", tensors)
    assert overtaken and saved() == {1}
    assert len(list(site.folder.rglob("*"))) == (1 if len(devices) == 1 else 4)


def test_many_saves_to_one_path_at_once_all_return(site):
    def save(value):
        for _ in range(5):
            far.save("state", spread(value, (W1, W2, None)[value % 3]))

    for saving in [in_thread(lambda value=value: save(value)) for value in range(6)]:
        saving.result()
    assert saved() < set(range(6)) and not list(site.folder.glob(".*"))


def test_a_worker_of_the_first_release_takes_no_claims(fleet, tmp_path):
    (tmp_path / "old.py").write_text("from farside.ops.table import OPS\nFARSIDE_PLUGIN_API = 1\ndel OPS['file.claim']")
    fleet.connect(fleet.worker("--data-dir", tmp_path, "--plugin", tmp_path / "old.py"))
    far.save("state", spread(1, W0))
    assert saved(W0) == {1}


def test_in_memory_a_void_claim_or_a_failure_keeps_what_is_there():
    url = "memory://farside-test/late"
    with Server(listen="127.0.0.1:0", data_dir=url) as server, far.connect(server.target, device=W0):
        store = store_at(url)
        claim = store.claim(("state",))
        far.save("state", {"x": [math.pi]})
        with pytest.raises(kernels.Changed), store.replace(("state",), claim) as stream:
            stream.write(b"late")
        with pytest.raises(errors.CancelledError), store.replace(("state",), store.claim(("state",))):
            raise errors.CancelledError("stopped")
        assert saved(W0) == {math.pi}
