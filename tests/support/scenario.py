"""A client that uses each part of the wire protocol on two workers, and checks the values against NumPy.

Every release runs it, so it keeps to the public API of the oldest.

python -m support.scenario connect ADDRESS ROOT ADDRESS ROOT    on running workers, with the token in SCENARIO_TOKEN
python -m support.scenario launch ROOT PYTHONPATH               on workers that a launcher starts from that path

Each ROOT is the folder whose code a worker should be running.
"""

import contextlib
import importlib
import io
import json
import logging
import os
import sys
import uuid
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import farside as far
from farside import errors
from support.source_plugin import check_worker

TASKS = ["/job:worker/task:0", "/job:worker/task:1"]
BOTH_WAYS = [TASKS, TASKS[::-1]]

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(6, 4)), RNG.normal(size=(4, 3))
# Over 4 MiB, so it travels beside the stream of ops, and no whole number of chunks.
LARGE = RNG.integers(0, 256, (9 << 20) + 3, dtype=np.uint8)


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"{kind.__name__} was not raised")


def small_transfers(context):
    dtypes = ("bool", "int8", "uint64", "float16", "float32", "complex128")
    arrays = [np.abs(X * 9).astype(dtype) for dtype in dtypes] + [np.array(2.5), np.zeros((0, 3)), X.T]
    for here, there in BOTH_WAYS:
        for array in arrays:
            tensor = far.asarray(array, device=here)
            assert_array_equal(tensor.numpy(), array, strict=True)
            assert_array_equal(tensor.to_device(there).numpy(), array, strict=True)


def large_transfers(context):
    log, logger = io.StringIO(), logging.getLogger("farside.transfer")
    logger.addHandler(logging.StreamHandler(log))
    logger.setLevel(logging.DEBUG)
    for here, there in BOTH_WAYS:
        before = context.worker_status(here).peer_bytes_sent
        copy = far.asarray(LARGE, device=here).to_device(there)
        assert np.array_equal((copy + 1).numpy(), LARGE + 1)
        assert context.worker_status(here).peer_bytes_sent - before >= LARGE.nbytes
    shared = sys.platform == "linux" and os.environ.get("FARSIDE_SHARED_MEMORY") != "0"
    assert log.getvalue().count("through shared memory") == (4 if shared else 0), log.getvalue()
    traffic = context.traffic()
    assert min(traffic.bytes_sent, traffic.bytes_received) >= 2 * LARGE.nbytes


def ops(context):
    for task in TASKS:
        x = far.asarray(X, device=task)
        assert_allclose(far.sum(far.tanh(x @ W)[1:, ::-1], axis=0).numpy(), np.tanh(X @ W)[1:, ::-1].sum(axis=0))
        assert_allclose(far.linalg.svdvals(x).numpy(), np.linalg.svdvals(X))
        assert_array_equal(x[x > 0].numpy(), X[X > 0])  # only the worker knows this shape
        x[0] = 7.0
        assert_array_equal(x.numpy(), np.vstack([np.full(4, 7.0), X[1:]]))
    first, second = (far.random.default_rng(1).normal(size=50, device=task).numpy() for task in TASKS)
    assert_array_equal(first, second)


def failure(context):
    for here, there in BOTH_WAYS:
        x, total = far.asarray(X, device=here), far.Variable(far.zeros((1, 4), device=there))
        far.wait()

        # One call issues the failure and all that follows it, so the client cannot hear of it halfway.
        @far.function
        def step(x, rows, total=total, there=there):
            total.assign_add(far.take(x, rows, axis=0).to_device(there))

        with raises(errors.OutOfRangeError):
            step(x, far.asarray([99], device=here))
            far.wait()
        report = far.clear_error()
        assert type(report.error) is errors.OutOfRangeError
        assert (report.error.op, report.error.device) == ("take", x.device.name)
        assert report.error.call_site.startswith(__file__)
        assert [variable is total for variable in report.missed_updates] == [True]
        assert (report.other_errors, report.unknown_ops) == ([], [])
        assert_array_equal(total.numpy(), np.zeros((1, 4)))

        with raises(errors.SingularMatrixError):
            far.linalg.inv(far.zeros((2, 2), device=here)).to_device(there).numpy()
        assert far.clear_error().error.device == x.device.name

        step(x, far.asarray([2], device=here))
        assert_array_equal(total.numpy(), X[2:3])
        assert far.clear_error() is None


def variables(context):
    for task in TASKS:
        name = uuid.uuid4().hex
        with far.device(task):
            variable = far.Variable(X, shared_name=name)
            same = far.Variable(np.zeros_like(X), shared_name=name)
        snapshot = variable + 0
        variable.assign_add(X)
        variable.scatter_add([1, 1], np.ones((2, 4)))
        expected = 2 * X
        expected[1] += 2
        assert_allclose(same.numpy(), expected)
        assert_array_equal(snapshot.numpy(), X)


