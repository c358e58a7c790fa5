"""Checkpoints of tensors on a mesh or a parallel device, and of random streams."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support.components import assert_everywhere, lists
from support.harness import W0, W1, in_thread
from support.held_workers import MEMORY_LIMIT
from support.meshes import bytes_moved, described, laid_out_at_random, splitting

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.checkpoints import loading

KEPT = Path(__file__).parents[1] / "data" / "checkpoint_v2"
DEVICES = [W0, W1, "/task:0/cpu:1", "/task:1/cpu:1"]
TABLE = np.arange(70).reshape(10, 7)

either_format = pytest.mark.parametrize("format", ["safetensors", "zarr"])


def mesh_of(count):
    return splitting(far.Mesh(DEVICES[:count]))


def assert_same(tensor, expected):
    found = np.asarray(tensor.numpy())
    assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


@either_format
@pytest.mark.parametrize("seed", [0, *[pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6)]])
def test_any_layout_loads_onto_any_other(data, format, seed):
    rng = np.random.default_rng(seed)
    dtypes = [bool, np.uint8, np.float16, np.complex128, *[far.bfloat16] * (format == "safetensors")]
    shapes = [(), (0, 3), (1,), (11,), (5, 7), (2, 1, 9), (4, 0), (6, 5, 3)]
    arrays = {
        f"t{number}": rng.integers(0, 100, shape).astype(dtypes[(number + seed) % len(dtypes)])
        for number, shape in enumerate(shapes)
    }
    mesh = mesh_of(4 - seed % 3)
    far.save("state", {name: laid_out_at_random(x, mesh, rng) for name, x in arrays.items()}, format=format)
    assert far.files.describe("state", device=mesh) == {n: far.TensorSpec(x.shape, x.dtype) for n, x in arrays.items()}
    for device in (W1, mesh_of(3)):
        loaded = far.load("state", device=device)
        assert list(loaded) == list(arrays)
        for name, array in arrays.items():
            assert_same(loaded[name], array)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_selection_is_taken_across_the_shards(data, axis):
    x = far.shard(TABLE, mesh_of(4), axis, sizes=[1, 0, 4, TABLE.shape[axis] - 5])
    far.save("state", {"other": x + 1, "x": x, "step": 7})
    for rows in (slice(3, 8), slice(None, None, -3), slice(-2, 99), slice(4, 4), slice(0, 10, 9)):
        for device in (W1, mesh_of(3)):
            loaded = far.load("state", names=["step", "x"], rows=rows, dtype=far.float32, device=device)
            assert list(loaded) == ["step", "x"] and loaded["step"].item() == 7
            assert_same(loaded["x"], TABLE[rows].astype(np.float32))


def test_each_worker_writes_its_shards_under_names_that_are_free(data):
    far.save("state", {"x": far.shard(TABLE[:4], mesh_of(4)), "x#0": 5})
    first, second = [safetensors.numpy.load_file(part) for part in sorted((data / "state.parts").iterdir())]
    assert first.pop("x#0") == 5
    assert [[shard[0, 0] for _, shard in sorted(part.items())] for part in (first, second)] == [[0, 14], [7, 21]]
    assert far.load("state", device=W0)["x#0"].item() == 5


def test_only_a_checkpoint_that_needs_it_has_version_2(data):
    def version(value):
        far.save("state", {"x": value, "y": far.ones(1, device=W1)})
        with safetensors.safe_open(data / "state", "numpy") as file:
            return file.metadata()["farside.format"]

    assert [version(far.shard(TABLE, mesh_of(2), axis)) for axis in (0, None)] == ["2", "1"]
    assert version(np.random.default_rng()) == "2"


@either_format
def test_variables_views_and_numpy_arrays_on_a_mesh(data, format):
    with mesh_of(3) as mesh:
        variable = far.Variable(far.shard(TABLE, mesh))
        array = fnp.asarray(TABLE).copy()
        view = array[1::2]
        array *= 2
        variable.assign_add(1)
        state = {"variable": variable, "view": view, "turned": far.shard(TABLE, mesh).T[::-1, ::2]}
        far.save("state", state, format=format)
        variable.assign(0 * variable)
        loaded = far.load("state")
        variable.assign(loaded["variable"])
    assert_same(variable, TABLE + 1)
    assert_same(loaded["view"], 2 * TABLE[1::2])
    assert_same(loaded["turned"], TABLE.T[::-1, ::2])


def test_replicas_are_saved_once_and_load_onto_any_number(data):
    with far.ParallelDevice(DEVICES[:2]):
        weights = far.Variable(far.asarray([1.0, np.nan]))
    far.save("state", {"weights": weights})
    assert list(safetensors.numpy.load_file(data / "state")) == ["weights"]
    assert_everywhere(far.load("state", device=far.ParallelDevice(DEVICES))["weights"], [1.0, np.nan])


def test_components_that_differ_come_back_as_components_or_as_rows(data):
    three = far.ParallelDevice(DEVICES[:3])
    far.save("state", {"x": far.Variable(three.pack(list(TABLE[:3]))), "zero": three.pack([0.0, -0.0, 0.0])})
    others = far.ParallelDevice(DEVICES[1:])
    loaded = far.load("state", rows=slice(1, 3), device=others)
    assert loaded["x"].device is others and lists(loaded["x"]) == TABLE[:3, 1:3].tolist()
    assert lists(far.signbit(loaded["zero"])) == [False, True, False]
    for device in (W0, mesh_of(2)):
        assert_same(far.load("state", device=device)["x"], TABLE[:3])
    with pytest.raises(errors.InvalidArgumentError, match="'x' onto 2 components, since it was saved from 3"):
        far.load("state", device=far.ParallelDevice(DEVICES[:2]))


@either_format
def test_random_streams_go_on_with_the_same_numbers(data, format):
    streams = {
        "farside": far.random.default_rng(1),
        "ours": fnp.random.default_rng(2),
        "our legacy": fnp.random.RandomState(3),
        "legacy": np.random.RandomState(4),
        **{
            bits: np.random.Generator(getattr(np.random, bits)(5))
            for bits in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
        },
    }

    def draw(stream):  # Each leaves something over in the stream: a normal, or half of a word.
        integers = getattr(stream, "integers", None) or stream.randint
        return stream.normal(size=3).tolist(), integers(0, 1000, 3, dtype=np.int32).tolist()

    with far.device(W0):
        for stream in streams.values():
            draw(stream)
            stream.random(100_000)
        far.save("state", streams, format=format)
        loaded = far.load("state")
        assert {name: (type(own), draw(own)) for name, own in loaded.items()} == {
            name: (type(own), draw(own)) for name, own in streams.items()
        }
        assert list(far.load("state", names=["ours"])) == ["ours"]


def test_a_stream_of_a_parallel_device_goes_on_in_each_component(data):
    with far.ParallelDevice(DEVICES[:2]):
        stream = far.random.default_rng(1)
        stream.random(2)
        far.save("state", {"stream": stream})
        first, second = lists(stream.random(2))
        assert first != second and lists(far.load("state")["stream"].random(2)) == [first, second]
    assert far.load("state", device=W0)["stream"].random(2).tolist() == first


def test_streams_and_tensors_come_from_the_same_save(data, monkeypatch):
    def save(seed):
        far.save("state", {"seed": far.asarray(seed, device=W0), "stream": np.random.default_rng(seed)})

    def replace_first(*args, **kwargs):
        monkeypatch.undo()
        save(2)
        return loading._run(*args, **kwargs)

    save(1)
    monkeypatch.setattr(loading, "_run", replace_first)
    loaded = far.load("state", device=W0)
    assert (loaded["seed"].item(), loaded["stream"].random()) == (2, np.random.default_rng(2).random())


@pytest.mark.parametrize(
    "extras",
    [
        {"split": {"x": {"axis": 5, "parallel": False, "keys": ["x", "x"]}}},
        {"split": {"x": {"axis": 0, "parallel": False, "keys": ["absent"]}}},
        {"split": {"x": {"axis": 0, "parallel": False, "keys": []}}},
        {"split": []},
        {"streams": {"rng": {"kind": "numpy", "bits": "seed", "legacy": False, "words": []}}},
        {"streams": {"rng": {"kind": "numpy", "bits": "PCG64", "legacy": False, "words": [0] * 8}}},
        {"streams": {"rng": 3}},
    ],
)
def test_malformed_extras_are_corrupt(data, extras):
    metadata = {"farside.format": "2", "farside.extras": json.dumps(extras)}
    safetensors.numpy.save_file({"x": TABLE}, data / "state", metadata)
    with pytest.raises(errors.DataLossError, match="corrupt"):
        far.load("state", device=W0)


@either_format
def test_saving_and_loading_under_a_tape_and_in_a_traced_function(data, format):
    mesh = mesh_of(3)
    x = far.shard(TABLE * 1.0, mesh)
    with far.GradientTape() as tape:
        tape.watch(x)
        far.save("state", {"twice": 2 * x}, format=format)
        total = far.sum(x * far.load("state", device=mesh)["twice"])
    assert_same(tape.gradient(total, x), TABLE * 2.0)
    assert_same(far.function(lambda x: x + far.load("state", device=mesh)["twice"])(x), TABLE * 3.0)
    with pytest.raises(errors.InvalidArgumentError, match="outside a traced function"):
        far.function(lambda x: far.save("state", {"x": x}, format=format))(x)


def test_threads_that_save_to_one_path_each_load_a_whole_checkpoint(data):
    mesh = mesh_of(3)

    def save_and_load(value):
        for _ in range(3):
            far.save("state", {"x": far.full(9, value, device=mesh), "value": value})
            loaded = far.load("state", device=mesh)
            assert loaded["x"].tolist() == [loaded["value"].item()] * 9

    for thread in [in_thread(lambda value=value: save_and_load(value)) for value in range(2)]:
        thread.result()


def test_a_checkpoint_of_version_2_opens(monkeypatch):
    """These files are never written again: every release has to read them as they are."""
    monkeypatch.chdir(KEPT)
    loaded = far.load("state.safetensors")
    draws = [loaded.pop(name).random(1).tolist() for name in ("farside", "farside.numpy", "numpy")]
    assert draws == [[0.835874255769237], [0.2984911434141233], [0.8553265758562686]]
    assert {name: (tensor.dtype.name, tensor.tolist()) for name, tensor in loaded.items()} == {
        "rows": ("bfloat16", [[0, 1], [2, 3], [4, 5]]),
        "columns": ("complex128", [[1 + 2j, -3j, 4]]),
        "components": ("int64", [[1, 2], [3, 4]]),
        "step": ("int64", 7),
    }


@pytest.mark.thorough
@either_format
def test_more_than_any_worker_can_hold_is_saved_and_loaded_past_the_client(held, format):
    count, mesh = 3 * MEMORY_LIMIT // 16 + 5, far.Mesh()  # half of each worker's memory
    x = far.arange(count, device=mesh)
    with bytes_moved() as moved:
        far.save("state", {"x": x}, format=format)
        del x
        x = far.load("state", device=mesh)["x"]
    assert moved.total <= (format == "zarr") * (8 << 20)  # parts of the two chunks that lie across shards
    assert described(x)[0] == 0 and far.sum(x).item() == count * (count - 1) // 2
    del x
    with pytest.raises(errors.ResourceExhaustedError):
        far.load("state", device=W1)
    assert far.load("state", rows=slice(None, None, 1 << 20), device=W1)["x"].tolist() == [*range(0, count, 1 << 20)]
    traffic = held.context.traffic()
    assert traffic.bytes_sent + traffic.bytes_received < 200_000


@pytest.mark.thorough
def test_a_lost_worker_fails_a_save_and_the_others_load_the_last_one(held):
    mesh = splitting(far.Mesh())
    far.save("state", {"x": far.shard(TABLE, mesh)})
    newer = far.shard(TABLE + 1, mesh)
    with held.holding(2, "move .*") as reached:
        saving = in_thread(lambda: far.save("state", {"x": newer}))
        reached()
        held.workers[2].kill()
    with pytest.raises(errors.UnavailableError, match="task:2"):
        saving.result()
    far.clear_error()
    with pytest.raises(errors.UnavailableError, match="task:2"):
        far.load("state", device=mesh)
    far.clear_error()
    assert_same(far.load("state", device=splitting(far.Mesh([W0, W1])))["x"], TABLE)


@pytest.mark.thorough
def test_workers_that_share_no_storage(fleet, tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    fleet.connect(*[fleet.worker("--data-dir", folder) for folder in folders])
    three, two = splitting(far.Mesh()), splitting(far.Mesh([W1, W0]))
    parallel = far.ParallelDevice([W0, W1])
    for _ in range(2):
        far.save("state", {"x": far.shard(TABLE, three), "y": far.shard(TABLE, two, 1), "p": parallel.pack([1, 2])})
    assert [len(list((folder / "state.parts").iterdir())) for folder in folders] == [1, 1, 1]
    for device in (three, two, W1):
        loaded = far.load("state", names=["x", "y"], rows=slice(8, 0, -2), dtype=far.int8, device=device)
        for name in "xy":
            assert_same(loaded[name], TABLE[8:0:-2].astype(np.int8))
    assert lists(far.load("state", device=far.ParallelDevice([W1, "/task:2"]))["p"]) == [1, 2]

    np.save(folders[0] / "table.npy", TABLE)
    with pytest.raises(errors.NotFoundError, match=r"task:1\S* does not see it .*share a data directory"):
        far.load("table.npy", device=three)
    np.save(folders[1] / "table.npy", -TABLE)
    with pytest.raises(errors.NotFoundError, match=r"task:1\S* has another file of that name"):
        far.load("table.npy", device=three)
    assert_everywhere(far.load("table.npy", device=parallel), TABLE)

    with pytest.raises(errors.FailedPreconditionError, match=r"one data directory.*task:1"):
        far.save("table.zarr", {"x": far.shard(TABLE[:6], splitting(far.Mesh([W0, W1])))}, format="zarr")
    assert sorted(entry.name for entry in folders[0].iterdir()) == ["state", "state.parts", "table.npy"]

    next((folders[2] / "state.parts").iterdir()).unlink()
    with pytest.raises(errors.NotFoundError, match=r"the part of 'state' that \S*task:2 wrote"):
        far.load("state", device=two)
