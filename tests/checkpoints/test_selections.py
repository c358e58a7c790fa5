"""`names=`, `rows=` and `dtype=` in every format, and how much each worker reads and holds for them."""

import subprocess
import sys

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr
from support.harness import W0
from support.meshes import splitting
from support.readers import _readers, assert_same, is_split, sample  # noqa: F401

import farside as far
from farside import errors
from farside.ops.files import tiles

KINDS = ["bool", "u1", "i2", "i4", "i8", "f2", "f4", "f8"]


def chunks_for(array, rng):
    return tuple(int(rng.integers(size // 4 + 1, size + 3)) for size in array.shape)


def stored(array, rng):
    """In either byte order and either layout."""
    return array.astype(array.dtype.newbyteorder(rng.choice(["<", ">"])), order=rng.choice(["C", "F"]))


def write_npy(path, arrays, rng):
    with path.open("wb") as file:
        np.save(file, stored(arrays["a"], rng))
    return arrays["a"]


def write_npz(path, arrays, rng):
    with path.open("wb") as file:
        rng.choice([np.savez, np.savez_compressed])(file, **{name: stored(x, rng) for name, x in arrays.items()})
    return arrays


def write_safetensors(path, arrays, rng):
    safetensors.numpy.save_file(arrays, path)
    return arrays


def write_zarr(path, arrays, rng):
    group = zarr.open_group(path, mode="w", zarr_format=(version := int(rng.integers(2, 4))))
    for name, array in arrays.items():
        options = {"chunks": (chunks := chunks_for(array, rng))}
        if version == 2:
            options |= {"order": str(rng.choice(["C", "F"])), "compressors": numcodecs.Blosc()}
        elif array.ndim and rng.random() < 0.5:
            options["shards"] = tuple(2 * size for size in chunks)
        group.create_array(name, data=array, **options)
    return arrays


def write_hdf5(path, arrays, rng):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            options = {"chunks": chunks_for(array, rng), "maxshape": (None,) * array.ndim, "compression": "gzip"}
            options["shuffle"] = rng.random() < 0.5
            file.create_dataset(name, data=stored(array, rng), **(options if array.ndim and rng.random() < 0.7 else {}))
    return arrays


def columns_of(arrays):
    return {name: x for name, x in arrays.items() if x.ndim and all(x.shape[1:])}


def write_table(path, arrays, rng):
    arrays = columns_of(arrays)
    table = np.zeros(len(arrays["a"]), [(name, x.dtype, x.shape[1:]) for name, x in arrays.items()])
    for name, array in arrays.items():
        table[name] = array
    write_hdf5(path, {"t": table}, rng)
    return {f"t/{name}": array for name, array in arrays.items()}


def write_parquet(path, arrays, rng):
    def column(array):
        if array.ndim == 1:
            return pa.array(array)
        return pa.FixedSizeListArray.from_arrays(column(array.reshape(-1, *array.shape[2:])), array.shape[1])

    table = pa.table({name: column(array) for name, array in columns_of(arrays).items()})
    cut = int(rng.integers(len(table) + 1))
    path.mkdir()
    for n, part in enumerate((table[:cut], table[cut:])):
        pq.write_table(part, path / f"{n}.parquet", row_group_size=int(rng.integers(1, 15)))
    return columns_of(arrays)


WRITERS = [write_npy, write_npz, write_safetensors, write_zarr, write_hdf5, write_table, write_parquet]
every_format = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__.removeprefix("write_"))


def random_arrays(rng):
    length = int(rng.choice([0, 1, 17, 40], p=[0.05, 0.05, 0.45, 0.45]))
    shapes = {name: (length, *rng.integers(name != "c", 6, rng.integers(3))) for name in "abc"} | {"scalar": ()}
    return {name: sample(rng.choice(KINDS), shape, rng.integers(1000)) for name, shape in shapes.items()}


def random_selection(whole, rng):
    """The arguments of a load, and what it should give."""
    start, stop = (None if rng.random() < 0.5 else int(rng.integers(-45, 45)) for _ in range(2))
    rows = slice(start, stop, [None, 1, 2, 3, 11, 50, -1, -2, -7][rng.integers(9)])
    dtype = None if rng.random() < 0.5 else rng.choice([*KINDS, "c8", far.bfloat16])

    def selected(array):
        return (array[rows] if array.ndim else array).astype(dtype or array.dtype)

    if not isinstance(whole, dict):
        return {"rows": rows, "dtype": dtype}, selected(whole)
    names = rng.permutation(list(whole))[: rng.integers(1, 5)].tolist()
    return {"rows": rows, "dtype": dtype, "names": names}, {name: selected(whole[name]) for name in names}


def check_selections(path, whole, rng, device):
    for _ in range(3):
        options, expected = random_selection(whole, rng)
        loaded = far.load(path, device=device, **options)
        assert_same(loaded, expected, f"{path} {options}")
        assert "names" not in options or list(loaded) == options["names"]


@every_format
@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.thorough)], ids=str)
def test_any_selection_equals_numpys_with_tiles_of_any_size(tmp_path, monkeypatch, write, seeds):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("farside.ops.files.hdf5_format._WORTH_A_THREAD", 16)
    monkeypatch.setattr("farside.ops.files.parquet_format._BATCH_BYTES", 40)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for name in ("_TILE_BYTES", "PIECE", "_WORTH_SKIPPING", "_MOST_CHUNKS"):
            monkeypatch.setattr(tiles, name, int(rng.choice([1, 3, 50, 400, 10**6])))
        check_selections(f"seed{seed}", write(tmp_path / f"seed{seed}", random_arrays(rng), rng), rng, None)


