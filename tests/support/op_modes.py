"""The ways in which the op suite runs.

A mode is a context manager that takes pytest's `request`, for fixtures, and gives a function `run(function, inputs)`.
That puts the NumPy `inputs` on a device, calls `function` on them and gives the resulting list of tensors. To add a
mode, write one and name it in `MODES`.
"""

import contextlib

import numpy as np

import farside as far
from support.meshes import laid_out_at_random, splitting_mesh

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def _eagerly_on(device):
    def run(function, inputs):
        with far.device(device):
            results = function(*[far.asarray(x) for x in inputs])
        assert all(str(result.device) == device for result in results)
        return results

    return run


@contextlib.contextmanager
def local(request):
    yield _eagerly_on(CLIENT)


@contextlib.contextmanager
def remote(request):
    request.getfixturevalue("context")
    yield _eagerly_on(WORKER)


@contextlib.contextmanager
def remote_synchronous(request):
    request.getfixturevalue("context")
    with far.Executor(asynchronous=False):
        yield _eagerly_on(WORKER)


@contextlib.contextmanager
def parallel(request):
    request.getfixturevalue("context")
    device = far.ParallelDevice([WORKER, "/job:worker/task:1"])

    def run(function, inputs):
        results = [device.unpack(result) for result in _eagerly_on(str(device))(function, inputs)]
        for first, second in results:
            assert (first.shape, first.dtype) == (second.shape, second.dtype)
            assert first.numpy().tobytes() == second.numpy().tobytes()
        return [second for _, second in results]

    yield run


def _laid_out_on(mesh):
    rng = np.random.default_rng(len(mesh.devices))

    def run(function, inputs):
        with mesh:
            results = function(*[laid_out_at_random(x, mesh, rng) for x in inputs])
        assert all(result.device is mesh for result in results)
        return results

    return run


def _on_a_mesh(count):
    @contextlib.contextmanager
    def mode(request):
        request.getfixturevalue("context")
        yield _laid_out_on(splitting_mesh(count))

    return mode


@contextlib.contextmanager
def traced(request):
    request.getfixturevalue("context")
    yield lambda function, inputs: _eagerly_on(WORKER)(far.function(function), inputs)


@contextlib.contextmanager
def graph_from_bytes(request):
    def run(function, inputs):
        graph = far.Graph.from_bytes(far.function(function).trace(*inputs).to_bytes())
        return _eagerly_on(CLIENT)(graph, inputs)

    yield run


# Each with the number of examples that it runs for a case.
MODES = {
    "local": (local, 30),
    "remote": (remote, 12),
    "remote_synchronous": (remote_synchronous, 4),
    "traced": (traced, 5),
    "graph_from_bytes": (graph_from_bytes, 3),
    "parallel": (parallel, 3),
    "mesh_of_1": (_on_a_mesh(1), 4),
    "mesh_of_2": (_on_a_mesh(2), 12),
    "mesh_of_3": (_on_a_mesh(3), 4),
    "mesh_of_5": (_on_a_mesh(5), 12),
}
