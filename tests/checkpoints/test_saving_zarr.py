"""`save` with format="zarr"."""

import os
import signal
import threading

import numpy as np
import pytest
import xarray
import zarr
from support.harness import W0, W1, in_thread
from support.held_workers import MEMORY_LIMIT
from support.meshes import splitting

import farside as far
from farside import errors
from farside.checkpoints import zarr_saving

TABLE = np.arange(1.0, 61.0).reshape(12, 5)


def save(tensors, path="out.zarr", **options):
    with far.device(W0):
        far.save(path, tensors, format="zarr", **options)


def read(path):
    members = zarr.open_group(path, mode="r").members(max_depth=None)
    return {name: own[...].tolist() for name, own in members if isinstance(own, zarr.Array)}


def stores_in(folder):
    """Whatever has metadata, hidden or not."""
    return sorted(path.parent.name for path in folder.glob("*/zarr.json"))


def test_zarr_and_xarray_open_it(data):
    mesh = far.Mesh([W0, W1])
    arrays = {"table": TABLE, "row": TABLE[0] * 1j, "mask": TABLE > 9, "zeros": -np.zeros(12), "step": np.int8(7)}
    tensors = {name: far.shard(x, mesh, x.ndim - 1 if x.ndim else None) for name, x in arrays.items()}
    save({**tensors, "é/deep/x": TABLE, "stream": np.random.default_rng()}, "new/out.zarr")
    dataset = xarray.open_zarr(data / "new/out.zarr", consolidated=False, chunks=None)
    assert {name: (x.dtype, x.values.tobytes()) for name, x in dataset.items()} == {
        name: (x.dtype, x.tobytes()) for name, x in arrays.items()
    }
    assert dataset["table"].dims == ("dim_0_12", "dim_1")
    assert read(data / "new/out.zarr")["é/deep/x"] == TABLE.tolist()
    assert os.listdir(data / "new") == ["out.zarr"]


@pytest.mark.parametrize(("axis", "sizes"), [(0, [5, 1, 0, 6]), (0, [1, 1, 1, 9]), (1, [0, 3, 1, 1])])
def test_chunks_that_lie_across_shards(data, monkeypatch, axis, sizes):
    monkeypatch.setattr(zarr_saving, "_CHUNK_BYTES", 200)
    mesh = far.Mesh([W0, W1, "/task:0/cpu:1", "/task:1/cpu:1"])
    save({"x": far.shard(TABLE, mesh, axis, sizes=sizes)})
    assert zarr.open_array(data / "out.zarr/x").chunks == [(5, 5), (12, 2)][axis]
    assert read(data / "out.zarr") == {"x": TABLE.tolist()}


@pytest.mark.thorough
def test_threads_save_and_load_stores_side_by_side(data, monkeypatch):
    monkeypatch.setattr(zarr_saving, "_CHUNK_BYTES", 80)  # so many chunks that a worker uses its own threads too
    mesh = splitting(far.Mesh([W0, W1]))

    def round_trip(start):
        save({"x": far.arange(start, start + 1005, device=mesh)}, f"{start}.zarr")
        return far.load(f"{start}.zarr", device=mesh)["x"].tolist()

    threads = [in_thread(lambda start=start: round_trip(start)) for start in range(3)]
    assert [thread.result() for thread in threads] == [list(range(start, start + 1005)) for start in range(3)]


def test_components_that_differ_become_the_first_axis(data):
    both = far.ParallelDevice([W0, W1])
    save({"differ": both.pack([1, 2]), "same": both.pack([3, 3])})
    assert read(data / "out.zarr") == {"differ": [1, 2], "same": 3}


def test_the_client_saves_its_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    far.save("out.zarr", {"x": TABLE}, format="zarr")
    assert read(tmp_path / "out.zarr") == {"x": TABLE.tolist()}


def test_a_store_of_either_version_or_an_empty_folder_is_replaced(data):
    (data / "empty").mkdir()
    zarr.open_group(data / "two", zarr_format=2)["old"] = TABLE
    zarr.create_array(data / "three", data=TABLE)
    for name in ("empty", "two", "three"):
        save({"x": np.ones(2), "y": 1}, name)
        save({"x": np.zeros(2)}, name)
        assert read(data / name) == {"x": [0, 0]}
    assert sorted(os.listdir(data)) == ["empty", "three", "two"]


def test_anything_else_at_the_path_is_left_alone(data):
    (data / "folder").mkdir()
    for file in ("file", "folder/notes"):
        (data / file).write_text("precious")
    for path in ("file", "folder", "file/below"):
        with pytest.raises(errors.AlreadyExistsError, match=path):
            save({"x": 1}, path)
    with pytest.raises(errors.InvalidArgumentError, match="the data directory itself"):
        save({"x": 1}, ".")
    with pytest.raises(errors.PermissionDeniedError):
        save({"x": 1}, "../out.zarr")
    assert sorted(os.listdir(data)) == ["file", "folder"]
    assert (data / "file").read_text() == (data / "folder/notes").read_text() == "precious"


