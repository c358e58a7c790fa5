"""Reading HDF5 and netCDF-4, against h5py's and netCDF4's own reading."""

import zlib

import h5py
import numpy as np
import pytest
from support.readers import ROWS, _readers, assert_same, is_split, sample, truncate  # noqa: F401

import farside as far
from farside import errors

thorough = pytest.mark.thorough

WAYS = {
    "contiguous": {},
    "chunked": {"chunks": (500, 37)},
    "gzip": {"chunks": (500, 37), "compression": "gzip"},
    "shuffled": {"chunks": (500, 37), "compression": "gzip", "shuffle": True},
    "big-endian": {"chunks": (500, 37), "compression": "gzip", "shuffle": True, "dtype": ">f8"},
    "small chunks": {"chunks": (7, 7), "compression": "gzip"},
    "checked": {"compression": "lzf", "fletcher32": True},
    "scaled": {"scaleoffset": 0, "dtype": "i4"},
    "growing": {"maxshape": (None, None), "chunks": (2000, 100), "compression": "gzip"},
}


def read_all(path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
        return {name: np.asarray(file[name][()]) for name in names if isinstance(file[name], h5py.Dataset)}


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=thorough), {"libver": "latest", "userblock_size": 16384, "track_order": True}]
)
def test_datasets_load_as_h5py_reads_them(readers, options):
    with h5py.File(readers / "größe.h5", "w", **options) as file:
        for name, way in WAYS.items():
            file.create_dataset(f"whole/{name}", data=sample(), **way)
            file.create_dataset(f"gaps/{name}", (ROWS, 60), **{"dtype": "f4", **way}, fillvalue=7)[510:600, :20] = 1
        for kind in ("bool", "int8", ">u2", "uint64", "float16", "complex64", ">c16"):
            file[f"层 0/{kind}"] = sample(kind, (9, 4))
        file.create_dataset("mask", data=sample("bool", (ROWS, 300)), chunks=(500, 300), compression="gzip")
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i1"))
        file.create_dataset("unwritten", (3, 2), "i4")
        file.update(scalar=2.5, empty=np.zeros((0, 3)), flat=np.zeros((3, 0)))
        file["type"] = np.dtype("f4")
    expected = read_all(readers / "größe.h5")
    assert is_split(readers.check("größe.h5", expected)["whole/gzip"])
    part = {name: array[::-7] if array.ndim else array for name, array in expected.items()}
    readers.check("größe.h5", part, rows=slice(None, None, -7))


@thorough
def test_a_chunk_that_skipped_its_filter_is_read_as_it_is(readers):
    with h5py.File(readers / "a", "w") as file:
        dataset = file.create_dataset("x", (ROWS, 60), "f4", chunks=(ROWS, 60), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), sample().tobytes(), filter_mask=1)
    readers.check("a", {"x": sample()})


@pytest.mark.parametrize("options", [pytest.param({}, marks=thorough), {"chunks": (3000,), "compression": "gzip"}])
def test_each_field_of_a_table_is_an_array(readers, options):
    table = np.zeros(40_000, [("id", ">i8"), ("name", "S5"), ("größe", "f4"), ("at", "f4", (2, 3)), ("ok", "?")])
    fields = ["id", "größe", "at", "ok"]
    for seed, field in enumerate(fields):
        table[field] = sample(table[field].dtype, table[field].shape, seed)
    with h5py.File(readers / "a", "w") as file:
        file.create_dataset("t", data=table, **options)
        file["one"] = table[5]
        file["notes"] = np.array([(4, "a")], [("n", "i2"), ("text", h5py.string_dtype())])
    expected = {f"t/{field}": table[field] for field in fields} | {"one/at": table[5]["at"], "notes/n": np.int16([4])}
    assert is_split(readers.check("a", expected, names=expected)["t/id"])
    readers.check("a", {name: x[::-3] for name, x in expected.items()}, names=expected, rows=slice(None, None, -3))
    readers.refuses("a", errors.DTypeError, "'t/name' has dtype string", names=["t/name"])


def test_a_table_is_decoded_once_for_all_its_fields(readers):
    with h5py.File(readers / "watched", "w") as file:
        file.create_dataset("t", data=sample("f8", (20_000, 20)).view("f8," * 20)[:, 0], compression="gzip")
    assert len(far.load("watched")) == 20
    assert readers.reads()[0]["watched"] < 1.5 * (readers / "watched").stat().st_size


