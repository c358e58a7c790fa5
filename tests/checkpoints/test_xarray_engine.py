"""`engine="farside"` gives what xarray's own engines give, with the data variables on the device."""

import json
import pickle
import warnings
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from support.doc_blocks import run_python
from support.harness import W0
from support.meshes import splitting

import farside as far
import farside.numpy as fnp
from farside.array_api import downloads
from farside.xarray_engine import opening

thorough = pytest.mark.thorough
pytestmark = [
    pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning"),
    pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning"),
    pytest.mark.filterwarnings("ignore::xarray.SerializationWarning"),
]

FORMATS = ["netcdf", "zarr2", "zarr3"]
ON_THE_CLIENT = {"time_bnds", "seen", "lag", "remark", "code"}


def climate():
    rng = np.random.default_rng(0)
    time = pd.date_range("2001-01-01", periods=6, freq="20D")
    field = rng.normal(280, 10, (6, 4, 3))
    field[rng.random(field.shape) < 0.2] = np.nan
    grid, plane = ("time", "y", "x"), ("y", "x")
    packing = {"dtype": "int16", "scale_factor": np.float32(0.01), "add_offset": np.float32(280), "_FillValue": -32768}
    return xr.Dataset(
        {
            "packed": (grid, field, {"units": "K", "valid_range": np.array([1, 2], "i2")}, packing),
            "plain": (grid, field.astype("f4"), {"weight": np.float32(0.5), "tags": ["a", "β"], "none": ""}),
            "missing": (grid, field, {}, {"missing_value": -999.0, "_FillValue": None}),
            "counted": (grid, field.round(), {}, {"dtype": "int32", "_FillValue": -1}),
            "scaled": (plane, np.arange(12.0).reshape(4, 3), {}, {"dtype": "uint8", "scale_factor": 0.5}),
            "unsigned": ("y", [0, 200, np.nan, 254], {}, {"dtype": "i1", "_Unsigned": "true", "_FillValue": -1}),
            "land": (plane, rng.random((4, 3)) < 0.5),
            "größe": ("x", np.arange(3)),
            "crs": ((), np.int32(7), {"grid_mapping_name": "latitude_longitude"}),
            "level": ((), 2.5, {"grid_mapping": "crs"}, packing | {"add_offset": np.float32(0)}),
            "time_bnds": (("time", "nv"), np.stack([time, time + pd.Timedelta("20D")], 1)),
            "seen": ("x", pd.to_datetime(["2001-01-01", None, "2003-04-05"]), {}, {"_FillValue": -1, "dtype": "i4"}),
            "lag": ("x", pd.to_timedelta([1, 2, 3], "h")),
            "remark": ("x", np.array(["", "naïve", "c"], object)),
            "code": ("x", np.array([b"ab", b"c", b"def"])),
        },
        {
            "time": ("time", time, {"bounds": "time_bnds"}, {"units": "days since 2000-01-01"}),
            "x": ["left", "mitté", "right"],
            "y": np.arange(4, dtype="f4"),
            "lat": (plane, rng.normal(size=(4, 3)), {}, packing | {"add_offset": np.float32(0)}),
            "height": 2.0,
            "label": "only",
        },
        {"title": "Météo", "version": np.int16(3)},
    )


def write(dataset, path, kind, **options):
    if kind == "netcdf":
        dataset.to_netcdf(path, engine="netcdf4", **options)
    else:
        dataset.to_zarr(path, zarr_format=int(kind[-1]), **{"consolidated": False, **options})


def opened(path, **options):
    return xr.open_dataset(path, engine="farside", **options)


def types_of(attrs):
    return {key: (type(value), getattr(value, "dtype", None)) for key, value in attrs.items()}


def check(path, **options):
    """Compare with xarray's own engine, and give the dataset."""
    ours = opened(path.name, **options)
    with warnings.catch_warnings(action="ignore"):  # about metadata that is not consolidated
        theirs = xr.open_dataset(path, engine="zarr" if path.is_dir() else "netcdf4", **options).load()
        theirs.close()
    xr.testing.assert_identical(ours.as_numpy(), theirs)
    assert types_of(ours.attrs) == types_of(theirs.attrs)
    assert ours.xindexes.keys() == theirs.xindexes.keys()
    for name, variable in theirs.variables.items():
        assert (ours[name].dtype, types_of(ours[name].attrs)) == (variable.dtype, types_of(variable.attrs)), name
        assert isinstance(ours[name].data, fnp.ndarray) == (name in theirs.data_vars and variable.dtype.kind in "biufc")
    return ours


@pytest.fixture
def on_worker(data):
    with far.device(W0):
        yield data


