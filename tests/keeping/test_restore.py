"""`far.restore`: a tensor whose writes did not run goes back to its last value."""

import contextlib
import gc
import itertools
import random
import sys

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import W0, W1, eventually, in_thread
from support.interrupts import at_boundary

import farside as far
import farside.numpy as fnp
from farside.errors import DTypeError, FailedPreconditionError, OutOfRangeError, ResourceExhaustedError


class Trap:
    """An op that fails on each of some devices, but only once the block has issued all that it is going to."""

    def __init__(self, gate, *devices):
        self._gate, self._devices = gate(), devices

    def __enter__(self):
        far.wait()
        for device in self._devices:
            self._gate(far.zeros(1, device=device), fail="injected")
        return self

    def __exit__(self, kind, *rest):
        self._gate.open()
        if kind is None:
            self.report = far.clear_error()


@far.function
def traced_write(x):
    x[0] = 7
    x *= 2


def taped_write(x):
    with far.GradientTape() as tape:
        tape.watch(x)
        x *= 2


def stencil(x):
    x[1:-1] = (x[:-2] + x[2:]) / 2


WRITES = {
    "element": lambda x: x.__setitem__((0, 0), 5),
    "operator": lambda x: x.__iadd__(1),
    "view": lambda x: x[1:3].__imul__(2),
    "transposed": lambda x: x.T.__setitem__(0, 3),
    "mask": lambda x: x.__setitem__(x > 3, 0),
    "positions": lambda x: x.__setitem__(far.asarray([2, 1]), 9),
    "matmul": lambda x: x.__imatmul__(far.ones((x.shape[1],) * 2, device=x.device)),
    "stencil": stencil,
    "traced": traced_write,
    "taped": taped_write,
}


@pytest.mark.parametrize("place", ["worker", "mesh"])
@pytest.mark.parametrize("rows", [4, pytest.param(1 << 15, marks=pytest.mark.thorough)])
def test_every_kind_of_write_can_be_taken_back(pair, gate, place, rows):
    device = W0 if place == "worker" else far.Mesh()
    for name, write in WRITES.items():
        x = far.asarray(np.arange(rows * 8.0).reshape(rows, 8), device=device)
        x = x if place == "worker" else far.shard(x)
        x = fnp.array(x) if name == "transposed" else x
        for _ in range(2):  # so that the next takes the fast path
            write(x)
        before, row = x.numpy(), x[2]
        with Trap(gate, W0, W1) as trap:
            write(x)
            write(x)
        for broken in (x, row):
            with pytest.raises(far.errors.FarsideError, match=r"discarded because.*farside\.restore"):
                broken.numpy()
        assert [id(tensor) for tensor in trap.report.restorable] == [id(x)], name
        assert far.restore(row) is row
        np.testing.assert_array_equal(x.numpy(), before, name)
        x += 1
        np.testing.assert_array_equal(row.numpy(), before[2] + 1, name)
        del broken


def test_a_failed_cholesky_does_not_cost_another_matrix(pair, gate):
    global matrix
    matrix, held = fnp.asarray(np.eye(3), device=W0), gate()
    matrix[1, 1] = 2
    far.linalg.cholesky(held(-far.eye(2, device=W0)))
    matrix[0, 0] = 5
    held.open()
    with pytest.raises(np.linalg.LinAlgError, match="restore"):
        matrix.tolist()
    report = far.clear_error()
    assert f"farside.restore() can bring back matrix, float64 of shape (3, 3), made at {__file__}:" in str(report)
    assert far.restore(matrix).tolist() == np.diag([1, 2, 1]).tolist()
    del matrix
    gc.collect()
    assert not report.restorable


def test_a_write_that_fails_by_itself_is_restored_even_before_the_error_is_cleared(pair):
    x = far.arange(4, device=W0)
    x[far.asarray([1, 99], device=W0)] = -1
    with pytest.raises(OutOfRangeError, match="restore"):
        x.numpy()
    assert far.restore(x).tolist() == [0, 1, 2, 3]
    assert not far.clear_error().restorable
    x += 1
    assert x.tolist() == [1, 2, 3, 4]