def test_netcdf_loads_as_netcdf4_reads_it_unmasked(readers):
    import netCDF4

    with netCDF4.Dataset(readers / "a.nc", "w") as file:
        for name, size in {"time": None, "x": 60, "run": None, "n": 2}.items():
            file.createDimension(name, size)
        file.createVariable("x", "f8", "x")[:] = np.arange(60)
        file.createVariable("t", "f4", ("time", "x"), zlib=True, chunksizes=(500, 37))[:] = sample()
        file.createVariable("short", "f4", ("time", "x"), zlib=True, chunksizes=(500, 37))[:10] = sample()[:10]
        file.createVariable("unwritten", "i2", "time", fill_value=-9)
        file.createVariable("time", "i4", "time")[:5] = np.arange(5)
        file.createVariable("n", "i4", "x")[:] = 4  # It has a dimension's name, and is not its coordinate.
        file.createVariable("scalar", ">f8", endian="big")[...] = 2.5
        group = file.createGroup("modèle")
        group.createVariable("both", "u1", ("time", "run"))[:3, :2] = np.ones((3, 2))
        group.createVariable("wider", "u1", ("n", "run"))[:, :4] = np.ones((2, 4))
    with netCDF4.Dataset(readers / "a.nc") as file:
        file.set_auto_maskandscale(False)
        names = [*file.variables, *(f"modèle/{name}" for name in file["modèle"].variables)]
        expected = {name: np.asarray(file[name][...]) for name in names}
    # netCDF's own library gives garbage for a variable that is short in two unlimited dimensions.
    expected["modèle/both"] = np.pad(np.ones((3, 2), "u1"), [(0, ROWS - 3), (0, 2)], constant_values=255)
    assert is_split(readers.check("a.nc", expected)["short"])


@thorough
def test_what_xarray_writes_loads_as_it_is_stored(readers):
    import xarray

    coordinates = {"time": np.datetime64("2020-01-01") + np.arange(ROWS), "town": [f"t{n}" for n in range(60)]}
    dataset = xarray.Dataset({"t": (("time", "town"), sample()), "level": 3.5}, coordinates)
    encoding = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "zlib": True}}
    dataset.to_netcdf(readers / "a.nc", encoding=encoding, unlimited_dims=["time"])
    with xarray.open_dataset(readers / "a.nc", decode_cf=False) as stored:
        expected = {name: stored[name].values for name in ("t", "time", "level")}
    readers.check("a.nc", expected, names=expected)
    readers.refuses("a.nc", errors.DTypeError, "'town' has dtype string")


@thorough
def test_what_cannot_be_loaded_is_refused_only_if_it_is_wanted(readers):
    with h5py.File(readers / "a", "w") as file:
        file.update(x=np.arange(3), text="a", fixed=np.array([b"a"]), opaque=np.void(b"a"), null=h5py.Empty("f4"))
        file["x"].attrs.update(NAME=np.arange(3), _Netcdf4Coordinates=[0])
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file.create_dataset("reference", (2,), h5py.ref_dtype)
        file.create_dataset("filtered", (2,), "f4", compression=300, allow_unknown_filter=True)
    kinds = dict.fromkeys(["text", "fixed", "opaque", "ragged", "reference"], errors.DTypeError)
    for name, kind in (kinds | {"null": errors.InvalidArgumentError, "filtered": errors.UnimplementedError}).items():
        with readers.refusal(kind, rf"'{name}'.*\['x'\]"):
            far.load("a", names=[name])
    readers.check("a", {"x": np.arange(3)}, names=["x"])


@thorough
def test_links_within_the_file_are_followed_and_loops_end(readers):
    with h5py.File(readers / "a", "w") as file:
        file["g/x"] = np.arange(3)
        file.update({"hard": file["g/x"], "g/up": file["/"], "soft": h5py.SoftLink("/g"), "g/y": h5py.SoftLink("./x")})
        file.update(nowhere=h5py.SoftLink("/missing"), loop=h5py.SoftLink("/loop"))
    readers.check("a", dict.fromkeys(["g/x", "g/y", "hard", "soft/x", "soft/y"], np.arange(3)))


def test_nothing_that_names_another_file_is_followed(readers, tmp_path):
    with h5py.File(other := str(tmp_path / "other.h5"), "w") as file:
        file["g/x"] = np.arange(3)
    np.arange(3).tofile(tmp_path / "raw")
    layout = h5py.VirtualLayout((3,), "i8")
    layout[:] = h5py.VirtualSource(other, "g/x", (3,))
    with h5py.File(readers / "a", "w") as file:
        file.update(x=np.ones(2), link=h5py.ExternalLink(other, "g/x"), group=h5py.ExternalLink(other, "g"))
        file["through"] = h5py.SoftLink("/group/x")
        file.create_dataset("stored", (3,), "i8", external=str(tmp_path / "raw"))
        file.create_virtual_dataset("virtual", layout)
    for name in ("link", "group", "through", "stored", "virtual"):
        readers.refuses("a", errors.PermissionDeniedError, f"'{name}'.*lead out of the data directory", names=[name])
    readers.check("a", {"x": np.ones(2)}, names=["x"])


