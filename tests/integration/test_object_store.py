"""A data directory on S3, served by moto on loopback."""

import gc
import io
import uuid

import boto3
import numpy as np
import pytest
import safetensors.numpy
from support.folder_contract import check_folders
from support.harness import W0, W1
from support.store_servers import S3

import farside as far
from farside import errors
from farside.ops.files.url_store import UrlStore


@pytest.fixture(scope="module")
def s3(sealed):
    with S3().serving() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.settings().items():
            patch.setenv(name, value)
        yield boto3.resource("s3", endpoint_url=server.url)


@pytest.fixture
def bucket(s3):
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


def keys(bucket):
    return sorted(item.key for item in bucket.objects.all())


@pytest.mark.parametrize("prefix", ["", "/some/prefix"])
def test_folders(bucket, prefix):
    with far.LocalCluster(1, data_dir=f"s3://{bucket.name}{prefix}") as cluster, far.connect(cluster, device=W0):
        check_folders()
    assert keys(bucket) == [f"{prefix}/new/folder/x".lstrip("/")]


def test_files_that_others_wrote_load_and_ours_load_elsewhere(bucket):
    array, npy, npz = np.arange(3_000_000.0), io.BytesIO(), io.BytesIO()
    np.save(npy, array)
    np.savez(npz, x=array)
    contents = {"a.npy": npy.getvalue(), "a.npz": npz.getvalue(), "a.safetensors": safetensors.numpy.save({"x": array})}
    bucket.put_object(Key="data-secret", Body=npy.getvalue())
    with (
        far.LocalCluster(1, data_dir=f"s3://{bucket.name}/data") as cluster,
        far.connect(cluster, device=W0) as context,
    ):
        for name, content in contents.items():
            bucket.put_object(Key=f"data/{name}", Body=content)
            loaded = far.load(name)
            assert far.all((loaded if name == "a.npy" else loaded["x"]) == far.arange(array.size))
            bucket.put_object(Key=f"data/{name}", Body=content[:-9])
            with pytest.raises(errors.DataLossError, match=name):
                far.load(name)
        for path in ("../data-secret", f"s3://{bucket.name}/data-secret", f"/{bucket.name}/data-secret"):
            with pytest.raises(errors.PermissionDeniedError):
                far.load(path)
        far.save("large", {"x": far.arange(15_000_000)})  # enough for an upload in several parts
        assert context.traffic().bytes_received + context.traffic().bytes_sent < 100_000
    written = safetensors.numpy.load(bucket.Object("data/large").get()["Body"].read())
    np.testing.assert_array_equal(written["x"], np.arange(15_000_000))


def test_a_checkpoint_of_two_workers_is_replaced_and_restores_on_one(bucket):
    url = f"s3://{bucket.name}/run"
    with far.LocalCluster(2, data_dir=url) as cluster, far.connect(cluster):
        for value in (1, 2):
            far.save("state", {"a": far.full(2, value, device=W0), "b": far.full(2, -value, device=W1)})
    assert len(keys(bucket)) == 3
    with far.LocalCluster({"ps": 1}, data_dir=url) as cluster, far.connect(cluster, device="/job:ps"):
        assert {name: x.tolist() for name, x in far.load("state").items()} == {"a": [2, 2], "b": [-2, -2]}


@pytest.mark.parametrize("size", [100, 60 << 20])
def test_a_write_that_breaks_off_leaves_the_old_object_and_no_upload(bucket, size):
    bucket.put_object(Key="x", Body=b"old")
    store = UrlStore(f"s3://{bucket.name}")
    with pytest.raises(errors.CancelledError), store.replace(("x",), store.claim(("x",))) as stream:
        stream.write(bytes(size))
        raise errors.CancelledError("stopped")
    del stream
    gc.collect()
    assert bucket.Object("x").get()["Body"].read() == b"old"
    assert not list(bucket.multipart_uploads.all())


def test_a_bucket_that_does_not_exist_is_not_made(s3):
    with far.LocalCluster(1, data_dir="s3://absent/data") as cluster, far.connect(cluster, device=W0):
        for call in (far.files.listdir, lambda: far.save("a/x", {"x": 1}), lambda: far.files.makedirs("a")):
            with pytest.raises(errors.NotFoundError):
                call()
    assert "absent" not in [bucket.name for bucket in s3.buckets.all()]
