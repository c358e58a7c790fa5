"""A release's clients and workers load and save what they could, and are told to upgrade for the rest."""

import contextlib

import h5py
import numpy as np
import pytest
import zarr
from support.harness import W0, W1
from support.meshes import splitting

import farside as far
from farside import errors

pytestmark = pytest.mark.thorough

NEW, OLD = W0, W1
TABLE = np.arange(12).reshape(6, 2)


@pytest.fixture(scope="module")
def _pair(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    old = release.start_worker(tmp_path_factory.mktemp("logs") / "old.log", "--data-dir", folder)
    with contextlib.closing(old), far.LocalCluster(1, data_dir=folder, devices=2) as cluster:
        with far.connect(cluster):
            far.save("shards", {"x": far.shard(TABLE, far.Mesh([NEW, "/task:0/cpu:1"]))})
            far.save("stream", {"x": far.asarray(TABLE, device=NEW), "rng": np.random.default_rng()})
        zarr.open_group(folder / "table.zarr")["x"] = TABLE
        with h5py.File(folder / "table.h5", "w") as file:
            file["x"] = TABLE
        np.save(folder / "table.npy", TABLE)
        yield folder, cluster, old.ready()


@pytest.fixture
def folder(_pair):
    folder, cluster, old = _pair
    with far.connect([cluster.cluster["worker"][0], old.address], token=cluster.token):
        yield folder


def test_a_released_worker_saves_and_loads_whole_tensors(folder):
    far.save("whole", {"old": far.asarray(TABLE, device=OLD), "new": far.asarray(-TABLE, device=NEW), "step": 7})
    for device in (OLD, NEW):
        loaded = far.load("whole", names=["step", "new", "old"], device=device)
        assert [x.tolist() for x in loaded.values()] == [7, (-TABLE).tolist(), TABLE.tolist()]
    assert far.files.describe("table.npy", device=OLD) == {"": far.TensorSpec((6, 2), TABLE.dtype)}


@pytest.mark.parametrize("path", ["table.zarr", "table.h5", "shards", "stream"])
def test_a_released_worker_is_named_if_it_cannot_read_the_format(folder, path):
    for device in (OLD, splitting(far.Mesh([OLD, NEW] if path == "shards" else [NEW, OLD]))):
        with pytest.raises(errors.FarsideError, match="upgrade") as caught:
            far.load(path, device=device)
        assert "task:1" in str(caught.value)


def test_a_released_worker_is_named_if_it_cannot_do_its_part(folder):
    before = sorted(folder.rglob("*"))
    mesh, both, x = splitting(far.Mesh([NEW, OLD])), far.ParallelDevice([NEW, OLD]), far.ones(2, device=OLD)
    for call in (
        lambda: far.load("table.npy", rows=slice(2), device=OLD),
        lambda: far.load("table.npy", dtype=far.float32, device=OLD),
        lambda: far.load("table.npy", device=mesh),
        lambda: far.save("refused", {"x": x, "y": far.ones(2, device=NEW), "rng": np.random.default_rng()}),
        lambda: far.save("refused", {"x": far.shard(TABLE, mesh)}),
        lambda: far.save("refused", {"x": both.pack([1, 2])}),
        lambda: far.save("refused", {"y": far.ones(2, device=NEW), "x": x}, format="zarr"),
    ):
        with pytest.raises(errors.UnimplementedError, match=r"task:1 .*upgrade"):
            call()
    assert sorted(folder.rglob("*")) == before


def test_a_released_client_loads_what_it_can_understand(_pair, release, tmp_path):
    folder, cluster, _ = _pair
    (folder / "model").mkdir()
    with far.connect(cluster, device=NEW):
        far.save("model/a.safetensors", {"x": TABLE})
    (folder / "model/model.safetensors.index.json").write_text('{"weight_map": {"x": "a.safetensors"}}')
    (tmp_path / "load_each.py").write_text(f"""
import farside as far

with far.connect({cluster.cluster["worker"][0]!r}, token={cluster.token!r}, device={NEW!r}):
    for path in ("model/a.safetensors", "table.zarr", "table.h5", "model", "shards", "stream"):
        try:
            print(far.load(path)["x"].tolist())
        except far.errors.UnimplementedError as error:
            print(error)
""")
    printed = release.run("load_each", cwd=tmp_path).splitlines()
    assert printed[:3] == [str(TABLE.tolist())] * 3
    assert ["upgrade Farside" in line for line in printed[3:]] == [True] * 3