@pytest.mark.parametrize("kind", ["netcdf", pytest.param("zarr2", marks=thorough), "zarr3"])
def test_a_cf_dataset_equals_that_of_xarrays_own_engine(on_worker, kind):
    write(climate(), on_worker / "d", kind)
    dataset = check(on_worker / "d")
    assert {name for name, own in dataset.items() if isinstance(own.data, np.ndarray)} == ON_THE_CLIENT
    assert dataset.packed.data.device == far.zeros(()).device
    assert dataset.encoding["source"] == "d"


@thorough
@pytest.mark.parametrize("kind", FORMATS)
def test_decoding_options_on_a_mesh(data, kind):
    write(climate(), data / "d", kind, **{"unlimited_dims": ["time"]} if kind == "netcdf" else {"consolidated": True})
    with splitting(far.Mesh()):
        assert far.layout(check(data / "d").packed.data).axis == 0
        for option in ("decode_times", "mask_and_scale", "decode_coords", "concat_characters", "decode_cf", "cache"):
            check(data / "d", **{option: False})
        check(data / "d", decode_coords="all")
        check(data / "d", create_default_indexes=False)
        check(data / "d", mask_and_scale={"packed": False})
        check(data / "d", decode_times=xr.coders.CFDatetimeCoder(use_cftime=True), drop_variables="seen")
        check(data / "d", drop_variables=["time", "lat", "x", "plain", "absent"])


@thorough
@pytest.mark.parametrize("kind", FORMATS)
def test_groups_and_open_dataarray(on_worker, kind):
    write(xr.Dataset({"top": ("x", [1, 2])}, attrs={"at": "root"}), on_worker / "d", kind)
    inner = xr.Dataset({"v": ("t", [1.5, np.nan, 3])}, {"t": [4, 5, 6]}, {"at": "inner"})
    write(inner, on_worker / "d", kind, group="a/b", mode="a")
    assert list(check(on_worker / "d")) == ["top"]
    assert list(check(on_worker / "d", group="a")) == []
    assert list(check(on_worker / "d", group="/a/b")) == ["v"]
    array = xr.open_dataarray(Path("d"), engine="farside", group="a/b")
    assert isinstance(array.data, fnp.ndarray)
    xr.testing.assert_identical(array.as_numpy(), inner.v)
    with pytest.raises(far.errors.NotFoundError, match="no group 'a/c'"):
        opened("d", group="a/c")


@thorough
def test_a_dataset_is_written_back_as_it_was_packed(on_worker):
    write(climate(), on_worker / "d", "netcdf")
    opened("d").to_netcdf(on_worker / "again")
    with xr.open_dataset(on_worker / "again") as again:
        assert again.packed.encoding["dtype"] == np.int16
        # Other engines' variables are still wrapped, and so still copied and pickled.
        xr.testing.assert_identical(
            pickle.loads(pickle.dumps(again.copy(deep=True).load())), xr.load_dataset(on_worker / "d")
        )


def test_netcdf_as_its_own_library_writes_it(on_worker):
    with netCDF4.Dataset(on_worker / "d", "w") as file:
        for name, size in {"record": None, "station": 2, "letters": 3, "nothing": None}.items():
            file.createDimension(name, size)
        file.createVariable("station", "S1", ("station", "letters"))[:] = [list("ab\0"), list("cde")]
        file.createVariable("full", ">f4", ("record", "station"), endian="big")[:] = np.ones((3, 2))
        file.createVariable("short", "i2", ("record",), fill_value=-5)[:1] = 4
        file.createVariable("words", str, ("record",))[0] = "one"
        file.createVariable("initial", "S1", ("station",), fill_value=b"?")[0] = b"x"
        file.createVariable("record", "f8", ("station",), least_significant_digit=1)[:] = [1, 2]
        file.createVariable("empty", "f4", ("nothing",))
        file.createVariable("sky", file.createEnumType("u1", "skies", {"clear": 0, "dull": 1}), ("station",))[:] = 1
        several = file.createVariable("several", "i2", ("letters",))
        several[:] = [1, 2, 3]
        several.setncatts({"missing_value": np.array([1, 3], "i2"), "scale_factor": [2.0], "none": np.zeros(0)})
        span = file.createVariable("span", "i2", ("letters",), fill_value=2)
        span[:], span.units = [1, 2, 3], "days"
        file.createGroup("child").createVariable("inherits", "i4", ("station", "letters"))[:] = 3
    assert check(on_worker / "d").short.shape == (3,)
    assert check(on_worker / "d", group="child").inherits.dims == ("station", "letters")


