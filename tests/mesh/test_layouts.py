"""Making a mesh, getting tensors onto it and off it, and the layouts that ops choose."""

import warnings

import numpy as np
import pytest
from support.harness import W0, W1
from support.meshes import MEMBERS, bytes_moved, described

import farside as far
from farside.errors import AxisError, DataMovementWarning, DTypeError, FailedPreconditionError, InvalidArgumentError

LARGE = np.arange(1000.0 * 60).reshape(1000, 60)


def test_the_default_mesh_has_the_first_cpu_of_each_worker(context):
    mesh = far.Mesh()
    assert sorted(map(str, mesh.devices)) == sorted(str(d) for d in context.devices() if str(d).endswith("CPU:0"))
    with far.device(str(mesh)):
        assert far.ones(3).device is mesh
        assert mesh in far.__array_namespace_info__().devices()


def test_bad_meshes_are_refused(context):
    for devices, words in [([], "at least one"), ([W0, W0], "twice"), ([W0, "/job:localhost"], "workers' devices")]:
        with pytest.raises(InvalidArgumentError, match=words):
            far.Mesh(devices)
    with pytest.raises(DTypeError, match="list of devices"):
        far.Mesh(W0)
    with pytest.raises(InvalidArgumentError, match="'refuse'"):
        far.Mesh(gather="never")
    context.close()
    with pytest.raises(FailedPreconditionError, match="connect"):
        far.Mesh()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((), None),
        ((32767,), None),
        ((32768,), (0, 10923, 10923, 10922)),
        ((11, 3000), (1, 1000, 1000, 1000)),
        ((12, 3000), (0, 4, 4, 4)),
        ((8, 9, 11, 10, 11), (2, 4, 4, 3)),
    ],
)
def test_new_tensors_are_replicated_or_split_evenly(mesh, shape, expected):
    whole = np.ones(shape)
    made = [far.ones(shape), far.full(shape, 1.0), far.asarray(whole), far.ones(shape, device=W1).to_device(mesh)]
    for x in [*made, far.random.default_rng(0).random(shape)]:
        assert (x.shape, x.device, described(x)) == (shape, mesh, expected)
    for x in made:
        np.testing.assert_array_equal(x.numpy(), whole, strict=True)


def test_shard_does_as_it_is_told(mesh):
    other = far.Mesh(MEMBERS[1:5])
    sources = [LARGE, far.asarray(LARGE, device=W0), far.asarray(LARGE), far.shard(LARGE, other, 1), LARGE[:, ::-1]]
    for x in sources:
        for axis, sizes, expected in [
            (0, [0, 999, 1], (0, 0, 999, 1)),
            (-1, None, (1, 20, 20, 20)),
            (None, None, None),
        ]:
            y = far.shard(x, mesh, axis, sizes=sizes)
            assert (y.device, described(y)) == (mesh, expected)
            np.testing.assert_array_equal(y.numpy(), np.asarray(x))
    assert described(far.shard([1, 2], sizes=(0, 0, 2))) == (0, 0, 0, 2)
    assert far.shard(sources[3]).device is other


def test_shard_refuses_what_does_not_fit(mesh):
    for options, error, words in [
        ({"sizes": (1, 5)}, InvalidArgumentError, "3 numbers"),
        ({"sizes": (1, 1, 1)}, InvalidArgumentError, "add up to the 6"),
        ({"sizes": (7, -1, 0)}, InvalidArgumentError, "negative"),
        ({"sizes": (2.0, 2, 2)}, DTypeError, "integer"),
        ({"axis": 1}, AxisError, "out of range"),
        ({"axis": None, "sizes": (2, 2, 2)}, InvalidArgumentError, "replicated"),
        ({"mesh": W0}, InvalidArgumentError, "needs a mesh"),
    ]:
        for x in (far.arange(6), np.arange(60_000)[:6]):
            with pytest.raises(error, match=words):
                far.shard(x, **options)
    for function in (far.layout, far.shards):
        with pytest.raises(InvalidArgumentError, match="on a mesh"):
            function(far.ones(2, device=W0))


def test_join_and_shards_move_nothing_and_share_nothing(mesh):
    parts = [far.full((n, 20_000), float(n), device=device) for n, device in zip((2, 0, 3), mesh.devices, strict=True)]
    with bytes_moved() as moved, far.device(None):
        x = mesh.join(parts)
        first, _, last = far.shards(x)
        parts[0] += 10
        first += 100
        x += 1
    assert moved.total == 0
    assert described(x) == (0, 2, 0, 3)
    assert [y[:, 0].tolist() for y in (x, first, last)] == [[3, 3, 4, 4, 4], [102, 102], [3, 3, 3]]
    assert described(mesh.join([np.ones((2, 1)), np.ones((2, 2)), [[1.0], [1.0]]], axis=-1)) == (1, 1, 2, 1)
    for tensors, error in [(parts[:2], InvalidArgumentError), (x, DTypeError), ([[1], [1.0], [1]], DTypeError)]:
        with pytest.raises(error):
            mesh.join(tensors)


def test_a_tensor_on_a_mesh_is_one_array(mesh):
    x = far.shard(far.arange(6.0))
    assert (x - x.mean()).tolist() == [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]
    assert x.shape == (6,) and float(x.sum()) == 15 and x.max() > 4 and [float(y) for y in x] == x.tolist()


