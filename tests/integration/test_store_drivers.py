"""What a data directory promises, through the real drivers, when the store is slow, fails or is written by another."""

import io
import itertools
import threading
import time
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from support.folder_contract import check_folders
from support.harness import W0, W1, eventually, in_thread
from support.store_servers import S3, Gcs
from werkzeug import Response

import farside as far
from farside import errors
from farside.core import waiting
from farside_server import Server

LARGE = 7_000_000  # elements, enough for an upload in several pieces


@pytest.fixture(scope="module", params=[S3, Gcs])
def _store(request, sealed):
    with request.param().serving() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.settings().items():
            patch.setenv(name, value)
        server.data_dir = f"{server.scheme}://{server.new_bucket()}/data"
        with far.LocalCluster(2, data_dir=server.data_dir) as server.cluster:
            yield server


@pytest.fixture
def store(_store):
    with far.connect(_store.cluster, device=W0) as _store.context:
        yield _store
        _store.hook = None
        for name in far.files.listdir():
            far.files.rmtree(name)


only_s3 = pytest.mark.parametrize("_store", [S3], indirect=True)


def save(value, *devices, size=2, **options):
    far.save("state", {f"t{n}": far.full(size, value, device=device) for n, device in enumerate(devices)}, **options)


def saved():
    return {value for tensor in far.load("state").values() for value in np.unique(tensor.numpy()).tolist()}


def test_folders(store):
    check_folders()


@pytest.mark.parametrize(
    ("devices", "size", "before"),
    [((W0,), 2, None), ((W0,), 2, 0), ((W0,), 2, 2), ((W0,), LARGE, 0), ((W0, W1), 2, 0)],
    ids=["the first", "one file", "the later one repeats the old one", "large", "parts"],
)
def test_a_save_that_timed_out_in_its_last_request_does_not_land_later(store, devices, size, before, monkeypatch):
    held, released, ahead = threading.Event(), threading.Event(), [0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(waiting, "time", clock)
    parts = itertools.count(0 if len(devices) > 1 else 2)

    def hold(request):
        if store.publishes(request) and next(parts) == 2:
            held.set()
            released.wait(60)

    if before is not None:
        save(before, *devices)
    store.hook = hold
    saving = in_thread(lambda: save(1, *devices, size=size, timeout=100))
    try:
        assert held.wait(60)
        ahead[0] = 100
        with pytest.raises(errors.DeadlineExceededError):
            saving.result()
        save(2, *[W1, W0][: len(devices)])
    finally:
        released.set()
    eventually(lambda: not any(executor.busy for executor in store.context._state.executors.all), "the late save")
    assert saved() == {2}


@pytest.mark.parametrize("devices", [(W0,), (W0, W1)], ids=["one file", "parts"])
def test_a_save_that_is_overtaken_while_its_caller_waits_starts_again(store, devices):
    parts = itertools.count(0 if len(devices) > 1 else 2)

    def overtake(request):
        if store.publishes(request) and next(parts) == 2:
            save(2, W1)

    save(0, W0)
    store.hook = overtake
    save(1, *devices)
    assert saved() == {1}
    assert len(devices) == 1 or len(far.files.listdir("state.parts")) == 2


def test_a_load_during_a_save_gets_one_checkpoint(store):
    reads = itertools.count()

    def replace(request):
        if store.reads(request) and request.range.ranges[0][0] > 20_000_000 and next(reads) == 0:
            save(2, W1, W1, size=3_000_000)

    save(1, W0, W0, size=3_000_000)
    store.hook = replace
    assert saved() == {2}


@only_s3
def test_a_store_that_fails_is_tried_again_and_is_not_called_corrupt(store):
    content, reads = io.BytesIO(), itertools.count()
    np.savez(content, x=np.ones(500_000))
    fsspec.filesystem("s3", skip_instance_cache=True).pipe_file(f"{store.data_dir}/state", content.getvalue())
    busy = store.error("ServiceUnavailable", 503)
    store.hook = lambda request: busy if store.reads(request) and "=0-" not in request.headers["Range"] else None
    with pytest.raises(errors.UnavailableError, match=r"cannot load 'state': the store failed.*ServiceUnavailable"):
        far.load("state")
    store.hook = lambda request: busy if store.reads(request) and next(reads) < 2 else None
    assert saved() == {1}
    writes = itertools.count()
    store.hook = lambda request: busy if store.publishes(request) and next(writes) < 2 else None
    save(2, W0)
    assert saved() == {2}


@only_s3
def test_a_store_without_conditional_writes_is_refused(store):
    save(1, W0)
    store.hook = lambda request: store.error("NotImplemented", 501) if "If-Match" in request.headers else None
    with pytest.raises(errors.FailedPreconditionError, match="conditional writes"):
        save(2, W0)
    store.hook = None
    assert saved() == {1}


def test_arrows_wrapper_loads_and_refuses_to_save(tmp_path, monkeypatch):
    class Arrow(ArrowFSWrapper):
        protocol = "arrow"

        def __init__(self, **options):
            super().__init__(pyarrow.fs.LocalFileSystem(), **options)

    fsspec.register_implementation("arrow", Arrow, clobber=True)
    monkeypatch.chdir(tmp_path)
    save(1, None)
    with Server(listen="127.0.0.1:0", data_dir=f"arrow://{tmp_path}") as server, far.connect(server.target, device=W0):
        with pytest.raises(errors.FailedPreconditionError, match="arrow:// cannot replace a file safely"):
            save(2, W0)
        assert (saved(), far.files.listdir()) == ({1}, ["state"])


def test_adlfs_is_refused_before_it_writes_anything(sealed, monkeypatch):
    with Gcs().serving() as server:
        requests = []
        server.hook = lambda request: requests.append(request) or Response(status=404)
        account = f"DefaultEndpointsProtocol=http;AccountName=a;AccountKey=ZHVtbXk=;BlobEndpoint={server.url}/a"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
        with far.LocalCluster(2, data_dir="az://box/data") as cluster, far.connect(cluster):
            for devices in [(W0,), (W0, W1)]:
                with pytest.raises(errors.FailedPreconditionError, match="az:// cannot replace a file safely"):
                    save(1, *devices)
        assert {request.method for request in requests} <= {"GET", "HEAD"}
