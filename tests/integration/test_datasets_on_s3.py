"""Zarr, Parquet and HDF5 in a data directory on S3, served by moto on loopback."""

import itertools

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import xarray
import zarr
from support.harness import W0, W1
from support.meshes import described, splitting
from support.store_servers import S3

import farside as far
from farside import errors

TABLE = np.arange(1.0, 301.0).reshape(100, 3)


@pytest.fixture(scope="module")
def _site(sealed):
    with S3().serving() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.settings().items():
            patch.setenv(name, value)
        bucket = server.new_bucket()
        with far.LocalCluster(3, data_dir=f"s3://{bucket}/data") as cluster:
            yield server, cluster, bucket


class Bucket:
    def __init__(self, server, name):
        self.server, self._root = server, f"{name}/data"
        self._options = {"endpoint_url": server.url, "use_listings_cache": False}
        self._fs = s3fs.S3FileSystem(**self._options)

    def upload(self, path):
        self._fs.put(str(path), f"{self._root}/{path.name}", recursive=True)

    def entries(self):
        return sorted({key.removeprefix(self._root).split("/")[1] for key in self._fs.find(self._root)})

    def dataset(self, name):
        url = f"s3://{self._root}/{name}"
        dataset = xarray.open_zarr(url, consolidated=False, chunks=None, storage_options=self._options)
        return {name: x.values.tolist() for name, x in dataset.items()}

    def refuse(self, matches, code="AccessDenied", status=403):
        self.server.hook = lambda request: self.server.error(code, status) if matches(request) else None

    def clear(self):
        self.server.hook = None
        self._fs.rm(self._fs.find(self._root))


@pytest.fixture
def bucket(_site):
    server, cluster, name = _site
    with far.connect(cluster):
        yield (bucket := Bucket(server, name))
    bucket.clear()


@pytest.fixture
def mesh(bucket):
    return splitting(far.Mesh())


def check_loads(path, mesh, expected):
    for device, rows in itertools.product((W1, mesh), (slice(None), slice(90, 5, -7))):
        loaded = far.load(path, rows=rows, device=device)
        assert {name: x.tolist() for name, x in loaded.items()} == {n: x[rows].tolist() for n, x in expected.items()}
    assert all(described(x)[0] == 0 for x in loaded.values())


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (42, 4)}], ids=str)
def test_zarr_loads(bucket, mesh, tmp_path, options):
    group = zarr.open_group(tmp_path / "in.zarr", zarr_format=options.get("zarr_format", 3))
    for name in ("full", "größe/sparse"):
        group.create_array(name, shape=TABLE.shape, dtype="f8", chunks=(14, 2), shards=options.get("shards"))
    group["full"][...], group["größe/sparse"][20:30] = TABLE, 5
    bucket.upload(tmp_path / "in.zarr")
    check_loads("in.zarr", mesh, {name: group[name][...] for name in ("full", "größe/sparse")})


def test_parquet_loads(bucket, mesh, tmp_path):
    columns = {"a": TABLE[:, 0], "b": np.arange(100)}
    table = pa.table(columns)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for name, own in {"one.parquet": table, "parts/0.parquet": table[:41], "parts/1.parquet": table[41:]}.items():
        pq.write_table(own, tmp_path / name, row_group_size=15)
    for name in ("one.parquet", "parts"):
        bucket.upload(tmp_path / name)
        check_loads(name, mesh, columns)


def test_hdf5_loads(bucket, mesh, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["plain"] = TABLE
        file.create_dataset("packed", data=TABLE, chunks=(14, 2), compression="gzip")
    bucket.upload(tmp_path / "in.h5")
    check_loads("in.h5", mesh, {"plain": TABLE, "packed": TABLE})


def test_a_chunk_that_is_refused_is_not_taken_for_one_never_written(bucket, mesh):
    far.save("out.zarr", {"x": far.shard(TABLE, mesh)}, format="zarr")
    bucket.refuse(lambda request: request.path.endswith("/x/c/1/0"))
    with pytest.raises(errors.PermissionDeniedError, match=r"out\.zarr"):
        far.load("out.zarr", device=mesh)


def test_zarr_is_saved_and_replaced_and_nothing_else_is(bucket, mesh):
    far.save("out.zarr-notes/state", {"x": far.ones(1, device=W0)})
    far.save("out.zarr", {"x": far.asarray(-TABLE, device=W0), "group/old": 1}, format="zarr")
    assert bucket.dataset("out.zarr") == {"x": (-TABLE).tolist()}
    far.save("out.zarr", {"x": far.shard(TABLE, mesh, sizes=[45, 0, 55])}, format="zarr")
    assert bucket.dataset("out.zarr") == {"x": TABLE.tolist()}
    check_loads("out.zarr", mesh, {"x": TABLE})
    for path in ("out.zarr-notes", "out.zarr-notes/state"):
        with pytest.raises(errors.AlreadyExistsError):
            far.save(path, {"x": far.ones(1, device=W0)}, format="zarr")
    assert bucket.entries() == ["out.zarr", "out.zarr-notes"]


def test_shards_are_saved_as_safetensors(bucket, mesh):
    far.save("state", {"x": far.shard(TABLE, mesh, 1)})
    check_loads("state", mesh, {"x": TABLE})


def test_a_chunk_that_cannot_be_written_leaves_the_old_store(bucket, mesh):
    far.save("out.zarr", {"x": far.shard(TABLE, mesh)}, format="zarr")
    bucket.refuse(lambda request: request.method == "PUT" and request.path.endswith("/x/c/2/0"))
    with pytest.raises(errors.PermissionDeniedError):
        far.save("out.zarr", {"x": far.shard(-TABLE, mesh)}, format="zarr")
    assert bucket.entries() == ["out.zarr"] and bucket.dataset("out.zarr") == {"x": TABLE.tolist()}


def test_a_failure_while_replacing_keeps_the_new_store_and_says_where(bucket, mesh):
    far.save("out.zarr", {"x": far.shard(TABLE, mesh)}, format="zarr")
    bucket.refuse(lambda request: request.method == "PUT" and request.path.endswith("/out.zarr/x/c/2/0"))
    with pytest.raises(errors.PermissionDeniedError) as caught:
        far.save("out.zarr", {"x": far.shard(-TABLE, mesh)}, format="zarr")
    hidden, _ = bucket.entries()
    assert hidden in "".join(caught.value.__notes__) and bucket.dataset(hidden) == {"x": (-TABLE).tolist()}
    with pytest.raises(errors.InvalidArgumentError, match="no Zarr store"):
        far.load("out.zarr", device=W0)
    bucket.server.hook = None
    far.save("out.zarr", {"x": far.ones(1, device=W0)}, format="zarr")
    assert bucket.dataset("out.zarr") == {"x": [1]}


@pytest.mark.parametrize("ending", [".zarr/.farside-unfinished", "/x/c/1/0", "/x/zarr.json", "/out.zarr/x/c/1/0"])
def test_a_save_outlasts_a_failure_that_the_driver_gives_up_on(bucket, mesh, ending):
    seen = itertools.count()
    bucket.refuse(
        lambda own: own.method == "PUT" and own.path.endswith(ending) and not next(seen), "OperationAborted", 409
    )
    far.save("out.zarr", {"x": far.shard(TABLE, mesh)}, format="zarr")
    assert next(seen) > 1
    assert bucket.entries() == ["out.zarr"] and bucket.dataset("out.zarr") == {"x": TABLE.tolist()}
