"""The calls of `numpy_cases` give what they give in NumPy, wherever the arrays are and however they are passed."""

import contextlib
import functools
import os
import pickle
import re

import numpy as np
import pytest
from support.harness import W0, W1
from support.meshes import laid_out_at_random, splitting_mesh
from support.numpy_cases import CASES, COMPOSED
from support.numpy_checks import ARRAYS, as_ndarray, evaluate, failures, names_in

import farside as far
import farside.numpy as fnp
from farside.array_api import downloads

FUNCTIONS = [name for name in CASES if not name.startswith(".")]
DOWNLOADING = "vectorize|min_scalar_type"


def sample(step, start=0, names=CASES):
    """One call in `step`, and at least one of each function. Set FARSIDE_EVERY_CASE=1 for all."""
    if os.environ.get("FARSIDE_EVERY_CASE"):
        step, start = 1, 0
    return [call for name in names for call in CASES[name][start % len(CASES[name]) :: step]]


def assert_none(found):
    assert not found, "\n".join(found)


def putter(device):
    upload = functools.cache(lambda name: far.asarray(ARRAYS[name], device=device))
    return lambda name, value: as_ndarray(upload(name), value)


@pytest.fixture
def no_downloads(context, monkeypatch):
    monkeypatch.setattr(downloads, "FREE_BYTES", 0)
    monkeypatch.setattr(context._state, "downloads", "refuse")


def without(pattern, calls):
    return [call for call in calls if not re.search(pattern, call)]


@pytest.mark.thorough
def test_on_the_client():
    assert_none(failures(sample(1), putter(None)))


@pytest.mark.parametrize("step", [11, pytest.param(2, marks=pytest.mark.thorough)])
def test_on_a_worker(no_downloads, step):
    with far.device(W0):
        assert_none(failures(without(DOWNLOADING, sample(step, 1)), putter(W0), device=far.zeros(0).device))


def dispatching(kinds):
    found = {name: functools.reduce(getattr, name.split("."), np) for name in FUNCTIONS}
    return [name for name, function in found.items() if isinstance(function, kinds)]


def with_arrays(calls):
    """Those that are given an array as more than a size."""
    return [call for call in without(rf"{DOWNLOADING}|(zeros|ones)\(\[?J|fftfreq", calls) if names_in(call)]


@pytest.mark.parametrize("step", [23, pytest.param(3, marks=pytest.mark.thorough)])
def test_through_numpys_own_functions_with_helpers_made_beside_the_input(no_downloads, step):
    calls, device = with_arrays(sample(step, 2, dispatching((np.ufunc, type(np.sum))))), far.zeros(0, device=W1).device
    calls = without(r"out=\.\.\.|lexsort\(\[|roots\(E1", calls)  # NumPy does not pass these on.
    with far.placement_policy("explicit"):
        assert_none(failures(calls, putter(W1), namespace=np, device=device))


@pytest.mark.thorough
def test_with_no_scope_open_helpers_are_made_beside_the_input(no_downloads):
    device = far.zeros(0, device=W1).device
    with far.placement_policy("explicit"):
        assert_none(failures(with_arrays(sample(5)), putter(W1), device=device))


def plain_tensor(name, value):
    return value if isinstance(value, np.generic) else far.asarray(value)


def test_numpys_ufuncs_keep_plain_tensors_on_the_device(no_downloads):
    with far.device(W0):
        calls = without(r"\.T\b", with_arrays(sample(13, 3, dispatching(np.ufunc))))
        assert_none(failures(calls, plain_tensor, namespace=np, kind=far.Tensor))


@pytest.mark.parametrize("put", [plain_tensor, lambda name, value: value], ids=["tensors", "NumPy's arrays"])
def test_other_arrays_as_arguments(put):
    # Without the calls that use an ndarray's methods, own its data, or give back an argument that they computed.
    calls = without(r"[A-Z\])]\.\w|require.*'O'|out=OI\[|1j, False", sample(9, 1, FUNCTIONS))
    assert_none(failures(calls, put))


def test_lists_as_arguments():
    def numpy_takes(call):
        with contextlib.suppress(Exception):
            return evaluate(call, np, {name: ARRAYS[name].tolist() for name in names_in(call)}) is not None

    simple = [call for call in sample(3) if re.fullmatch(r"np\.[\w.]+\([-\w, =']*\)", call)]
    # NumPy converts the elements of a list without checking their kind, and has some ways of its own with lists.
    calls = without(
        r"\b[EKZ]|where=I|initial=|reduceat|(take|repeat)\(|trim_zeros|split|diff\(.*, 0, 0",
        filter(numpy_takes, simple),
    )
    assert_none(failures(calls, lambda name, value: value, prepare=lambda value: value.tolist()))


@pytest.mark.thorough
@pytest.mark.parametrize("composed", [False, True])
def test_on_a_mesh_with_random_layouts(no_downloads, composed):
    rng = np.random.default_rng(0)
    with splitting_mesh(3) as mesh, far.device(mesh):
        if composed:
            mesh._gathered = lambda call: pytest.fail(f"{call.op.name} gathers")
        calls = without(DOWNLOADING, sample(23, 0, [name for name in CASES if (name in COMPOSED) == composed]))
        assert_none(failures(calls, lambda name, value: as_ndarray(laid_out_at_random(value, mesh, rng), value)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
def test_elements_on_and_beside_the_edges_fall_in_numpys_bins(dtype):
    for count, limits in [(7, (-3, 4.1)), (100, (0, 10)), (333, (-0.7, 200))]:
        edges = np.histogram_bin_edges(np.zeros(0, dtype), count, limits)
        x = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)]).astype(dtype)
        for options in ({}, {"range": limits}):
            counts, found = map(np.asarray, fnp.histogram(x, count, **options))
            np.testing.assert_array_equal(found, np.histogram_bin_edges(x, count, **options))
            np.testing.assert_array_equal(counts, np.histogram(x, found)[0])


def test_the_classes():
    assert fnp.ndarray((2, 3), int).tolist() == [[0] * 3] * 2
    assert isinstance(fnp.zeros(1).flat, fnp.flatiter) and isinstance(fnp.add, fnp.ufunc)
    for name in ("nin", "nout", "nargs", "identity", "signature", "types", "ntypes", "__name__"):
        assert getattr(fnp.add, name) == getattr(np.add, name)
    assert pickle.loads(pickle.dumps(fnp.add)) is fnp.add


def test_files(context, tmp_path):
    with far.device(W0):
        x, path = fnp.asarray(ARRAYS["A"]), tmp_path / "x.npy"
        for write, read in [
            (lambda: fnp.save(path, x), fnp.load),
            (lambda: fnp.savetxt(path, x), fnp.loadtxt),
            (lambda: x.tofile(path), lambda path: fnp.fromfile(path).reshape(3, 4)),
            (lambda: x.dump(path), lambda path: fnp.load(path, allow_pickle=True)),
        ]:
            write()
            assert read(path).device is x.device and fnp.array_equal(read(path), x)
        for write in (fnp.savez, fnp.savez_compressed):
            write(tmp_path / "x.npz", x, y=x.T)
            with fnp.load(tmp_path / "x.npz") as archive:
                assert fnp.array_equal(archive["y"].T, archive["arr_0"])