@thorough
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_as_its_own_library_writes_it(on_worker, version):
    group = zarr.open_group(on_worker / "d", mode="w", zarr_format=version, attributes={"nested": {"a": [1, None]}})
    naming = {"attributes": {"_ARRAY_DIMENSIONS": ["x"]}} if version == 2 else {"dimension_names": ["x"]}
    for name, values in {
        "dates": np.array(["2001-01-01", "NaT", "2002-02-02"], "M8[ns]"),
        "fixed": np.array(["a", "bcd", "é"]),
        "waves": np.array([1j, 2, 0]),
        "big": np.array([1, 0, 3], ">i4"),
    }.items():
        group.create_array(name, data=values, chunks=(2,), **naming)
    group.create_array("free", shape=(3,), dtype=str, chunks=(2,), **naming)[:2] = ["a", "ü"]
    assert check(on_worker / "d").fixed.values.tolist() == ["a", "bcd", "é"]


def test_what_save_writes_opens_on_the_client_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    far.save("d", {"w": np.arange(6.0).reshape(2, 3)}, format="zarr")
    assert check(tmp_path / "d").w.data.device.is_local


@pytest.mark.parametrize("options", [{}, pytest.param({"cache": False}, marks=thorough)])
def test_data_variables_stay_on_the_mesh(_extended, data, options):
    time = pd.date_range("2001-01-01", periods=40, freq="5D")
    values = np.arange(40 * 30_000.0).reshape(40, -1) % 1000
    source = xr.Dataset({"v": (("time", "x"), values, {}, {"dtype": "i2", "_FillValue": 7, "scale_factor": 1.0})})
    write(source.assign_coords(time=time), data / "d", "netcdf")
    expected = xr.load_dataset(data / "d")
    assert expected.v.nbytes > downloads.FREE_BYTES

    def work(dataset):
        dataset.v[0] = 1.0
        dataset.v.loc[{"time": time[3]}] = 2.0
        dataset["v"] += 1
        v = dataset.copy(deep=True).v
        return [v.mean("x"), v.groupby("time.month").max(), v.isel(time=[3, 0], x=slice(9)), v.T.sum("time")]

    with far.connect(_extended[0], downloads="refuse"), far.Mesh():
        dataset = opened("d", **options)
        results = work(dataset)
        assert far.layout(dataset.v.data).axis == 0
        assert "v" in repr(dataset.load())
        for ours, theirs in zip(results, work(expected), strict=True):
            assert isinstance(ours.data, fnp.ndarray)
            xr.testing.assert_allclose(ours.as_numpy(), theirs)


def test_times_are_downloaded_when_used_and_coordinates_at_once(_extended, data, monkeypatch):
    monkeypatch.setattr(downloads, "FREE_BYTES", 100)
    time = pd.date_range("2001-01-01", periods=50)
    write(xr.Dataset({"seen": ("time", time)}, {"time": time, "depth": ("time", np.ones(50))}), data / "d", "netcdf")
    with far.connect(_extended[0], downloads="refuse"), far.device(W0):
        dataset = opened("d")
        assert (dataset.seen[-3:].values == time[-3:]).all()
        with pytest.raises(far.errors.FailedPreconditionError, match="decode_times=False"):
            dataset.seen.load()
    assert (dataset.time.values == time).all()
    assert dataset.depth.sum() == 50


@thorough
def test_decoding_needs_little_more_than_the_result_and_dropped_variables_nothing(fleet, tmp_path):
    with netCDF4.Dataset(tmp_path / "d", "w") as file:
        for name, size in {"x": 5_000_000, "vast": 1 << 40}.items():
            file.createDimension(name, size)
        for name in "abcd":
            variable = file.createVariable(name, "f4", ("x",), fill_value=-1)
            variable[:] = np.arange(5_000_000) % 4 - 1
            variable.setncatts({"scale_factor": np.float32(2), "add_offset": np.float32(1)})
        file.createVariable("numbers", "f8", ("vast",), chunksizes=(10,))
        file.createVariable("words", str, ("vast",), chunksizes=(10,))
    worker = fleet.worker("--data-dir", tmp_path, "--memory-limit", "96MB")
    with fleet.connect(worker), far.device(W0):
        dataset = opened("d", drop_variables=["numbers", "words"])
        assert [own.data[:4].numpy()[1:].tolist() for own in dataset.values()] == [[1, 3, 5]] * 4
        del dataset
        with pytest.raises(far.errors.ResourceExhaustedError, match=r"128 MiB.*drop_variables=\['words'\]"):
            opened("d", drop_variables="numbers")
        write(xr.Dataset({"text": ("x", np.zeros(500_000, "U10"))}), tmp_path / "z", "zarr3")
        with pytest.raises(far.errors.ResourceExhaustedError, match="cannot allocate"):
            opened("z")


