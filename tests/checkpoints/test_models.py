"""Models as Hugging Face stores them."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from support.harness import W0, W1
from support.meshes import described, splitting

import farside as far
from farside import errors

INDEX = "model.safetensors.index.json"
WEIGHTS = {
    "embed.weight": np.arange(24).reshape(6, 4).astype(far.bfloat16),
    "layers.0.bias": np.ones(4, np.float32),
    "norm.weight": np.full(4, 0.5, far.bfloat16),
}
SHARDS = dict(zip(WEIGHTS, [f"model-0000{number}-of-00002.safetensors" for number in (2, 1, 2)], strict=True))


def write_model(folder, *, sharded):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    files = SHARDS if sharded else dict.fromkeys(WEIGHTS, "model.safetensors")
    for file in set(files.values()):
        own = {name: WEIGHTS[name] for name in files if files[name] == file}
        safetensors.numpy.save_file(own, folder / file, {"format": "pt"})
    if sharded:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": files}))


def write_snapshot(root, *, sharded):
    snapshot = root / "models--owner--name/snapshots/abc"
    write_model(snapshot, sharded=sharded)
    (snapshot / "../../blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(snapshot / (blob := f"../../blobs/{number}"))
        file.symlink_to(blob)
    return snapshot


def contents(arrays):
    return {name: (x.dtype, x.tolist()) for name, x in arrays.items()}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_models_folder_its_file_and_its_snapshot_load_alike(data, sharded):
    write_model(data / "model", sharded=sharded)
    mesh = splitting(far.Mesh([W0, W1]))
    for folder in ("model", write_snapshot(data, sharded=sharded).relative_to(data)):
        for path in (folder, f"{folder}/{INDEX if sharded else 'model.safetensors'}"):
            assert contents(far.load(path, device=W1)) == contents(WEIGHTS)
        (part,) = far.load(folder, names=["embed.weight"], rows=slice(1, 6), dtype=far.float32, device=mesh).values()
        assert described(part) == (0, 3, 2) and part.tolist() == WEIGHTS["embed.weight"][1:].tolist()
        assert far.files.describe(folder, device=W0)["norm.weight"] == far.TensorSpec((4,), far.bfloat16)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("served", "path"), [(".", "."), ("..", "abc")])
def test_a_snapshot_whose_links_leave_says_to_serve_the_caches_root(tmp_path, monkeypatch, sharded, served, path):
    monkeypatch.chdir(write_snapshot(tmp_path, sharded=sharded) / served)
    with pytest.raises(errors.PermissionDeniedError, match=r"serve the cache's root.*--data-dir"):
        far.load(path)


def test_a_folder_with_one_checkpoint_of_any_name_loads_and_one_with_several_lists_them(data):
    far.save("run/adapter.safetensors", {"a": far.ones(1, device=W0), "b": far.zeros(1, device=W1)})
    assert list(far.load("run", device=W1)) == ["a", "b"]
    far.save("run/other.safetensors", {"c": far.ones(1, device=W0)})
    with pytest.raises(errors.InvalidArgumentError, match=r"several.*adapter\.safetensors.*other\.safetensors"):
        far.load("run", device=W1)


def test_a_shard_that_is_missing_or_cut_short_is_named(data):
    write_model(data / "model", sharded=True)
    shard = data / "model" / SHARDS["layers.0.bias"]
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(errors.DataLossError, match=shard.name):
        far.load("model", device=W0)
    shard.unlink()
    with pytest.raises(errors.NotFoundError, match=f"{shard.name}.*part of 'model'"):
        far.load("model", device=W0)


def test_the_index_says_which_shard_counts(data):
    write_model(data / "model", sharded=True)
    stale = {"layers.0.bias": WEIGHTS["layers.0.bias"], "embed.weight": np.zeros(1), "unlisted": np.zeros(1)}
    safetensors.numpy.save_file(stale, data / "model" / SHARDS["layers.0.bias"])
    assert contents(far.load("model", device=W0)) == contents(WEIGHTS)


@pytest.mark.parametrize(
    ("index", "kind"),
    [
        ('{"weight_map": {"x": "model-00001-of-00002.safetensors"}}', errors.DataLossError),
        ('{"weight_map": {"x": "../../x.safetensors"}}', errors.PermissionDeniedError),
        ('{"weight_map": {"x": 1}}', errors.DataLossError),
        ('{"weight_map": {}}', errors.DataLossError),
        ('{"weight_map": {"x"', errors.DataLossError),
    ],
)
def test_a_bad_index_is_refused(data, index, kind):
    write_model(data / "model", sharded=True)
    (data / "model" / INDEX).write_text(index)
    with pytest.raises(kind, match="model"):
        far.load("model", device=W0)