def test_ops_choose_layouts(mesh):
    x, rows = far.shard(LARGE, sizes=(700, 0, 300)), far.shard(LARGE[:, :1])
    for y in (x + 1, rows * x, x + far.shard(LARGE, axis=1), x + LARGE, far.zeros_like(x), x @ far.eye(60), x[:, ::2]):
        assert described(y) == (0, 700, 0, 300)
    assert described(x[650:750]) == (0, 50, 0, 50)
    assert described(x.T) == (1, 700, 0, 300)
    assert described(x.reshape(-1)) == (0, 42_000, 0, 18_000)
    assert described(x[x[:, 0] % 120 == 0]) == (0, 350, 0, 150)
    assert [described(y) for y in (x.sum(), x.sum(axis=0), x.max(axis=1), x.T @ x, x[3], x[3, 3])] == [None] * 6
    assert described(far.ones((900, 1)) * far.ones(900)) == (0, 300, 300, 300)
    replicated = far.shard(LARGE, axis=None)
    replicated += x
    assert described(replicated) is described(replicated * 2) is None


def test_shifted_slices_move_only_their_edges(mesh):
    u = far.asarray(LARGE)
    with bytes_moved() as moved:
        u[1:-1] = u[:-2] + u[2:]
    assert 0 < moved.total <= 6 * LARGE[0].nbytes
    np.testing.assert_array_equal(u.numpy()[1:-1], LARGE[:-2] + LARGE[2:])


def test_views_write_through(mesh):
    x, expected = far.asarray(LARGE), LARGE.copy()
    for array in (x, expected):
        view = array[300:700:3][::-1, 5:]
        view += 1
        view[7] = array[0, 5:]
        array[400:500] *= 2
    np.testing.assert_array_equal(x.numpy(), expected)
    assert described(x) == (0, 334, 333, 333)


def test_a_tensor_leaves_for_another_device(mesh):
    x = far.asarray(LARGE)
    for device in (W1, "/job:localhost", far.Mesh(MEMBERS[3:5])):
        np.testing.assert_array_equal(x.to_device(device).numpy(), LARGE)
    with far.device(W0):
        assert str((x + 1).device) == W0
        with far.placement_policy("explicit"), pytest.raises(InvalidArgumentError, match="forbids"):
            x + 1
    with far.placement_policy("explicit"):
        assert float(far.sort(x.reshape(-1))[-1]) == LARGE.max()
        with pytest.raises(InvalidArgumentError, match="forbids"):
            x + far.ones(LARGE.shape, device=W0)
    pair = far.ParallelDevice([W0, W1])
    with pair:
        assert [float(y) for y in pair.unpack(far.max(x))] == [LARGE.max()] * 2
    with pytest.raises(InvalidArgumentError, match="unpack"):
        x + pair.pack([1.0, 2.0])


def test_a_large_gather_follows_the_policy(context):
    def invert(mesh, size=1025):
        with mesh:
            return far.linalg.inv(far.eye(size) * 2)

    mesh = far.Mesh()
    with pytest.warns(DataMovementWarning, match=r"linalg.inv.*8\.02 MiB.*test_layouts.py:\d+") as caught:
        results = [invert(mesh) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert float(results[1].sum()) == 1025 / 2 and described(results[1])[0] == 0
    with warnings.catch_warnings(action="error"):
        invert(far.Mesh(gather="allow"))
        invert(far.Mesh(gather="refuse"), 1024)
    with pytest.raises(FailedPreconditionError, match="refuse") as refusal:
        invert(far.Mesh(gather="refuse"))
    assert refusal.value.op == "linalg.inv" and refusal.value.call_site.startswith(__file__)
    x = far.ones((1025, 1025), device=far.Mesh(gather="refuse"))
    with far.device(W0), pytest.raises(FailedPreconditionError, match="to_device"):
        x + 1
    assert far.clear_error() is None


def test_a_tensor_shows_its_layout(mesh):
    x = far.asarray(LARGE)
    with bytes_moved() as moved:
        assert str(x) == str(LARGE)
    assert moved.total < 20_000
    assert repr(x).endswith("layout=Layout(axis=0, sizes=(334, 333, 333)))")
    assert "replicated" in repr(x.sum()) and "replicated" in far.Variable(x.sum())._repr_html_()
    assert all(text in x._repr_html_() for text in ("split along axis 0", "334:667", W1))
    assert W1 in mesh._repr_html_() and W1 in repr(mesh)
    assert "<table>" not in far.ones(2, device=W0)._repr_html_()


@pytest.mark.parametrize("name", ["c.npy", "fortran.npy", "packed.npz", "saved.safetensors"])
def test_each_device_loads_its_own_part(fleet, tmp_path, monkeypatch, name):
    arrays = {"tall": LARGE, "wide": LARGE.reshape(2, 3, -1), "small": LARGE[:2]}
    monkeypatch.chdir(tmp_path)
    np.save("c.npy", LARGE.astype(">f8"))
    np.save("fortran.npy", np.asfortranarray(LARGE))
    np.savez_compressed("packed.npz", **arrays)
    far.save("saved.safetensors", arrays)
    fleet.connect(*fleet.workers(2, "--data-dir", tmp_path))
    with far.Mesh(), bytes_moved() as moved:
        loaded = far.load(name)
    assert moved.total < 2000
    for key, x in loaded.items() if isinstance(loaded, dict) else [("tall", loaded)]:
        assert described(x) == {"tall": (0, 500, 500), "wide": (2, 5000, 5000), "small": None}[key]
        np.testing.assert_array_equal(x.numpy(), arrays[key], strict=True)


def test_a_device_that_does_not_see_the_file_is_named(fleet, tmp_path):
    np.save(tmp_path / "x.npy", LARGE)
    fleet.connect(fleet.worker("--data-dir", tmp_path), fleet.worker())
    with pytest.raises(far.errors.NotFoundError, match=r"task:1.* does not see"):
        far.load("x.npy", device=far.Mesh())
