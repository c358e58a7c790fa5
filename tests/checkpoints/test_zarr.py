"""Reading Zarr, against zarr's own reading."""

import contextlib
import json
import pickle
import signal
import threading

import numcodecs
import numpy as np
import pytest
import zarr
from support.harness import W0, eventually, in_thread
from support.readers import ROWS, _readers, is_split, sample, truncate  # noqa: F401
from zarr import codecs

import farside as far
from farside import errors

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
thorough = pytest.mark.thorough


def sharding(*inner, at="end"):
    serializer = codecs.ShardingCodec(chunk_shape=(250, 30), codecs=[codecs.BytesCodec(), *inner], index_location=at)
    return {"serializer": serializer, "chunks": (500, 60), "compressors": None}


WAYS = {
    "zstd": {},
    "blosc 2": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "sharded": {"chunks": (250, 30), "shards": (500, 60)},
    "fortran big-endian 2": {"zarr_format": 2, "order": "F", "dtype": ">i4", "compressors": None},
    "raw": {"compressors": None},
    "blosc": {"compressors": codecs.BloscCodec()},
    "gzip checked": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 0))]},
    "dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "nested keys 2": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "delta 2": {"zarr_format": 2, "filters": [numcodecs.Delta("f4")], "compressors": numcodecs.Zlib()},
    "blosc as a filter 2": {"zarr_format": 2, "filters": [numcodecs.Blosc()], "compressors": None},
    "numcodecs": {"compressors": [{"name": "numcodecs.blosc", "configuration": {}}]},
    "blosc shards, index first": sharding(codecs.BloscCodec(), at="start"),
    "raw shards": sharding(),
    "compressed shards": {**sharding(), "compressors": codecs.ZstdCodec()},
}


def ways(quick):
    return [pytest.param(WAYS[name], id=name, marks=() if name in quick else thorough) for name in WAYS]


def write(path, values=None, **options):
    values = sample() if values is None else values
    array = zarr.create_array(path, **{"shape": values.shape, "dtype": values.dtype, "chunks": (500, 37), **options})
    array[...] = values
    return array


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("way", ways(quick=["sharded", "fortran big-endian 2"]))
def test_an_array_loads_as_zarr_reads_it(readers, way):
    array = write(readers / "a.zarr", **way)
    assert is_split(readers.check("a.zarr", array[...]))
    readers.check("a.zarr", array[...][1100:7:-3].astype("f8"), rows=slice(1100, 7, -3), dtype=far.float64)


@pytest.mark.parametrize("way", ways(quick=["sharded"]))
def test_chunks_that_were_never_written_have_the_fill_value(readers, way):
    array = zarr.create_array(
        readers / "a", **{"shape": (ROWS, 60), "dtype": "f4", "chunks": (500, 37), **way}, fill_value=7
    )
    array[510:600, :20] = 1
    readers.check("a", array[...])


@thorough
@pytest.mark.parametrize("version", [2, 3])
def test_a_group_is_a_dict_of_all_that_is_below_it(readers, version):
    arrays = {kind: sample(kind, (9, 4)) for kind in ("bool", "int8", "uint64", "float16", "complex64", "complex128")}
    arrays |= {
        "größe/层 0/x": sample(),
        "größe/scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "flat": np.zeros((3, 0)),
    }
    group = zarr.open_group(readers / "données", mode="w", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array)
    group.create_group("nothing")
    (readers / "données/README").write_text("notes")
    readers.check("données", arrays)
    readers.check("données/größe", {"层 0/x": sample(), "scalar": np.array(2.5)})
    readers.check("données/größe/scalar", np.array(2.5))
    readers.check("données/nothing", {})
    assert far.files.describe("données") == {name: far.TensorSpec(x.shape, x.dtype) for name, x in arrays.items()}


@thorough
@pytest.mark.parametrize("version", [2, 3])
def test_what_xarray_writes_loads_as_it_is_stored(readers, version):
    import xarray

    coordinates = {"time": np.datetime64("2020-01-01") + np.arange(ROWS), "town": [f"t{n}" for n in range(60)]}
    dataset = xarray.Dataset({"t": (("time", "town"), sample()), "level": 3.5}, coordinates)
    encoding = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (400, 25)}}
    dataset.to_zarr(readers / "a", zarr_format=version, encoding=encoding)
    dataset.to_zarr(readers / "a", append_dim="time")
    names, group = ["t", "time", "level"], zarr.open_group(readers / "a")
    readers.check("a", {name: np.asarray(group[name][...]) for name in names}, names=names)
    readers.refuses("a", errors.DTypeError, "'town' has dtype")