def test_what_never_had_a_value_is_refused_and_what_is_whole_is_left_alone(pair, gate):
    whole, variable = far.ones(2, device=W0), far.Variable(far.ones(2, device=W0))
    with Trap(gate, W0) as trap:
        unborn, written = whole + 1, whole + 2
        written += 1
    assert not trap.report.restorable
    for tensor in (unborn, written):
        with pytest.raises(OutOfRangeError) as caught:
            tensor.numpy()
        assert "restore" not in str(caught.value)
        with pytest.raises(FailedPreconditionError, match="no value of it was ever computed"):
            far.restore(tensor)
    assert [far.restore(x).tolist() for x in (whole, variable, far.ones(2, device="/job:localhost"))] == [[1, 1]] * 3
    with pytest.raises(DTypeError, match="takes a tensor"):
        far.restore(np.ones(2))
    with pytest.raises(FailedPreconditionError, match="outside the function"):
        far.function(far.restore)(whole)


def test_a_snapshot_of_a_broken_tensor_is_restored_on_its_own(pair, gate):
    x = far.arange(3, device=W0)
    with Trap(gate, W0):
        x += 1
        y = x._snapshot()
    far.restore(x)[0] = 9
    assert (x.tolist(), far.restore(y).tolist()) == ([9, 1, 2], [0, 1, 2])


def test_a_write_by_another_thread_is_taken_back(pair, gate):
    x, late = far.arange(3, device=W0), gate()
    y = late(x)  # It reaches the other thread's queue only after that has discarded its receive.

    def write():
        with Trap(gate, W0):
            x[0] = 7
            y[0] = 7

    in_thread(write).result()
    late.open()
    far.wait()
    assert far.restore(x).tolist() == far.restore(y).tolist() == [0, 1, 2]


def test_cancelled_writes_go_back_to_the_last_that_ran(pair, gate):
    x, held = far.zeros(1 << 18, device=W0), gate()
    x += 1
    held(x[:1])
    for _ in range(5):
        x += 1
    held.wait_until_entered()
    far.cancel()
    held.open()
    assert isinstance(far.clear_error().error, far.errors.CancelledError)
    assert float(far.restore(x).mean()) == 1


@pytest.mark.parametrize("mesh", [False, True])
@pytest.mark.thorough
def test_a_write_that_is_refused_memory_is_restored_and_then_made_in_place(fleet, mesh):
    context = fleet.connect(*fleet.workers(1 + mesh, "--memory-limit", "64MiB"))
    x = far.ones((40 << 20) * (1 + mesh), dtype=far.uint8, device=far.Mesh() if mesh else W0)
    x += 1
    context.publish("shares its memory", x)
    x += 1
    x += 1
    with pytest.raises(ResourceExhaustedError, match="restore") as kept_like_a_notebooks_traceback:
        x.wait()
    assert len(far.clear_error().restorable) == 1
    context.unpublish("shares its memory")
    far.restore(x)
    x += 5
    assert (int(x.min()), int(x.max())) == (7, 7)
    del x, kept_like_a_notebooks_traceback
    eventually(lambda: context.worker_status(W0).live_bytes == 0, "the memory to be freed")


def test_a_broken_tensor_that_is_dropped_frees_its_last_value(pair, gate):
    before = pair.worker_status(W0).live_bytes
    x = far.ones(1 << 17, device=W0)
    with Trap(gate, W0):
        x += 1
        x[0] = 1
    eventually(lambda: pair.worker_status(W0).live_bytes - before == 1 << 20, "only the last value to be kept")
    del x
    eventually(lambda: pair.worker_status(W0).live_bytes <= before, "it to be freed")