def test_other_formats_and_arrays_without_dimension_names_are_refused(on_worker):
    np.save(on_worker / "a.npy", np.ones(3))
    xr.Dataset({"v": ("x", [1.0])}).to_netcdf(on_worker / "old.nc", format="NETCDF3_CLASSIC")
    for version in (2, 3):
        zarr.open_group(on_worker / f"z{version}", mode="w", zarr_format=version).create_array("v", data=np.ones(3))
    with h5py.File(on_worker / "plain.h5", "w") as file:
        file["v"] = np.ones(3)
    (on_worker / "cut.h5").write_bytes((on_worker / "plain.h5").read_bytes()[:300])
    for path, kind, words in [
        ("a.npy", NotImplementedError, "neither Zarr nor netCDF-4"),
        ("old.nc", NotImplementedError, "netCDF-3"),
        ("z2", ValueError, "'v' has no dimension names"),
        ("z3", ValueError, "'v' has no dimension names"),
        ("plain.h5", ValueError, "'v' has no dimension names"),
        ("z3/v", ValueError, "lone array"),
        ("cut.h5", far.errors.DataLossError, "truncated"),
        ("absent", FileNotFoundError, ""),
    ]:
        with pytest.raises(kind, match=f"cannot open '{path}'.*{words}"):
            opened(path)


def test_nothing_is_unpickled_or_read_outside_the_data_directory(on_worker, tmp_path):
    source = xr.Dataset({"v": ("x", [1.0]), "bad": ("x", np.array(["a"], object))})
    for name in ("pickled", "linked"):
        write(source, on_worker / name, "zarr2")
    metadata = on_worker / "pickled/bad/.zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"filters": [{"id": "pickle"}]}))
    (on_worker / "linked/bad/.zattrs").rename(tmp_path / "attrs")
    (on_worker / "linked/bad/.zattrs").symlink_to(tmp_path / "attrs")
    write(source, tmp_path / "outside.nc", "netcdf")
    write(source[["v"]], on_worker / "external.nc", "netcdf")
    with h5py.File(on_worker / "external.nc", "a") as file:
        file["bad"] = h5py.ExternalLink(tmp_path / "outside.nc", "bad")
    for path, kind in {"pickled": TypeError, "linked": PermissionError, "external.nc": PermissionError}.items():
        with pytest.raises(kind, match=r"drop_variables=\['bad'\]"):
            opened(path)
        assert list(opened(path, drop_variables="bad")) == ["v"]
    for path, group in [(tmp_path / "outside.nc", None), ("../outside.nc", None), ("linked", "../..")]:
        with pytest.raises(far.errors.PermissionDeniedError):
            opened(path, group=group)


@thorough
def test_the_client_imports_little_and_needs_no_library_for_the_formats(data, tmp_path):
    for kind in FORMATS:
        write(climate(), data / kind, kind)
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["zarr", "h5py", "netCDF4", "numcodecs"]))
import xarray as xr
assert not xr.backends.list_engines()["farside"].guess_can_open("a.nc")
print(sorted(name for name in sys.modules if name.startswith("farside")))
import farside as far
with far.LocalCluster(1, data_dir={str(data)!r}) as cluster, far.connect(cluster), far.Mesh():
    print([int(xr.open_dataset(kind, engine="farside").scaled.sum()) for kind in {FORMATS}])
"""
    imported, sums = run_python(program, tmp_path).splitlines()
    assert (imported, sums) == ("['farside', 'farside._moved', 'farside.xarray_engine']", "[66, 66, 66]")


def test_dates_on_the_client_are_chosen_by_values_on_the_device(on_worker):
    write(climate().drop_vars(["lag", "code"]), on_worker / "d", "netcdf")
    ours, theirs = opened("d"), xr.load_dataset(on_worker / "d", engine="netcdf4")
    for analysis in (
        lambda d: d.where(d.land),
        lambda d: d.packed.idxmax("time"),
        lambda d: d.time.where(d.packed[:, 0, 0] > 280),
        lambda d: d.time.isel(time=d.packed[:, 0, 0].argmax("time")),
    ):
        xr.testing.assert_allclose(analysis(ours).as_numpy(), analysis(theirs))


@pytest.mark.parametrize("kind", ["netcdf", pytest.param("zarr3", marks=thorough)])
def test_a_file_that_is_replaced_meanwhile_is_decoded_by_its_own_attributes(on_worker, monkeypatch, kind):
    for name, scale in (("d", 0.5), ("next", 0.25)):
        write(xr.Dataset({"v": ("x", [100.0], {}, {"dtype": "i2", "scale_factor": scale})}), on_worker / name, kind)
    load = opening.load_version

    def replaced_first(*args):
        if (on_worker / "next").exists():
            (on_worker / "d").rename(on_worker / "old")
            (on_worker / "next").rename(on_worker / "d")
        return load(*args)

    monkeypatch.setattr(opening, "load_version", replaced_first)
    assert opened("d", consolidated=False).v.values.tolist() == [100]


def test_a_traced_function_captures_what_it_opens(on_worker):
    write(climate(), on_worker / "d", "netcdf")
    shifted = far.function(lambda x: opened("d").missing.data + x)
    np.testing.assert_array_equal(shifted(far.ones(())).numpy(), climate().missing.values + 1)