def tape(context):
    for here, there in BOTH_WAYS:
        w = far.Variable(far.asarray(W, device=here))
        with far.GradientTape() as recording:
            hidden = far.nn.relu(far.asarray(X, device=here) @ w)
            loss = far.sum(far.tanh(hidden.to_device(there)))
        assert_allclose(recording.gradient(loss, w).numpy(), X.T @ ((X @ W > 0) / np.cosh(X @ W) ** 2))


def traced_function(context):
    for here, there in BOTH_WAYS:

        @far.function
        def pipeline(x, large, here=here, there=there):
            y = far.tanh(x @ W).to_device(there)
            _, y = far.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (far.asarray(0, device=there), y))
            return y.to_device(here) + 1, far.sum(large.to_device(there))

        large = far.asarray(LARGE, device=here)
        for x in (X, -X):
            y, total = pipeline(far.asarray(x, device=here), large)
            assert_allclose(y.numpy(), np.tanh(x @ W) * 8 + 1)
            assert total.item() == LARGE.sum()


def collectives(context):
    device = far.ParallelDevice(TASKS)
    for whole in (X, RNG.normal(size=(2, 700_001))):
        halves, tensor = np.split(whole, 2), device.split(whole)
        for result, expected in [
            (far.all_reduce(tensor), halves[0] + halves[1]),
            (far.all_gather(tensor), whole),
            (far.broadcast(tensor, 1), halves[1]),
        ]:
            for component in device.unpack(result):
                assert np.array_equal(component.numpy(), expected)


def checkpoints(context):
    for here, there in BOTH_WAYS:
        far.save("run/state.safetensors", {"x": far.asarray(X, device=here), "w": far.asarray(W, device=there)})
        state = far.load("run/state.safetensors", device={"x": there, "w": here})
        assert_array_equal(state["x"].numpy(), X)
        assert_array_equal(state["w"].numpy(), W)
        assert "state.safetensors" in far.files.listdir("run", device=here)
        far.files.rmtree("run", device=there)
        with raises(errors.NotFoundError):
            far.load("run/state.safetensors", device=here)


def profile(context):
    with far.profile() as recorded:
        far.cos(far.sin(far.asarray(X, device=TASKS[0])).to_device(TASKS[1])).wait()
    recorded.save("trace.json")
    names = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert {"sin", "cos", "receive"} <= names, names
    assert "cos" in recorded.summary()


def metrics_and_status(context):
    series = 'farside_ops_total{op="arange"}'
    for task in TASKS:
        assert context.check_alive(task)
        count, before = context.metrics(task).get(series, 0), context.worker_status(task)
        held = far.arange(100_000, device=task).wait()
        metrics, after = context.metrics(task), context.worker_status(task)
        assert metrics[series] == count + 1 and series in str(metrics)
        assert after.ops_executed > before.ops_executed
        assert after.live_bytes >= held.size * 8 and after.live_tensors >= 1 and after.clients >= 1
        assert metrics["farside_memory_limit_bytes"] == after.memory_limit


STEPS = [
    small_transfers,
    large_transfers,
    ops,
    failure,
    variables,
    tape,
    traced_function,
    collectives,
    checkpoints,
    profile,
    metrics_and_status,
]


def connect(*workers):
    addresses, roots = list(workers[::2]), workers[1::2]
    for address in addresses:
        for token in (None, "not the token"):
            with raises(errors.UnauthenticatedError):
                far.connect([address], token=token)
    with far.connect(addresses, token=os.environ["SCENARIO_TOKEN"]) as context:
        for step in STEPS:
            step(context)
        for task, root in zip(TASKS, roots, strict=True):
            check_worker(task, root)


def launch(root, path):
    # A launcher speaks to a worker through its command line and standard streams, the same on one machine as over ssh
    # to another that has another version. LocalCluster gives its workers this process's sys.path.
    importlib.import_module("farside_protos")
    sys.path[:0] = path.split(os.pathsep)
    options = {"devices": 2, "threads": 1, "memory_limit": "256MiB", "backend": "numpy", "data_dir": "."}
    if hasattr(far, "remote"):
        options["allow_code"] = False  # as the other launchers have it, which alone can meet another version
    with far.LocalCluster(2, plugins=["support.source_plugin"], **options) as cluster, far.connect(cluster) as context:
        assert len(context.devices()) == 4
        assert context.worker_status(TASKS[0]).memory_limit == 256 << 20
        small_transfers(context)
        checkpoints(context)
        for task in TASKS:
            check_worker(task, root)


if __name__ == "__main__":
    {"connect": connect, "launch": launch}[sys.argv[1]](*sys.argv[2:])
    print("passed")