def test_shards_go_back_to_one_write_or_not_at_all(pair, gate):
    mesh = far.Mesh()

    def after_a_failure_on_the_first(write, axis=0):
        x = far.shard(np.arange(4), mesh, axis)
        with Trap(gate, W0) as trap:
            write(x)
            far.shards(x)[1].wait()
        return x, trap.report

    def assign(*positions):
        return lambda x: [x.__setitem__(n, -1) for n in positions]

    assert far.restore(after_a_failure_on_the_first(assign(0, 1))[0]).tolist() == [0, 1, 2, 3]
    assert far.restore(after_a_failure_on_the_first(assign(3, 0))[0]).tolist() == [0, 1, 2, -1]
    x, _ = after_a_failure_on_the_first(lambda x: x.__iadd__(1), axis=None)
    assert [part.tolist() for part in far.shards(far.restore(x))] == [[1, 2, 3, 4]] * 2
    for write in (assign(0, 3), lambda x: x.__iadd__(1)):
        x, report = after_a_failure_on_the_first(write)
        assert not report.restorable
        with pytest.raises(FailedPreconditionError, match="missed different numbers of writes"):
            far.restore(x)


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["worker", "mesh"])
def test_an_interrupt_at_any_point_of_a_restore_loses_nothing(pair, gate, place):
    def press():
        raise KeyboardInterrupt

    for number in itertools.count(0, 3):
        x = far.arange(4, device=W0) if place == "worker" else far.shard(np.arange(4), far.Mesh())
        with Trap(gate, W0, W1):
            x += 1
        boundary = at_boundary(number, press)
        with contextlib.suppress(KeyboardInterrupt), boundary:
            far.restore(x)
        assert far.restore(x).tolist() == [0, 1, 2, 3]
        if not boundary.reached:
            break
    assert number > 30


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_fused_writes_that_a_failure_elsewhere_overtakes_leave_a_value_that_the_tensor_had(pair, seed):
    rng, steps = random.Random(seed), [stencil, WRITES["operator"], WRITES["element"], WRITES["view"], taped_write]
    start = np.arange(float(1 << 19)).reshape(-1, 8)
    for _ in range(12):
        x, model = far.asarray(start, device=W0), far.asarray(start, device="/job:localhost")
        history, chosen = [start], rng.choices(steps, k=12)
        for step in chosen:
            step(model)
            history.append(model.numpy())
        x.wait()
        with contextlib.suppress(OutOfRangeError):
            fail(far.ones(rng.choice([1, 1 << 20, 1 << 23]), device=W1))
            for step in chosen:
                step(x)
        far.clear_error()
        value = far.restore(x).numpy()
        assert any(np.array_equal(value, past) for past in history)


@pytest.mark.parametrize("place", ["worker", "mesh"])
def test_a_reshape_that_was_discarded_too_is_made_again(pair, gate, place):
    def viewed(x):
        return x.T

    def rebound(x):
        return x.reshape(2, 4)

    def set_in_place(x):
        x.shape = (2, 4)
        return x

    for reshape, writes in itertools.product([viewed, rebound, set_in_place], [0, 2]):
        start = np.arange(8).reshape(4, 2)
        x = fnp.array(far.asarray(start, device=W0) if place == "worker" else far.shard(start, far.Mesh()))
        x += 1
        with Trap(gate, W0, W1):
            x = reshape(x)
            for _ in range(writes):
                x += 1
        assert far.restore(x).tolist() == reshape(start + 1).tolist(), (reshape.__name__, writes)


def test_a_slice_outlives_an_op_on_it_that_was_discarded(pair, gate):
    x = far.ones((30, 4), device=W0)
    x + 1  # which opens the fast path
    part = x[:20]
    with Trap(gate, W0):
        far.cumulative_sum(part, axis=0)
    assert part.numpy().sum() == 80


def test_writes_that_two_executors_have_lost_are_both_taken_back(pair, gate):
    x = far.arange(3, device=W0)
    with far.Executor() as other, contextlib.ExitStack() as leaving:
        leaving.callback(other.clear_error)
        held = gate()
        held(far.zeros(1, device=W0), fail="injected")
        x += 1
        in_thread(lambda: (x.__iadd__(10), held.open(), far.clear_error())).result()
    assert far.restore(x).tolist() == [0, 1, 2]


