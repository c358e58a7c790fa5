"""Reading Parquet, against pyarrow's own reading."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.readers import _readers, is_split, sample, truncate  # noqa: F401

import farside as far
from farside import errors

ROWS = 40_001
thorough = pytest.mark.thorough


def numbers(rows=ROWS):
    kinds = ("bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64")
    columns = {kind: sample(kind, rows, seed) for seed, kind in enumerate(kinds)}
    return pa.table(columns | {"größe 层": np.arange(rows), "a.b": -np.arange(rows)})


def read(path, names=None):
    table = pq.read_table(path)
    return {name: np.asarray(table[name].to_numpy()) for name in names or table.column_names}


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize(
    "options",
    [
        {"row_group_size": 7000},
        pytest.param({}, marks=thorough),
        pytest.param({"compression": "zstd", "data_page_version": "2.0", "data_page_size": 1000}, marks=thorough),
        pytest.param({"compression": "gzip", "use_dictionary": False, "write_page_checksum": True}, marks=thorough),
        pytest.param({"compression": None, "store_schema": False, "row_group_size": 999}, marks=thorough),
    ],
    ids=str,
)
def test_a_file_loads_as_pyarrow_reads_it(readers, options):
    pq.write_table(numbers(), readers / "données", **options)
    expected = read(readers / "données")
    loaded = readers.check("données", expected)
    assert list(loaded) == list(expected)
    assert is_split(loaded["float64"])
    readers.check("données", {name: x[30_000:5:-3] for name, x in expected.items()}, rows=slice(30_000, 5, -3))


@thorough
def test_a_row_group_of_many_batches_and_one_of_no_rows(readers):
    table = pa.table({"x": np.arange(400_000)})
    with pq.ParquetWriter(readers / "a", table.schema) as writer:
        for part in (table[:0], table[:399_000], table[:0], table[399_000:]):
            writer.write_table(part)
    readers.check("a", {"x": np.arange(400_000)})
    pq.write_table(numbers(0), readers / "empty")
    readers.check("empty", read(readers / "empty"))


@thorough
def test_what_pandas_writes(readers):
    import pandas

    columns = {
        "x": np.arange(ROWS) / 2,
        "nullable": pandas.array(np.arange(ROWS), "Int32"),
        "year": np.arange(ROWS) % 3,
    }
    frame = pandas.DataFrame(columns | {"kind": pandas.Categorical(np.arange(ROWS) % 4 * 10), "town": "a"})
    frame.set_index(np.arange(ROWS)[::-1] ** 2).to_parquet(readers / "file")
    frame.to_parquet(readers / "folder", partition_cols=["year", "town"])
    names = ["x", "nullable", "year", "kind"]
    readers.check("folder", read(readers / "folder", names), names=names)
    names.append("__index_level_0__")
    readers.check("file", read(readers / "file", names), names=names)
    for path in ("file", "folder"):
        readers.refuses(path, errors.DTypeError, "'town' has dtype")


def test_a_partitioned_folder_loads_in_pyarrows_order_without_its_markers(readers):
    for n, folder in enumerate(["year=2024/m=2", "year=2024/m=10", "year=-5/m=2"]):
        for part in (2, 10):
            write(readers / f"t/{folder}/part-{part}.snappy.parquet", x=sample("f8", 7000, n + part))
            (readers / f"t/{folder}/.part-{part}.snappy.parquet.crc").write_bytes(b"crc\0")
    write(readers / "t/year=2024/m=2/000000_0", x=np.ones(3))
    write(readers / "t/_temporary/0/part-0.parquet", x=np.zeros(3))
    (readers / "t/_SUCCESS").touch()
    pq.write_metadata(pa.schema({"x": pa.float64()}), readers / "t/_common_metadata")
    expected = read(readers / "t")
    (readers / "t/README.md").write_text("notes")
    assert is_split(readers.check("t", expected)["x"])
    assert list(expected) == ["x", "year", "m"]


@thorough
def test_files_whose_columns_differ_are_joined(readers):
    write(readers / "t/0.parquet", x=np.int8([1]), y=[None], shape=[1])
    write(readers / "t/1.parquet", y=np.float32([2]), x=np.int32([2**20]), z=[3], shape=["round"])
    readers.check("t", {"x": np.int32([1, 2**20]), "y": np.float32([np.nan, 2])}, names=["x", "y"])
    readers.check("t", {"z": np.array([np.nan, 3])}, names=["z"], dtype=far.float64)
    readers.refuses("t", errors.DTypeError, "'z' has nulls", names=["z"])
    readers.refuses("t", errors.DTypeError, "'shape' has dtype string")


def test_nulls_are_nan_or_else_refused_by_name(readers):
    missing = np.arange(ROWS) % 1000 == 999
    columns = {kind: sample(kind, ROWS) for kind in ("float16", "float32", "float64", "int64", "bool")}
    write(readers / "a", **{name: pa.array(x, mask=missing) for name, x in columns.items()}, none=pa.nulls(ROWS))
    floats = {name: np.where(missing, np.nan, x) for name, x in columns.items() if x.dtype.kind == "f"}
    readers.check("a", floats, names=floats)
    expected = {name: np.where(missing, np.nan, x).astype("f4") for name, x in columns.items()}
    readers.check("a", expected | {"none": np.full(ROWS, np.nan, "f4")}, dtype=far.float32)
    for name in ("int64", "bool"):
        readers.refuses("a", errors.DTypeError, f"'{name}' has nulls.*float dtype", names=[name])
        readers.check("a", {name: columns[name][:999]}, names=[name], rows=slice(999))
    readers.refuses("a", errors.DTypeError, "'float32' has nulls", names=["float32"], dtype=far.int32)


@thorough
def test_structs_and_lists_of_fixed_size(readers):
    vectors = sample("f4", (ROWS, 2, 3))
    inner = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 3)
    points = pa.array([{"x": 1.5, "in": {"y": 2.0, "s": "a"}}, None, {"x": None, "in": None}] * 2)
    write(
        readers / "a",
        v=pa.FixedSizeListArray.from_arrays(inner, 2),
        t=pa.FixedShapeTensorArray.from_numpy_ndarray(vectors),
    )
    write(
        readers / "b", p=points, **{"p.x": np.arange(6)}, v=pa.array([[1, None], [3, 4]] * 3, pa.list_(pa.float32(), 2))
    )
    assert is_split(readers.check("a", {"v": vectors, "t": vectors.reshape(ROWS, 6)})["v"])
    expected = {"p/x": np.array([1.5, np.nan, np.nan] * 2), "p/in/y": np.array([2, np.nan, np.nan] * 2)}
    expected |= {"p.x": np.arange(6), "v": np.float32([[1, np.nan], [3, 4]] * 3)}
    readers.check("b", expected, names=expected)


@thorough
def test_what_no_tensor_can_hold_is_refused_only_if_it_is_wanted(readers):
    others = {"text": ["a"], "octets": [b"a"], "day": [datetime.date.min], "price": [decimal.Decimal(1)], "list": [[1]]}
    others |= {"when": np.zeros(1, "M8[ms]"), "kind": pa.array(["a"]).dictionary_encode()}
    pq.write_table(pa.table([[7], [1], [2], *others.values()], ["x", "twice", "twice", *others]), readers / "a")
    for name in ("twice", *others):
        with readers.refusal(errors.DTypeError, rf"'{name}' has dtype.*\['x'\]"):
            far.load("a", names=[name])
    readers.check("a", {"x": np.array([7])}, names=["x"])
    assert far.files.describe("a") == {"x": far.TensorSpec((1,), far.int64)}


@thorough
def test_a_truncated_file_is_named_alone_or_in_a_folder(readers):
    for name in ("good", "bad"):
        write(readers / f"t/{name}.parquet", x=np.arange(1000))
    for keep in (-1, 0.5, 0.001, 0):
        truncate(readers / "t/bad.parquet", keep)
        readers.refuses("t", errors.DataLossError, "bad.parquet")
        readers.refuses("t/bad.parquet", errors.DataLossError, "truncated")


@thorough
def test_a_damaged_page_names_its_file_and_column(readers):
    (readers / "t").mkdir()
    pq.write_table(pa.table({"x": np.arange(ROWS)}), path := readers / "t/0.parquet", write_page_checksum=True)
    content = path.read_bytes()
    path.write_bytes(content[:5000] + bytes(10) + content[5010:])
    readers.refuses("t", errors.DataLossError, "corrupt.*0.parquet: 'x'")


@pytest.mark.parametrize("linked", ["k=1", "k=1/0.parquet"])
def test_a_link_in_a_folder_is_followed_only_inside_the_data_directory(readers, tmp_path, linked):
    write(readers / "t/k=1/0.parquet", x=[5])
    (readers / "t/again").symlink_to(".")
    (link := readers / "t" / linked).rename(readers / "moved")
    link.symlink_to(readers / "moved")
    readers.check("t", {"x": np.array([5]), "k": np.int32([1])})
    link.unlink()
    link.symlink_to((readers / "moved").rename(tmp_path / "outside"))
    readers.refuses("t", errors.PermissionDeniedError, f"'{linked}'.*leads out through a link")


@thorough
def test_a_table_that_is_small_on_disk_counts_by_its_decoded_size(readers):
    table = pa.table({"x": np.zeros(1_000_000, "i1")})
    with pq.ParquetWriter(readers / "a", table.schema) as writer:
        for _ in range(13):
            writer.write_table(table)
    with readers.refusal(errors.ResourceExhaustedError, "memory"):
        far.load("a", dtype=far.float64)


def test_a_row_group_is_opened_once_for_all_its_columns(tmp_path, monkeypatch):
    pq.write_table(pa.table({str(n): np.arange(30) for n in range(20)}), tmp_path / "a", row_group_size=10)
    opened, original = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *args, **options: opened.append(1) or original(*args, **options))
    monkeypatch.chdir(tmp_path)
    assert len(far.load("a")) == 20
    assert len(opened) <= 2 + 3
