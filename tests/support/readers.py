"""Three workers of 100 MB each that share a data directory, for the tests that read datasets."""

import collections
import contextlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import farside as far
from support.harness import W0, Fleet

ROWS = 1201  # An array of these and 60 columns of four bytes is large enough for a mesh to split.
_SHARED = pytest.StashKey()


class Readers:
    def __init__(self, fleet):
        self._beside, self.data = fleet.folder, fleet.folder / "data"
        self.data.mkdir()
        (self._beside / "held").mkdir()
        plugin = Path(__file__).with_name("watching_plugin.py")
        flags = ["--data-dir", self.data, "--memory-limit", "100MB", "--threads", 2, "--plugin", plugin]
        self.workers = fleet.workers(3, *flags)

    def __truediv__(self, name):
        return self.data / name

    def check(self, path, expected, **options):
        """A load gives this array or dict, on one worker and on a mesh. Gives what the mesh loaded."""
        for device in (W0, far.Mesh()):
            assert_same(loaded := far.load(path, device=device, **options), expected)
        return loaded

    @contextlib.contextmanager
    def refusal(self, kind, match):
        """The block raises, says "corrupt" only of lost data, and leaves every worker running."""
        with pytest.raises(kind, match=match) as caught:
            yield
        assert kind is far.errors.DataLossError or "corrupt" not in str(caught.value)
        assert [far.files.exists(".", device=device) for device in far.Mesh().devices] == [True] * 3

    def refuses(self, path, kind, match, **options):
        for device in (W0, far.Mesh()):
            with self.refusal(kind, f"{path}.*{match}"):
                far.load(path, device=device, **options)

    def reads(self):
        """For each worker, the bytes that it has read of each watched file since the last call."""
        counts = [collections.Counter() for _ in self.workers]
        for worker, own in zip(self.workers, counts, strict=True):
            (log := self._beside / f"{worker.process.pid}.reads").touch()
            for name, count in map(str.split, log.read_text().splitlines()):
                own[name] += int(count)
            log.unlink()
        return counts

    @contextlib.contextmanager
    def holding(self, name):
        """Watched files of this name are not read during the block. Gives a test for whether a worker waits at one."""
        (gate := self._beside / "held" / name).touch()
        (entered := gate.with_suffix(".entered")).unlink(missing_ok=True)
        try:
            yield entered.exists
        finally:
            gate.unlink()


@pytest.fixture(name="readers")
def _readers(request, tmp_path_factory):
    """Each module that imports a session's fixture would get its own, so the workers are kept in the stash."""
    if _SHARED not in (stash := request.config.stash):
        fleet = Fleet(tmp_path_factory.mktemp("readers"))
        request.config.add_cleanup(fleet.close)
        stash[_SHARED] = Readers(fleet)
    shared = stash[_SHARED]
    with far.connect([worker.address for worker in shared.workers], device=W0):
        yield shared
    shared.reads()
    for entry in shared.data.iterdir():
        shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def sample(dtype="f4", shape=(ROWS, 60), seed=0):
    values = np.random.default_rng(seed).integers(0, 100, shape)
    kind = np.dtype(dtype).kind
    return np.asarray(values % 2 if kind == "b" else values * (1 + 2j) if kind == "c" else values).astype(dtype)


def assert_same(loaded, expected, note=""):
    if isinstance(expected, dict):
        assert sorted(loaded) == sorted(expected), note
        for name, array in expected.items():
            assert_same(loaded[name], array, f"{note} {name}")
    else:
        native = np.asarray(expected, expected.dtype.newbyteorder("=") if not expected.dtype.isnative else None)
        np.testing.assert_array_equal(loaded.numpy(), native, note, strict=True)


def is_split(tensor):
    return far.layout(tensor).axis == 0 and np.count_nonzero(far.layout(tensor).sizes) == 3


def truncate(path, keep):
    """To a share of its size, or by that many bytes if the number is negative."""
    content = path.read_bytes()
    path.write_bytes(content[: keep if keep < 0 else int(keep * len(content))])
