"""Workers with little memory and one data directory, which a test can hold in the middle of a load or a save."""

import contextlib
import shutil
from pathlib import Path

import pytest

import farside as far
from support.harness import Fleet, eventually

MEMORY_LIMIT = 64 << 20


class HeldWorkers:
    def __init__(self, fleet):
        self.folder = fleet.folder / "data"
        self.folder.mkdir()
        self._holds = [fleet.folder / f"hold{task}" for task in range(3)]
        plugin = Path(__file__).with_name("holding_plugin.py")
        flags = ["--data-dir", self.folder, "--plugin", plugin, "--memory-limit", MEMORY_LIMIT]
        self.workers = [fleet.worker(*flags, HOLD=str(hold)) for hold in self._holds]
        self.addresses = [worker.address for worker in self.workers]

    @contextlib.contextmanager
    def holding(self, task, pattern):
        """Hold a worker at steps such as "put a/zarr.json". Gives a function that waits until it has got there."""
        hold, entered = self._holds[task], self._holds[task].with_suffix(".entered")
        entered.unlink(missing_ok=True)
        hold.write_text(pattern)
        try:
            yield lambda: eventually(entered.exists, f"task {task} to reach {pattern}")
        finally:
            hold.unlink()


@pytest.fixture(scope="session")
def _held(tmp_path_factory):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("held"))) as fleet:
        yield HeldWorkers(fleet)


@pytest.fixture
def held(_held):
    """Connected to three workers. Any that the test kills is started again."""
    with far.connect(_held.addresses) as _held.context:
        yield _held
    for worker in _held.workers:
        if worker.process.poll() is not None:
            worker.restart()
    for entry in _held.folder.iterdir():
        shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