@thorough
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_what_no_tensor_can_hold_is_refused_only_if_it_is_wanted(readers, version):
    group = zarr.open_group(readers / "a", mode="w", zarr_format=version)
    group.create_array("x", data=np.arange(3))
    for name, dtype in {"text": str, "fixed": "U3", "octets": "S3", "when": "M8[s]", "pair": "i4,f4"}.items():
        group.create_array(name, shape=(3,), dtype=dtype)
        with readers.refusal(errors.DTypeError, rf"'{name}' has dtype.*\['x'\]"):
            far.load("a", names=["x", name])
    readers.check("a", {"x": np.arange(3)}, names=["x"])
    assert list(far.files.describe("a")) == ["x"]


@pytest.mark.parametrize("way", ways(quick=["blosc 2"]))
def test_a_truncated_chunk_or_shard_is_named(readers, way):
    group = zarr.open_group(readers / "a", mode="w", zarr_format=way.get("zarr_format", 3))
    key = write(readers / "a/x", **way).metadata.encode_chunk_key((1, 0))
    for keep in (-1, 0.5, 0):
        truncate(readers / "a/x" / key, keep)
        readers.refuses("a", errors.DataLossError, f"'x/{key}'")
    readers.check("a", {"x": group["x"][:500]}, rows=slice(500))


@thorough
@pytest.mark.parametrize("name", ["zarr.json", "x/zarr.json"])
def test_truncated_metadata_is_named(readers, name):
    zarr.open_group(readers / "a", mode="w").create_array("x", data=np.arange(3))
    truncate(readers / "a" / name, 0.5)
    readers.refuses("a", errors.DataLossError, name)


