"""A member of a mesh dies, freezes or runs out of memory."""

import gc

import numpy as np
import pytest
from support.gated_ops import Gate
from support.harness import W0, W1, eventually
from support.meshes import described

import farside as far
from farside.errors import CancelledError, ResourceExhaustedError, UnavailableError

W2 = "/job:worker/replica:0/task:2/device:CPU:0"


def stencil(u):
    for _ in range(3):
        u[1:-1] = u[:-2] + u[2:]
    return u


WORK = {"sort": lambda x: far.sort(x.reshape(-1)), "matmul": lambda x: x @ x, "stencil": stencil}


def held_up(mesh, gate):
    """A matrix whose second shard is held at a gate, so that the other members get to the middle of an op on it."""
    parts = far.shards(far.random.default_rng(0).random((600, 600), device=mesh))
    parts[1] = gate(parts[1])
    return mesh.join(parts)


@pytest.mark.parametrize("fault", ["kill", pytest.param("freeze", marks=pytest.mark.thorough)])
def test_a_worker_is_lost_in_the_middle_of_an_op(fleet, tmp_path, fault):
    first, second, third = fleet.workers(3)
    context, mesh = fleet.connect(first, second, third, heartbeat_timeout=1.5), far.Mesh()
    for name, work in WORK.items():
        work(far.ones((600, 600), device=mesh)).wait()  # so that the members are in touch
        gate = Gate(tmp_path)
        x = held_up(mesh, gate)
        gate.wait_until_entered()
        result = far.max(work(x))
        getattr(second, fault)()
        with pytest.raises(UnavailableError, match="task:1"):
            result.numpy(timeout=30)
        report = far.clear_error(timeout=30)
        assert (report.error.device, report.other_errors) == (W1, []), name
        del x, result, report
        gc.collect()
        gate.open()
        second.thaw() if fault == "freeze" else second.restart()
        eventually(lambda: context.check_alive(W1), "the worker to be back")
        eventually(lambda: not any(context.worker_status(task).live_tensors for task in (W0, W1, W2)), "no leak")


def test_what_outlives_a_worker(fleet):
    workers = fleet.workers(3)
    context, mesh = fleet.connect(*workers), far.Mesh()
    with mesh:
        x, elsewhere = far.arange(90_000.0), far.shard(far.arange(4), sizes=(0, 1, 3))
        total, weights, table = x.sum(), far.Variable(far.arange(3.0)), far.Variable(x)
    far.wait()
    workers[0].kill()
    eventually(lambda: not context.check_alive(W0), "the worker to be missed")
    for use in (x.numpy, x.wait, table.numpy, lambda: x + 1, lambda: total + 1, far.shards(x)[0].numpy):
        with pytest.raises(UnavailableError, match="task:0"):
            use()
    assert (far.debug_info(x).state, far.debug_info(total).state) == ("lost", "ready")
    assert (float(total.wait()), weights.tolist(), elsewhere.tolist()) == (4049955000, [0, 1, 2], [0, 1, 2, 3])
    rest = far.Mesh([W1, W2])
    for source in (x, table):
        assert float(rest.join(far.shards(source)[1:]).min()) == 30_000
    assert (weights.to_device(rest) * total.to_device(rest)).tolist() == [0, 4049955000, 8099910000]

    workers[0].restart()
    eventually(lambda: context.check_alive(W0), "the worker to be back")
    assert [y.tolist() for y in far.shards(weights + total * 0)] == [[0, 1, 2]] * 3
    for use in (lambda: x + 1, lambda: weights.assign_add(1.0)):
        with pytest.raises(UnavailableError, match="lost"):
            use()
    assert far.clear_error() is None


def test_a_cancel_frees_the_members_that_wait(pair, gate):
    mesh, held = far.Mesh([W0, W1]), gate()
    with far.Executor() as executor:
        result = WORK["sort"](held_up(mesh, held))
        held.wait_until_entered()
        executor.cancel()
        with pytest.raises(CancelledError):
            far.shards(result)[0].wait(timeout=20)
        held.open()
        executor.clear_error()
        assert float(far.ones(90_000, device=mesh).sum()) == 90_000


def test_a_member_that_is_out_of_memory_is_named(fleet):
    fleet.connect(fleet.worker(), fleet.worker("--memory-limit", "12MB"))
    x = far.ones(2_000_000, device=far.Mesh())
    with pytest.raises(ResourceExhaustedError) as caught:
        far.sort(x).wait(timeout=30)
    assert (caught.value.op, caught.value.device) == ("sort", W1)
    assert far.clear_error().other_errors == []
    assert float(x.sum()) == 2_000_000


def put(x):
    x[far.arange(x.size, device=x.device) * 7 % x.size] = 1
    return x


SHARD = 8_000_000
# The most that docs/mesh.md allows for each, with the input and the result, in shards.
ROOM = {
    "var": (1.5, lambda x: far.var(x, axis=0)),
    "in place": (1.5, lambda x: x.__imul__(2)),
    "svdvals": (2.5, lambda x: far.linalg.svdvals(x.reshape(-1, 20))),
    "stencil": (3.5, stencil),
    "transpose": (3.5, lambda x: far.shard(x, axis=1)),
    "reshape": (4.5, lambda x: x.T.reshape(-1)),
    "sort": (4.5, WORK["sort"]),
    "take": (4.5, lambda x: x[far.arange(2000, device=x.device) % 3]),
    "take of elements": (4.5, lambda x: x.reshape(-1)[far.arange(x.size, device=x.device)]),
    "tile": (5.5, lambda x: far.tile(x.reshape(-1), (2,))),
    "argsort": (10.5, lambda x: far.argsort(x.reshape(-1))),
    "put": (10.5, lambda x: put(x.reshape(-1))),
    "unique": (16.5, lambda x: far.unique_all(x).inverse_indices),
    "qr": (4.5, lambda x: far.linalg.qr(x.reshape(-1, 20)).Q),
    "matmul": (5.5, WORK["matmul"]),
}


@pytest.mark.parametrize(
    "room", [pytest.param(room, marks=[pytest.mark.thorough] * (room > 6)) for room in sorted(dict(ROOM.values()))]
)
def test_ops_need_a_few_shards_of_room(fleet, room):
    """On four workers, so that with the lower limits none could hold the array."""
    fleet.connect(*fleet.workers(4, "--memory-limit", int(room * SHARD)))
    mesh = far.Mesh(gather="refuse")
    for name, (needed, work) in ROOM.items():
        if needed == room:
            result = work(far.random.default_rng(0).random((2000, 2000), device=mesh)).wait(timeout=50)
            assert np.isfinite(float(result.max())) and (described(result) or result.size <= 2000), name
            del result