def test_a_shard_and_its_tensor_are_each_restored_in_either_order(pair, gate):
    for order in (1, -1):
        x = far.shard(np.arange(4), far.Mesh())
        with Trap(gate, W0, W1):
            x += 1
        pairs = [(far.shards(x)[1], [2, 3]), (x, [0, 1, 2, 3])][::order]
        assert [far.restore(tensor).tolist() for tensor, _ in pairs] == [value for _, value in pairs]


def test_a_traced_write_keeps_its_arguments_layout(pair, gate):
    mesh, add_to = far.Mesh(), far.function(lambda a, b: a.__iadd__(b))
    replicated, split = (far.shard(np.ones(1 << 16), mesh, axis) for axis in (None, 0))
    add_to(replicated, split)
    assert far.layout(replicated).axis is None
    with Trap(gate, W0, W1):
        add_to(replicated, split)
    assert float(far.restore(replicated).mean()) == 2


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_a_cancellation_lets_the_slower_shard_catch_up(pair, gate, size):
    x, behind, ahead = far.shard(np.zeros(size), far.Mesh()), gate(), gate()
    for held, device, writes in ((behind, W0, 3), (ahead, W1, 5)):
        held(far.zeros(1, device=device))
        for _ in range(writes):
            x += 1
    ahead.wait_until_entered()
    behind.wait_until_entered()
    far.cancel(timeout=30)
    gate.open_all()
    assert len(far.clear_error().restorable) == 1
    assert set(far.restore(x).tolist()) == {3}


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1 << 10, 1 << 21])
def test_a_mesh_that_is_cancelled_at_full_speed_can_always_be_restored(pair, size):
    x = far.shard(np.zeros(size), far.Mesh())
    for _ in range(15):
        for _ in range(200):
            x += 1
            x[1:-1] = (x[:-2] + x[2:]) / 2
        far.cancel(timeout=30)
        far.clear_error()
        far.restore(x)
        assert float(x.min()) == float(x.max())


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["worker", "mesh"])
@pytest.mark.parametrize("name", ["operator", "element", "traced"])
def test_an_interrupt_at_any_point_of_a_write_loses_nothing(pair, gate, place, name):
    def press():
        raise KeyboardInterrupt

    start = np.zeros((400, 400))
    x = far.asarray(start, device=W0) if place == "worker" else far.shard(start, far.Mesh())
    WRITES[name](x)
    total = float(x.sum())
    for number in itertools.count(0, 2):
        boundary = at_boundary(number, press)
        with Trap(gate, W0, W1), contextlib.suppress(KeyboardInterrupt), boundary:
            WRITES[name](x)
        assert float(far.restore(x).sum()) == total, number
        if not boundary.reached:
            break


@pytest.mark.thorough
def test_a_replicated_tensor_is_restored_without_a_lost_replica(fleet, gate):
    workers = fleet.workers(2)
    context = fleet.connect(*workers)
    x = far.shard(np.arange(3), far.Mesh(), None)
    with Trap(gate, W0, W1):
        x += 1
    workers[1].kill()
    eventually(lambda: not context.check_alive(W1), "the worker to be missed")
    assert far.restore(x).tolist() == [0, 1, 2]


@pytest.mark.thorough
def test_a_lost_worker_is_given_as_the_reason(fleet):
    worker = fleet.worker()
    context = fleet.connect(worker)
    x = far.arange(3, device=W0)
    x[fail(x)] = 1
    far.clear_error()
    worker.kill()
    eventually(lambda: not context.check_alive(W0), "the worker to be missed")
    with pytest.raises(far.errors.UnavailableError):
        far.restore(x)


def test_a_synchronous_failure_leaves_nothing_that_holds_its_inputs(pair):
    x = far.ones(2, device=W0)
    holders = sys.getrefcount(x._h)
    gc.disable()
    try:
        with far.Executor(asynchronous=False), contextlib.suppress(OutOfRangeError):
            fail(x)
    finally:
        left = sys.getrefcount(x._h)
        gc.enable()
    assert left == holders