def test_what_zarr_cannot_hold_is_refused_and_the_old_store_stays(data):
    save({"old": 1})
    for name in ("", "../x", "/x", "a//b", "a\\b", "zarr.json", "a/.zattrs", ".zmetadata"):
        with pytest.raises(errors.InvalidArgumentError, match="cannot hold an array named"):
            save({"fine": TABLE, name: TABLE})
    with pytest.raises(errors.InvalidArgumentError, match="'a' cannot be both"):
        save({"a": 1, "a/b/c": 2})
    with pytest.raises(errors.DTypeError, match="bfloat16, which 'half' is"):
        save({"half": np.ones(2, far.bfloat16)})
    assert os.listdir(data) == ["out.zarr"] and read(data / "out.zarr") == {"old": 1}


@pytest.mark.parametrize(
    ("path", "format"), [("x.zarr/", "safetensors"), ("x.Parquet", "safetensors"), ("x.safetensors", "zarr")]
)
def test_an_ending_that_promises_another_format_is_warned_of(data, path, format):
    with pytest.warns(UserWarning, match=f"is being saved as {format}"):
        far.save(path, {"x": far.ones(1, device=W0)}, format=format)


@pytest.mark.thorough
class TestFailures:
    @pytest.fixture(autouse=True)
    def _old_store(self, held, request):
        """Each test has its own folder, since a save that was abandoned may go on writing."""
        self.held, self.mesh, self.folder = held, splitting(far.Mesh()), held.folder / request.node.name
        self.save({"x": far.shard(TABLE, self.mesh)})
        self.newer = {"x": far.shard(-TABLE, self.mesh)}

    def save(self, tensors, **options):
        save(tensors, f"{self.folder.name}/out.zarr", **options)

    def assert_only_the_old_store_opens(self):
        assert stores_in(self.folder) == far.files.listdir(self.folder.name, device=W1) == ["out.zarr"]
        assert read(self.folder / "out.zarr") == {"x": TABLE.tolist()}

    def kill_at(self, task, step):
        with self.held.holding(task, step) as reached:
            saving = in_thread(lambda: self.save(self.newer))
            reached()
            self.held.workers[task].kill()
        with pytest.raises(errors.UnavailableError, match=f"task:{task}"):
            saving.result()
        far.clear_error()

    def test_a_worker_is_killed_among_its_chunks(self):
        self.kill_at(2, "put .*/x/c/.*")
        self.assert_only_the_old_store_opens()
        assert os.listdir(self.folder) == ["out.zarr"]

    def test_what_a_killed_worker_leaves_is_deleted_a_day_later(self):
        self.kill_at(0, "put .*/x/zarr.json")
        self.assert_only_the_old_store_opens()
        (mark,) = self.folder.glob(".farside-*.zarr/.farside-unfinished")
        self.save({"x": far.ones(1, device=W1)})
        assert mark.exists()
        os.utime(mark, (0, 0))
        self.save({"x": far.ones(1, device=W1)})
        assert os.listdir(self.folder) == ["out.zarr"]

    def test_a_worker_that_is_killed_between_the_two_renames_leaves_both_stores(self):
        self.kill_at(0, r"move .*/\.farside-\w+\.zarr")
        new, old = stores_in(self.folder)
        assert old.startswith("out.zarr.replaced-")
        for name, table in ((old, TABLE), (new, -TABLE)):
            assert far.load(f"{self.folder.name}/{name}", device=W1)["x"].tolist() == table.tolist()

    def test_the_memory_is_full(self):
        with pytest.raises(errors.ResourceExhaustedError):
            self.save({"x": far.ones(MEMORY_LIMIT - (4 << 20), dtype=far.uint8, device=W1).wait()})
        self.assert_only_the_old_store_opens()
        assert os.listdir(self.folder) == ["out.zarr"]

    def test_a_timeout(self):
        with self.held.holding(2, "put .*"), pytest.raises(errors.DeadlineExceededError):
            self.save(self.newer, timeout=0.5)
        self.assert_only_the_old_store_opens()
        self.save(self.newer)
        assert read(self.folder / "out.zarr") == {"x": (-TABLE).tolist()}

    def test_ctrl_c(self):
        main = threading.get_ident()
        with self.held.holding(2, "put .*") as reached, pytest.raises(KeyboardInterrupt):
            in_thread(lambda: reached() and signal.pthread_kill(main, signal.SIGINT))
            self.save(self.newer)
        self.assert_only_the_old_store_opens()
        assert far.sum(self.newer["x"]).item() == -TABLE.sum()

    def test_a_load_that_a_save_overtakes_starts_again(self):
        with self.held.holding(2, "fetch .*") as reached:
            loading = in_thread(lambda: far.load(f"{self.folder.name}/out.zarr", device=self.mesh))
            reached()
            self.save({"x": far.asarray(-TABLE, device=W0)})
        assert loading.result()["x"].tolist() == (-TABLE).tolist()
