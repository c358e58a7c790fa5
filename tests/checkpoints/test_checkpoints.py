"""Checkpoints that several workers write, and what is left of them after a fault."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors

KEPT = Path(__file__).parents[1] / "data" / "checkpoint_v1"


def spread(value, devices=(W0, W1), size=4):
    return {f"t{number}": far.full(size, value, device=device) for number, device in enumerate(devices)}


def values(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_each_worker_writes_its_part_and_no_data_passes_the_client(data, workers):
    tensors = spread(1.0, (W0, W1, "/task:1/cpu:1"), size=1_000_000)
    far.save("run/state", {**tensors, "step": 7})
    parts = [safetensors.numpy.load_file(part) for part in sorted((data / "run/state.parts").iterdir())]
    assert [sorted(part) for part in parts] == [["step", "t0"], ["t1", "t2"]]
    loaded = far.load("run/state", device=W1)
    assert {name: far.sum(tensor).item() for name, tensor in loaded.items()} == dict.fromkeys(tensors, 1e6) | {
        "step": 7
    }
    assert workers.traffic().bytes_received + workers.traffic().bytes_sent < 100_000


@pytest.mark.parametrize("writers", [(W0, W0, W0), (W0, W1, W1)], ids=["one file", "parts"])
def test_a_dict_of_devices_places_and_selects(data, writers):
    far.save("state", {**spread(2, writers), "unwanted": 0})
    wanted = {"t2": "/job:localhost/replica:0/task:0/device:CPU:0", "t0": W1, "t1": W0}
    with far.placement_policy("explicit"):
        loaded = far.load("state", device=wanted)
    assert {name: str(tensor.device) for name, tensor in loaded.items()} == wanted
    assert values(loaded) == {name: [2] * 4 for name in wanted}
    with pytest.raises(errors.NotFoundError, match="no tensor named 'typo'"):
        far.load("state", device={"typo": W0})


def test_a_checkpoint_restores_on_another_cluster_or_on_none(data, fleet, monkeypatch):
    far.save("state", spread(3))
    monkeypatch.chdir(data)
    assert values(far.load("state")) == {"t0": [3] * 4, "t1": [3] * 4}
    with far.connect({"solo": [fleet.worker("--data-dir", data).address]}):
        assert values(far.load("state", device="/job:solo")) == {"t0": [3] * 4, "t1": [3] * 4}


def test_workers_need_not_share_storage(fleet, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
    fleet.connect(*[fleet.worker("--data-dir", folder) for folder in folders])
    far.save("state", spread(1))
    far.save("state", spread(2))
    assert [len(files_in(folder)) for folder in folders] == [3, 3]
    for device in (W0, W1):
        assert values(far.load("state", device=device)) == values(spread(2))
    far.save("state", spread(3, (W0, W0)))
    assert values(far.load("state", device={"t0": W0, "t1": W1})) == values(spread(3))


def test_saving_again_deletes_the_parts_that_it_replaces_and_those_long_abandoned(data):
    far.save("state", spread(1))
    old, recent, foreign = (
        data / "state.parts" / name for name in (f"{'a' * 16}-0.safetensors", f"{'b' * 16}-0.safetensors", "notes")
    )
    for path in (old, recent, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    far.save("state", spread(2))
    assert len(files_in(data / "state.parts")) == 4 and not old.exists()
    recent.unlink()
    foreign.unlink()
    far.save("state", spread(3, [W0]))
    assert files_in(data) == ["state"]


def test_a_link_to_a_checkpoint_finds_its_parts(data):
    far.save("run/state", spread(1))
    (data / "latest").symlink_to("run/state")
    assert values(far.load("latest", device=W0)) == values(spread(1))
    far.save("latest", spread(2))
    assert values(far.load("run/state", device=W0)) == values(spread(2))
    assert len(files_in(data)) == 6


def test_parts_are_not_left_behind_when_a_folder_has_the_name(data):
    (data / "state").mkdir()
    with pytest.raises(errors.AlreadyExistsError):
        far.save("state", spread(1))
    assert not list(data.glob("*/*"))


def test_a_missing_or_truncated_part_is_named(data):
    far.save("state", spread(1))
    part = max((data / "state.parts").iterdir())
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.raises(errors.DataLossError, match=part.name):
        far.load("state", device=W0)
    part.unlink()
    with pytest.raises(errors.NotFoundError, match=f"{part.name}.*task:1 wrote"):
        far.load("state", device=W0)


@pytest.mark.parametrize("devices", [(W1, W1), (W0, W1)], ids=["one file", "parts"])
def test_a_tensor_that_fails_fails_the_save_and_keeps_the_old_checkpoint(data, devices, tmp_path):
    far.save("state", spread(1, devices))
    before, tensors = files_in(data), spread(2, devices)
    tensors["t1"] = far.execute("sample.held", tensors["t1"], until=str(tmp_path / "go"), fail=True)
    with pytest.raises(errors.DeadlineExceededError):
        far.save("other", {"t1": tensors["t1"]}, timeout=0.05)
    saving = in_thread(lambda: far.save("state", tensors))
    (tmp_path / "go").touch()
    for save in (saving.result, lambda: far.save("state", tensors)):
        with pytest.raises(errors.UnknownError, match="as asked"):
            save()
    far.clear_error()
    assert files_in(data) == before
    assert values(far.load("state", device=W0)) == values(spread(1))


def test_a_timeout_covers_the_wait_for_a_size_that_depends_on_values(data, tmp_path):
    x = far.execute("sample.held", far.ones(1, device=W0), until=str(tmp_path / "go"))
    picked = x[x > 0]
    try:
        for attempt in (lambda: far.save("state", {"x": picked}, timeout=0.01), lambda: picked.item(timeout=0.01)):
            with pytest.raises(errors.DeadlineExceededError):
                attempt()
    finally:
        (tmp_path / "go").touch()
    assert picked.item() == 1


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_wrong_timeout_is_refused_before_anything_is_written(data, timeout):
    with pytest.raises(errors.InvalidArgumentError, match="number of seconds"):
        far.save("state", spread(1), timeout=timeout)
    with pytest.raises(errors.InvalidArgumentError, match="number of seconds"):
        far.files.makedirs("folder", device=W0, timeout=timeout)
    assert not files_in(data)


def test_good_tensors_can_be_saved_while_the_executor_has_an_error(data):
    tensors = spread(1)
    with pytest.raises(IndexError):
        far.take(tensors["t0"], far.asarray([9])).wait()
    far.save("rescued", tensors)
    assert far.clear_error() is not None
    assert values(far.load("rescued", device=W0)) == values(tensors)


@pytest.mark.parametrize("devices", [(W0, W0), (W0, W1)], ids=["one file", "parts"])
def test_a_reader_sees_one_whole_version_while_two_threads_save(data, devices):
    far.save("state", spread(0, devices))
    turn = threading.Barrier(3, timeout=30)

    def write(start):
        for value in range(start, start + 10):
            turn.wait()
            far.save("state", spread(value, devices, size=value))

    writers = [in_thread(lambda start=start: write(start)) for start in (1, 100)]
    for _ in range(10):
        turn.wait()
        for _ in range(2):
            loaded = values(far.load("state", device={"t0": W1, "t1": W0}))
            assert loaded["t0"] == loaded["t1"]
    for writer in writers:
        writer.result()


def test_a_kill_in_the_middle_of_a_save_leaves_the_old_checkpoint(fleet, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    stall = tmp_path / "stall.py"
    stall.write_text(
        "import os, pathlib, threading\n"
        "FARSIDE_PLUGIN_API = 1\n"
        "sync = os.fsync\n"
        "def stalled(file):\n"
        "    if os.fstat(file).st_size > 100_000:\n"
        f"        pathlib.Path({str(tmp_path / 'stalled')!r}).touch()\n"
        "        threading.Event().wait()\n"
        "    sync(file)\n"
        "os.fsync = stalled\n"
    )
    survivor, victim = fleet.worker("--data-dir", folder), fleet.worker("--data-dir", folder, "--plugin", stall)
    fleet.connect(survivor, victim)
    far.save("one", spread(1, [W1]))
    far.save("parts", spread(1))
    before = files_in(folder)
    large = [("one", spread(2, [W1], 100_000)), ("parts", spread(2, size=100_000))]
    far.wait()
    saves = []
    for path, tensors in large:
        saves.append(in_thread(lambda path=path, tensors=tensors: far.save(path, tensors)))
        eventually((tmp_path / "stalled").exists, "the save to reach the disk")
        (tmp_path / "stalled").unlink()
    victim.kill()
    for save in saves:
        with pytest.raises(errors.UnavailableError):
            save.result()
    assert [name for name in files_in(folder) if not (name.endswith(".claim") and (folder / name).is_dir())] == before
    assert far.files.listdir(device=W0) == ["one", "parts", "parts.parts"]
    assert values(far.load("one", device=W0)) == {"t0": [1] * 4}
    assert values(far.load("parts", device=W0)) == {"t0": [1] * 4, "t1": [1] * 4}


def test_the_data_is_synced_before_it_gets_its_name_and_the_folder_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append((os.fstat(file).st_ino, os.path.exists("x"))))
    far.save("x", {"x": 1})
    assert seen == [(os.stat("x").st_ino, False), (tmp_path.stat().st_ino, True)]


def test_without_nameless_files_a_failed_save_still_cleans_up(tmp_path, monkeypatch):
    def full(file):
        raise OSError(28, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    far.save("x", {"x": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(errors.ResourceExhaustedError, match="'x': No space"):
        far.save("x", {"x": 2})
    assert (os.listdir(), far.load("x")["x"].item()) == (["x"], 1)


def test_loading_keeps_to_the_memory_limit_and_frees_what_is_dropped(fleet, tmp_path):
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros(3_000_000))
    np.save(tmp_path / "small.npy", np.zeros(1_500_000))
    context = fleet.connect(fleet.worker("--data-dir", tmp_path, "--memory-limit", "20MB"))
    with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
        far.load("large.npz", device=W0)
    assert far.sum(far.load("small.npy", device=W0)).item() == 0
    eventually(lambda: context.worker_status(W0).live_tensors == 0, "the worker to free the tensors")


@pytest.mark.parametrize("name", ["single.safetensors", "parts.safetensors"])
def test_the_first_releases_checkpoints_open(name, monkeypatch):
    """These files are never written again: every release has to read them as they are."""
    monkeypatch.chdir(KEPT)
    assert {name: (tensor.dtype.name, tensor.tolist()) for name, tensor in far.load(name).items()} == {
        "weights": ("float32", [[0, 1, 2], [3, 4, 5]]),
        "phase": ("complex128", [1 + 2j, -3j]),
        "mask": ("bool", [True, False]),
        "step": ("int64", 7),
    }