@pytest.mark.parametrize("way", [pytest.param("contiguous", marks=thorough), "gzip"])
def test_a_truncated_file_is_named(readers, way):
    with h5py.File(readers / "a.h5", "w") as file:
        file.create_dataset("x", data=sample(), **WAYS[way])
    for keep in (-1, 0.5, 0.01, 0.05):
        truncate(readers / "a.h5", keep)
        readers.refuses("a.h5", errors.DataLossError, "truncated")


@thorough
def test_a_damaged_chunk_names_its_dataset(readers):
    whole = zlib.compress(sample().tobytes())
    for chunk in (whole[:-3], whole[:50] + bytes(50) + whole[100:], zlib.compress(bytes(10**6)), zlib.compress(b"few")):
        with h5py.File(readers / "a", "w") as file:
            dataset = file.create_dataset("x", (ROWS, 60), "f4", chunks=(ROWS, 60), compression="gzip")
            dataset.id.write_direct_chunk((0, 0), chunk)
        readers.refuses("a", errors.DataLossError, "corrupt.*'x'")


@thorough
@pytest.mark.parametrize("swmr", [False, True])
def test_a_file_that_is_still_open_for_writing_is_not_called_corrupt(readers, swmr):
    with h5py.File(readers / "a", "w", libver="latest") as file:
        file.create_dataset("x", data=np.arange(3), maxshape=(None,))
        if swmr:
            file.swmr_mode = True
        file.flush()
        readers.check("a", {"x": np.arange(3)})


def test_declared_sizes_count_against_the_memory_limit(readers):
    with h5py.File(readers / "a", "w") as file:
        file.create_dataset("shape", (10**12, 4), "f8", chunks=(10, 4), fillvalue=3)
        file.create_dataset("chunk", (5,), "f8", chunks=(10**8,), maxshape=(None,), compression="gzip")
        file.create_dataset("table", (5,), "u1,S1000", chunks=(10**6,), maxshape=(None,), compression="gzip")
    for name in ("shape", "chunk", "table/f0"):
        with readers.refusal(errors.ResourceExhaustedError, "memory"):
            far.load("a", names=[name])
    readers.check("a", {"shape": np.full((2, 4), 3.0)}, names=["shape"], rows=slice(-2, None))


@thorough
def test_threads_decode_one_file_side_by_side(tmp_path, monkeypatch):
    values = sample("i4", (4000, 1000))
    with h5py.File(tmp_path / "a", "w") as file:
        file.create_dataset("ours", data=values, chunks=(100, 100), compression=1, shuffle=True)
        file.create_dataset("theirs", data=values, chunks=(100, 100), compression="lzf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("farside.ops.files.tiles._TILE_BYTES", 1)
    monkeypatch.setattr("farside.ops.files.tiles.threads_for", lambda *_: 4)
    assert_same(far.load("a"), {"ours": values, "theirs": values})


def test_records_that_a_variable_with_no_fill_value_lacks_are_netcdfs(tmp_path, monkeypatch):
    import netCDF4

    monkeypatch.chdir(tmp_path)
    with netCDF4.Dataset("d.nc", "w") as file:
        file.createDimension("t", None)
        file.createVariable("whole", "f4", ("t",))[:3] = 1
        for code in ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
            file.createVariable(code, code, ("t",), fill_value=False)[:1] = 2
    with netCDF4.Dataset("d.nc") as file:
        file.set_auto_mask(False)
        assert {name: x.tolist() for name, x in far.load("d.nc").items()} == {
            name: own[:].tolist() for name, own in file.variables.items()
        }


def test_a_link_whose_name_is_a_path_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("d.h5", "w") as file:
        file["e"], file["eXsecret"], file["secret"] = h5py.ExternalLink("other.h5", "/"), [1], [2]
    (tmp_path / "d.h5").write_bytes((tmp_path / "d.h5").read_bytes().replace(b"eXsecret", b"e/secret"))
    with pytest.raises(errors.DataLossError, match="a link is named 'e/secret'"):
        far.load("d.h5", names=["e/secret"])