@thorough
def test_what_is_healthy_but_not_read_is_not_called_corrupt(readers):
    write(readers / "a", np.zeros((2, 2)))
    readers.refuses("a/zarr.json", errors.InvalidArgumentError, "load the folder")
    edit(readers / "a/zarr.json", data_type="float8_e4m3")
    readers.refuses("a", errors.UnimplementedError, "float8_e4m3")
    edit(readers / "a/zarr.json", data_type="float64", codecs=[{"name": "imagecodecs_jpeg"}])
    readers.refuses("a", errors.UnimplementedError, "imagecodecs_jpeg")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_object_codec_runs(readers):
    plain = {"name": "bytes", "configuration": {"endian": "little"}}

    def shard(key, codec):
        configuration = {"chunk_shape": [1], "codecs": [plain], "index_codecs": [plain], key: [plain, codec]}
        return {"name": "sharding_indexed", "configuration": configuration}

    named = {"name": "numcodecs.pickle", "configuration": {}}
    changes = [
        (2, {"filters": [{"id": "pickle"}], "dtype": "|O"}),
        (2, {"filters": [{"id": "zlib"}, {"id": "pickle"}]}),
        (2, {"compressor": {"id": "pickle"}}),
        (2, {"compressor": {"id": "pickle", "name": "zstd"}}),
        (3, {"codecs": [plain, named]}),
        (3, {"codecs": [plain, {**named, "id": "zstd"}]}),
        (3, {"codecs": [plain, {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]}),
        (3, {"codecs": [shard("codecs", named)]}),
        (3, {"codecs": [shard("index_codecs", named)]}),
        (3, {"codecs": [shard("codecs", shard("codecs", named))]}),
    ]
    for version, change in changes:
        array = write(readers / "a", np.ones(1), chunks=(1,), zarr_format=version, compressors=None, overwrite=True)
        (readers / "a" / array.metadata.encode_chunk_key((0,))).write_bytes(pickle.dumps(Trap(readers / "sprung")))
        edit(readers / "a" / ("zarr.json" if version == 3 else ".zarray"), **change)
        with readers.refusal(errors.DTypeError, "object codec 'pickle'"):
            far.load("a")
    assert not (readers / "sprung").exists()


@pytest.mark.parametrize("linked", [*(pytest.param(x, marks=thorough) for x in ("x", "x/zarr.json", "x/c")), "x/c/0"])
def test_a_link_in_a_store_is_followed_only_inside_the_data_directory(readers, tmp_path, linked):
    zarr.open_group(readers / "a", mode="w").create_array("x", data=np.arange(3))
    (readers / "a/again").symlink_to(".")
    (link := readers / "a" / linked).rename(readers / "moved")
    link.symlink_to(readers / "moved")
    readers.check("a", {"x": np.arange(3)})
    link.unlink()
    link.symlink_to((readers / "moved").rename(tmp_path / "outside"))
    readers.refuses("a", errors.PermissionDeniedError, "leads out through a link")


@pytest.mark.parametrize(
    ("shape", "chunks"), [((10**6, 10**6), (10, 10)), ((2**62, 2**62), (1, 1)), ((5, 5), (10**5, 10**5))]
)
def test_declared_sizes_count_against_the_memory_limit(readers, shape, chunks):
    zarr.create_array(readers / "a", shape=shape, chunks=chunks, dtype="f8")
    with readers.refusal(errors.ResourceExhaustedError, "memory"):
        far.load("a")


@thorough
def test_a_few_rows_of_a_huge_array_load(readers):
    zarr.create_array(readers / "a", shape=(10**15, 4), chunks=(100, 4), dtype="i2", fill_value=3)
    readers.check("a", np.full((10, 4), 3, "i2"), rows=slice(None, None, 10**14))


def test_zarr_is_asked_for_only_so_many_chunks_at_a_time(tmp_path, monkeypatch):
    write(tmp_path / "a", np.arange(20), chunks=(1,))
    boxes, original = [], zarr.Array.get_basic_selection
    monkeypatch.setattr(
        zarr.Array, "get_basic_selection", lambda x, box, out: boxes.append(box) or original(x, box, out=out)
    )
    monkeypatch.setattr("farside.ops.files.tiles._MOST_CHUNKS", 8)
    monkeypatch.chdir(tmp_path)
    assert far.load("a").tolist() == list(range(20))
    assert boxes == [(slice(0, 8),), (slice(8, 16),), (slice(16, 20),)]


def test_each_worker_reads_only_its_own_chunks(readers):
    write(readers / "watched", sample(shape=(1200, 60)), chunks=(200, 60), zarr_format=2)
    far.files.describe("watched")
    assert [set(own) for own in readers.reads()] == [{".zarray"}, set(), set()]
    far.load("watched", device=far.Mesh())
    assert [set(own) - {".zarray"} for own in readers.reads()] == [{"0.0", "1.0"}, {"2.0", "3.0"}, {"4.0", "5.0"}]


def time_out(entered):
    def reaches_the_gate():
        with pytest.raises((errors.DeadlineExceededError, errors.ResourceExhaustedError)):  # An earlier try may linger.
            far.load("watched", timeout=0.2)
        return entered()

    eventually(reaches_the_gate, "a load to get that far before its timeout")


def interrupt(entered):
    def press():
        eventually(entered, "the second chunk")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pressing = in_thread(press)
            far.load("watched")
    finally:
        signal.signal(signal.SIGINT, previous)
    pressing.result()


@pytest.mark.parametrize("abandon", [time_out, pytest.param(interrupt, marks=thorough)])
def test_an_abandoned_load_stops_reading_and_frees_its_memory(readers, abandon):
    for name in ("other", "watched"):  # Each takes over half of the worker's memory.
        array = zarr.create_array(readers / name, shape=(14, 1 << 22), chunks=(1, 1 << 22), dtype="u1", zarr_format=2)
    array[:3] = 1

    def fits():
        with contextlib.suppress(errors.ResourceExhaustedError):
            return far.load("other").shape

    with readers.holding("1.0") as entered:
        abandon(entered)
        assert not fits()
    eventually(fits, "the result to be freed")
    assert set(readers.reads()[0]) == {".zarray", "0.0", "1.0"}


@thorough
def test_a_store_that_is_replaced_during_a_load_is_read_again(readers):
    options = {"chunks": (1, 1 << 22), "zarr_format": 2, "overwrite": True}
    write(readers / "watched", np.ones((2, 1 << 22), "u1"), **options)
    with readers.holding("1.0") as entered:
        load = in_thread(lambda: far.load("watched", device=W0))
        eventually(entered, "the second chunk")
        write(readers / "watched", np.full((2, 1 << 22), 2, "u1"), **options)
    assert far.min(load.result()).item() == 2