@pytest.mark.thorough
@every_format
def test_any_selection_equals_numpys_on_a_mesh(readers, write):
    for seed in range(5):
        rng = np.random.default_rng([seed, 1])
        check_selections(
            f"seed{seed}", write(readers / f"seed{seed}", random_arrays(rng), rng), rng, splitting(far.Mesh())
        )


def test_a_selection_that_makes_no_sense_is_refused(readers):
    np.savez(readers / "a.npz", x=np.ones(3, complex))
    np.save(readers / "scalar.npy", 1.0)
    for path, options, kind, complaint in [
        ("a.npz", {"names": ["y"]}, errors.NotFoundError, r"no tensor named 'y'.*\['x'\]"),
        ("a.npz", {"names": []}, errors.InvalidArgumentError, "names is empty"),
        ("a.npz", {"rows": 2}, errors.DTypeError, "rows is a slice"),
        ("a.npz", {"rows": slice(0, 2, 0)}, errors.InvalidArgumentError, "cannot be zero"),
        ("a.npz", {"dtype": far.float32}, errors.DTypeError, "imaginary"),
        ("scalar.npy", {"rows": slice(1)}, errors.InvalidArgumentError, "no dimensions"),
        ("scalar.npy", {"names": ["x"]}, errors.NotFoundError, "lone array"),
    ]:
        with readers.refusal(kind, complaint):
            far.load(path, **options)


def write_large(path, kind, x):
    if kind == "safetensors":
        safetensors.numpy.save_file({"x": x, "y": x}, path)
    elif kind == "zarr":
        for name in "xy":
            zarr.open_group(path).create_array(name, data=x, chunks=(len(x) // 6,), shards=x.shape, compressors=None)
    elif kind == "parquet":
        pq.write_table(pa.table({"x": x, "y": x}), path, len(x) // 6, use_dictionary=False, compression=None)
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            file["x"] = file.create_dataset(None, data=x, chunks=(len(x) // 6,))
            file["y"] = x
    else:
        with path.open("wb") as file:
            np.savez(file, y=x, x=x)


@pytest.mark.parametrize("kind", ["safetensors", "npz", "zarr", "hdf5", "parquet"])
def test_each_worker_reads_only_its_rows_of_what_is_wanted(readers, kind):
    write_large(readers / "watched", kind, x := np.arange(600_000))
    assert set(far.files.describe("watched")) == {"x", "y"}
    assert readers.reads()[0].total() < x.nbytes / 40
    assert_same(far.load("watched", names=["x"], device=far.Mesh()), {"x": x})
    shares = [own.total() / x.nbytes for own in readers.reads()]
    assert all(0.33 < share < 0.42 for share in shares), shares


@pytest.mark.thorough
@pytest.mark.parametrize("order", "CF")
def test_three_workers_load_what_none_of_them_could_alone(readers, order):
    np.save(readers / "a.npy", np.arange(14_400_000).reshape(-1, 100).copy(order))
    assert (readers / "a.npy").stat().st_size > 115e6
    with readers.refusal(errors.ResourceExhaustedError, "memory"):
        far.load("a.npy")
    loaded = far.load("a.npy", device=far.Mesh())
    assert is_split(loaded)
    np.testing.assert_array_equal(loaded[:, 7].numpy(), np.arange(7, 14_400_000, 100))
    del loaded
    assert far.load("a.npy", dtype=far.int32)[-1, -1].item() == 14_399_999


@pytest.mark.thorough
def test_the_client_imports_no_formats_library(readers):
    for kind in ("zarr", "hdf5", "parquet"):
        write_large(readers / kind, kind, np.arange(6))
    program = f"""
import sys, farside as far
with far.connect([{readers.workers[0].address!r}], device={W0!r}):
    print([far.load(kind)["x"].tolist()[-1] for kind in ("zarr", "hdf5", "parquet")])
print(sorted({{"zarr", "numcodecs", "h5py", "pyarrow"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[5, 5, 5]\n[]\n"
