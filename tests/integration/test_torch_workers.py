"""Workers with the torch back end: the whole op suite, and each feature that has to know about back ends."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mesh.test_random_programs import run_program
from ops.test_op_suite import GROUPS, check
from support.meshes import splitting
from support.op_cases import CASES
from support.op_modes import _eagerly_on, _laid_out_on

import farside as far
from farside import errors

PLUGIN = Path(__file__).parents[1] / "support" / "sample_plugin.py"
CUDA = pytest.param("GPU", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])


@pytest.fixture(scope="module")
def torch_cluster(tmp_path_factory):
    far.load_library(PLUGIN)
    with far.LocalCluster(2, backend="torch", plugins=PLUGIN, data_dir=tmp_path_factory.mktemp("torch")) as cluster:
        yield cluster


@pytest.fixture(params=["CPU", CUDA])
def devices(request, torch_cluster):
    """A torch device on each of two workers. The first is the default."""
    names = [f"/job:worker/replica:0/task:{task}/device:{request.param}:0" for task in (0, 1)]
    with far.connect(torch_cluster, device=names[0]):
        yield names


def _product(u, values, vh):
    rank = values.shape[-1]
    return (u[..., :rank] * values[..., None, :]) @ vh[..., :rank, :]


def _gram(x):
    return x.mT.conj() @ x


# Each LAPACK chooses the signs of its vectors, so these are compared by what the choice does not change.
INVARIANTS = {
    "linalg.eigh": lambda values, vectors: [values, _gram(vectors), _product(vectors, values, vectors.mT.conj())],
    "linalg.qr": lambda q, r: [_gram(q), q @ r, np.tril(r, -1)],
    "linalg.svd": lambda u, values, vh: [values, _gram(u), _gram(vh.mT), _product(u, values, vh)],
}


def check_up_to_signs(run, example, invariants):
    results = [result.numpy() for result in run(example.function, example.inputs)]
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in example.expected]
    for actual, expected in zip(invariants(*results), invariants(*example.expected), strict=True):
        tolerance = 32 * np.finfo(expected.dtype).eps * abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}..{names[-1]}")
@pytest.mark.parametrize("on_a_mesh", [False, True], ids=["alone", "mesh"])
def test_the_op_suite(devices, names, on_a_mesh):
    run = _laid_out_on(splitting(far.Mesh(devices))) if on_a_mesh else _eagerly_on(devices[0])
    for name in names:
        for example in CASES[name].examples(12 if on_a_mesh else 40):
            try:
                if name in INVARIANTS and example.expected is not None:
                    check_up_to_signs(run, example, INVARIANTS[name])
                else:
                    check(run, example, reordered=on_a_mesh)
            except BaseException as error:
                error.add_note(f"in {name}{[(x.dtype.name, x.shape) for x in example.inputs]} {example.keywords}")
                raise


def test_random_programs_on_a_mesh(devices):
    mesh = splitting(far.Mesh(devices, gather="refuse"))
    for seed in range(30):
        run_program(mesh, [seed])


@pytest.mark.parametrize("dtype", ["float32", "uint32"])
def test_large_tensors_move_in_every_direction(devices, dtype):
    array = np.arange(12_000_000).astype(dtype).reshape(3000, 4000)
    moved = (far.asarray(array).T + 1).to_device(devices[1]).to_device("/task:1/cpu:0")
    np.testing.assert_array_equal(moved.numpy(), array.T + 1)


def test_writes_and_views_keep_their_meaning(devices):
    x = far.zeros((3, 2))
    before, row = x + 0, x[1]
    reshaped = far.reshape(x, (6,))
    row += 5
    x[::-1, 0] = far.asarray([1.0, 2.0, 3.0])
    assert (x.tolist(), row.tolist()) == ([[3, 0], [2, 5], [1, 0]], [2, 5])
    assert not far.any(before) and not far.any(reshaped)
    assert "..." in repr(far.arange(10_000))


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: far.take(far.ones(3), far.asarray([3])), errors.OutOfRangeError),
        (lambda: far.linalg.inv(far.ones((2, 2))), np.linalg.LinAlgError),
        (lambda: far.linalg.cholesky(-far.eye(2)), np.linalg.LinAlgError),
        (lambda: far.asarray([2]) ** far.asarray([-1]), errors.InvalidArgumentError),
        (lambda: far.zeros(2**45), errors.ResourceExhaustedError),
        (lambda: far.execute("sample.misbehave", far.ones(2), how="write"), errors.InvalidArgumentError),
    ],
    ids=["index", "singular", "indefinite", "power", "memory", "plug-in"],
)
def test_a_failure_has_the_same_class_as_with_numpy_and_the_device_lives(devices, fail, kind):
    with pytest.raises(kind):
        fail().wait()
    far.clear_error()
    assert far.sum(far.ones(3)).item() == 3


def test_plugins_and_files(devices):
    cubes = far.execute("sample.cube", far.arange(3.0) + 1)
    far.save("state", {"a": cubes, "b": (cubes * 1j).to_device(devices[1]), "c": far.astype(cubes, far.uint16)})
    loaded = far.load("state")
    assert (loaded["a"] + loaded["b"] + loaded["c"]).tolist() == [2 + 1j, 16 + 8j, 54 + 27j]


def test_variables(devices):
    table = far.Variable(far.zeros((3, 2)))
    snapshot = table + 0
    table.assign_add(1.0)
    table.scatter_add(far.asarray([2, 2]), far.ones((2, 2)))
    far.wait()
    with far.Executor():
        assert (table[2].tolist(), snapshot[2].tolist()) == ([3, 3], [0, 0])


def _train(devices):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(32, 5)), rng.integers(0, 3, 32)
    with far.ParallelDevice(devices) as both:
        x, y = both.split(far.asarray(features)), both.split(far.asarray(labels))
        weights = [far.Variable(rng.normal(size=shape)) for shape in ((5, 8), (8, 3))]

        @far.function
        def step():
            with far.GradientTape() as tape:
                logits = far.nn.relu(far.tanh(x @ weights[0])) @ weights[1]
                loss = far.mean(far.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(0.1 * far.all_reduce(gradient))
            return far.all_reduce(loss)

        losses = [step() for _ in range(10)]
    return [both.unpack(loss)[0].item() for loss in losses]


def test_traced_parallel_training_gives_numpys_losses(devices, cluster):
    losses = _train(devices)
    with far.connect(cluster):
        np.testing.assert_allclose(losses, _train(["/job:worker/task:0", "/job:worker/task:1"]), rtol=1e-10)
    assert losses[-1] < losses[0]


def test_loops_and_branches(devices):
    @far.function
    def steps_to_one(n):
        def step(n, count):
            return far.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return far.while_loop(lambda n, count: n != 1, step, (n, far.zeros_like(n)))[1]

    assert steps_to_one(far.asarray(27)).item() == 111


@pytest.mark.parametrize("backend", [None, "numpy", "torch"])
def test_torch_is_imported_only_for_a_device_that_needs_it(backend):
    program = (
        "import sys, farside as far, farside_server\n"
        f"with farside_server.Server(listen='127.0.0.1:0', backend={backend!r}) as server:\n"
        "    with far.connect(server.target, device='/task:0') as context:\n"
        "        print(far.ones(1).item(), 'torch' in sys.modules, len(context.devices('GPU')))"
    )
    imports = backend == "torch" or (backend is None and os.path.exists("/dev/nvidiactl"))
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["1.0", str(imports), str(torch.cuda.device_count() * imports)]
