"""A healthy file that is not read is named for what it is, and so is a library that a worker lacks."""

import bz2
import gzip
import pickle
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.harness import W0, W1
from support.readers import _readers, assert_same, sample  # noqa: F401

import farside as far
from farside import errors

TABLE = "größe,x\n1,2\n"
TORCH_MAGIC = 0x1950A86A20F9469CFC6C
CONTENTS = {
    "CSV.*read_csv": [
        *(TABLE.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1")),
        b"a\tb\r\n1\t2\r\n",
        "層,".encode() * 3000,
        b"PAR1,PAR2\n1,2\n",
        b"GRIB_id,x\n1,2\n",
        b'{"data":{"x":[1,2]}}',
    ],
    "torch pickle.*safetensors": [pickle.dumps(TORCH_MAGIC, 2)],
    "a pickle is never read": [pickle.dumps([1], protocol) for protocol in (2, 5)],
    "compressed.*unpack": [gzip.compress(TABLE.encode()), bz2.compress(TABLE.encode())],
    "git lfs pull": [b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"],
    "encrypted Parquet": [b"PARE\x15\0\x15\x10" + bytes(8)],
}


@pytest.mark.parametrize("complaint", CONTENTS)
def test_a_known_format_is_named_with_a_way_on(readers, complaint):
    for n, content in enumerate(CONTENTS[complaint]):
        (readers / f"file{n}").write_bytes(content)
        with readers.refusal(errors.UnimplementedError, f"file{n}.*{complaint}"):
            far.load(f"file{n}")


@pytest.mark.parametrize("version", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
def test_netcdf_3(readers, version):
    import netCDF4

    netCDF4.Dataset(readers / "a.nc", "w", format=version).close()
    readers.refuses("a.nc", errors.UnimplementedError, "netCDF-3.*nccopy")


@pytest.mark.thorough
def test_archives_and_folders_are_named_for_what_they_hold(readers):
    for member, complaint in {
        "m/data.pkl": "torch pickle",
        "zarr.json": "Zarr store in a zip",
        "a.csv": "a.csv",
    }.items():
        with zipfile.ZipFile(readers / "a.zip", "w") as archive:
            archive.writestr(member, "")
        readers.refuses("a.zip", errors.UnimplementedError, complaint)
    pyarrow.feather.write_feather(pa.table({"x": [1]}), readers / "a.arrow")
    readers.refuses("a.arrow", errors.UnimplementedError, "Feather")
    (readers / "t").mkdir()
    readers.refuses("t", errors.InvalidArgumentError, "no Zarr store, Parquet table or model")
    (readers / "t/0.csv").write_text(TABLE)
    readers.refuses("t", errors.UnimplementedError, "'0.csv'.*CSV")
    pq.write_table(pa.table({"x": [1]}), readers / "t/0.parquet")
    (readers / "t/_delta_log").mkdir()
    readers.refuses("t", errors.UnimplementedError, "Delta Lake")


@pytest.mark.thorough
@pytest.mark.parametrize("fields", [2, 700, 2000])
def test_numpys_records_are_not_called_corrupt(readers, fields):
    np.savez(readers / "a.npz", records=np.zeros(1, "f4," * fields), x=np.ones(1))
    readers.refuses("a.npz", errors.DTypeError, "'records' has dtype")
    readers.check("a.npz", {"x": np.ones(1)}, names=["x"])


def test_unknown_bytes_are_not_called_corrupt(readers):
    for content in (bytes(5000), np.random.default_rng(0).bytes(5000), np.arange(999, dtype="i2").tobytes()):
        (readers / "a").write_bytes(content)
        readers.refuses("a", errors.DataLossError, "in no format that is read")


@pytest.mark.thorough
def test_a_missing_library_is_named_with_the_worker_that_lacks_it(fleet, tmp_path):
    (tmp_path / "zarr").mkdir()
    (tmp_path / "zarr/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    x = sample("f8", 40_000)
    with h5py.File(tmp_path / "h5py", "w") as file:
        file["x"] = x
    pq.write_table(pa.table({"x": x, "n": pa.array(x, mask=x > 50)}), tmp_path / "pyarrow")
    workers = []
    for hidden in (["pandas"], ["zarr", "h5py", "pyarrow"]):
        plugin = tmp_path / f"without_{hidden[0]}.py"
        plugin.write_text(f"import sys\nFARSIDE_PLUGIN_API = 1\nsys.modules.update(dict.fromkeys({hidden}))\n")
        workers.append(fleet.worker("--data-dir", tmp_path, "--plugin", plugin))
    fleet.connect(*workers)
    for name, device in [("zarr", W1), ("h5py", W1), ("h5py", far.Mesh()), ("pyarrow", W1), ("pyarrow", far.Mesh())]:
        with pytest.raises(errors.FailedPreconditionError, match=f"needs {name}.*pip install {name}") as caught:
            far.load(name, device=device)
        assert "task:1" in str(caught.value)
    assert_same(far.load("pyarrow", device=W0), {"x": x, "n": np.where(x > 50, np.nan, x)})


@pytest.mark.parametrize(("entry", "kind"), [(".hoodie", "Hudi"), ("metadata/v2.metadata.json", "Iceberg")])
def test_a_table_that_keeps_deleted_rows_is_refused(tmp_path, monkeypatch, entry, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table/metadata").mkdir(parents=True)
    (tmp_path / "table" / entry).touch()
    with pytest.raises(errors.UnimplementedError, match=kind):
        far.load("table")
