"""A mesh with variables, tapes, traces, threads, executors, profiles and Ctrl-C."""

import gc
import itertools
import sys

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread
from support.interrupts import at_boundary
from support.meshes import MEMBERS, bytes_moved, described, splitting_mesh

import farside as far
from farside.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError

DATA = np.random.default_rng(0).normal(size=(5000, 12))


def test_a_variable_keeps_its_layout(mesh):
    v, expected = far.Variable(far.shard(DATA, sizes=(1000, 0, 4000))), DATA.copy()
    before = v + 0
    v.assign(far.shard(DATA * 2, axis=1)).assign_add(1.0).assign_sub(DATA)
    expected = expected * 2 + 1 - DATA
    for array in (v, expected):
        array[900:1100:3, 2] = 7
        array *= DATA[0]
        array @= np.eye(12)[::-1]
    assert described(v) == (0, 1000, 0, 4000)
    np.testing.assert_allclose(v.numpy(), expected)
    np.testing.assert_array_equal(before.numpy(), DATA)
    np.testing.assert_allclose(v[[4999, 0]].numpy(), expected[[4999, 0]])


def test_threads_lose_no_update(mesh):
    v, x = far.Variable(far.zeros(40_000)), far.ones(40_000)

    def work():
        for _ in range(20):
            v.assign_add(far.roll(x, 5000) * (x.sum() / 40_000))
            v.scatter_add(far.arange(40_000, device=mesh), 1.0)
        far.wait()

    for thread in [in_thread(work) for _ in range(3)]:
        thread.result()
    assert far.unique_values(v).tolist() == [120]


def loss_of(w, x):
    return far.mean(far.nn.log_softmax(x[1:] @ w - far.sort(x[:-1, :3], axis=0)) ** 2)


def test_gradients_go_home(mesh):
    def gradients(w, x):
        with far.GradientTape() as tape:
            tape.watch([w, x])
            loss = loss_of(w, x)
        return tape.gradient(loss, [w, x])

    with far.device("/job:localhost"):
        expected = gradients(far.asarray(DATA[:12, :3]), far.asarray(DATA))
    with far.device(W1):
        elsewhere = far.Variable(DATA[:12, :3])
    for w in (far.Variable(DATA[:12, :3]), elsewhere):
        for_w, for_x = gradients(w, far.asarray(DATA))
        assert (for_w.device, for_x.device) == (w.device, mesh)
        for gradient, wanted in zip((for_w, for_x), expected, strict=True):
            np.testing.assert_allclose(gradient.numpy(), wanted.numpy(), atol=1e-12)


def test_gradients_pass_through_join_shard_and_shards(context):
    mesh = far.Mesh([W0, W1])
    parts = [far.asarray([1.0, 2.0], device=W0), far.asarray([3.0], device=W1)]
    with far.GradientTape() as tape:
        tape.watch(parts)
        first, second = far.shards(far.shard(mesh.join(parts) ** 2, sizes=(1, 2)))
        loss = first.sum() + 10 * second.sum()
    gradients = tape.gradient(loss, parts)
    assert [(str(g.device), g.tolist()) for g in gradients] == [(W0, [2, 40]), (W1, [60])]


def test_a_traced_step_works_for_any_layout(mesh):
    def trained(device, wrapper, place):
        with far.device(device):
            w, rng = far.Variable(DATA[:12, :3]), far.random.default_rng(0)

            @wrapper
            def step(x):
                with far.GradientTape() as tape:
                    loss = loss_of(w, x[x[:, 0] > -1] + rng.normal(size=12))
                w.assign_sub(0.1 * tape.gradient(loss, w))
                x[::2] *= 0.5

            for axis in (0, 1, None):
                step(x := place(axis))
            return w.numpy(), x.numpy()

    expected = trained(W0, lambda function: function, lambda axis: far.asarray(DATA))
    for actual, wanted in zip(
        trained(mesh, far.function, lambda axis: far.shard(DATA, axis=axis)), expected, strict=True
    ):
        np.testing.assert_allclose(actual, wanted)
    with pytest.raises(FailedPreconditionError, match="no layout yet"):
        far.function(far.layout)(far.ones(3))
    graph = far.Graph.from_bytes(
        far.function(lambda x: x - x.mean()).trace(far.TensorSpec([None, 12], float)).to_bytes()
    )
    np.testing.assert_allclose(graph(far.asarray(DATA)).numpy(), DATA - DATA.mean())


@pytest.mark.parametrize("wrapper", [far.function, lambda function: function], ids=["traced", "eager"])
def test_branches_and_loops(mesh, wrapper):
    turns = far.Variable(0)

    @wrapper
    def shrink(x):
        def halve(x):
            turns.assign_add(1)
            return far.roll(x, 1, axis=0) / 2

        x = far.while_loop(lambda x: abs(x).max() > 1, halve, x)
        return far.cond(x.sum() > 1e9, lambda: x, lambda: -x)

    np.testing.assert_array_equal(shrink(far.asarray(DATA)).numpy(), -np.roll(DATA, 3, 0) / 8)
    assert int(turns) == 3


def test_a_synchronous_executor_raises_at_the_call_and_keeps_the_target(mesh):
    x = far.arange(60_000)
    with far.Executor(asynchronous=False) as executor:
        for _ in range(2):
            x += 1
            with pytest.raises(InvalidArgumentError, match="negative"):
                x **= far.arange(59_990, -10, -1) // 50_000
        assert executor.error is None
        np.testing.assert_array_equal(x.numpy(), np.arange(2, 60_002))


def test_the_report_counts_an_op_once_however_many_steps_it_has(pair, gate):
    mesh, held = far.Mesh([W0, W1]), gate()
    x = mesh.join([held(far.ones(3, device=W0), fail="injected"), far.ones(3, device=W1)])
    results = [far.argmax(x), far.var(x)]
    held.open()
    with pytest.raises(OutOfRangeError):
        results[1].numpy()
    assert far.clear_error().discarded[W0] == 3  # with the copy that join makes


def test_a_profile_names_each_move_with_its_line(mesh):
    x = far.asarray(DATA)
    with bytes_moved() as moved:
        line, _ = sys._getframe().f_lineno, far.flip(x)
        x.sum()
    assert {span.call_site for span in moved.spans} == {f"{__file__}:{line + n}" for n in (0, 1)}
    assert sum(span.nbytes for span in moved.spans if span.call_site.endswith(f":{line}")) >= DATA.nbytes * 0.66
    assert "flip (mesh.move)" in moved.summary


def test_an_op_is_planned_once(mesh, monkeypatch):
    def sweep(u, n):
        u[1:-1] = (u[:-2] + u[2:]) * n
        u[:, n] -= u.mean()

    u, expected = far.asarray(DATA), DATA.copy()
    sweep(u, 1), sweep(u, 2)
    monkeypatch.setattr("farside.mesh.dispatch.Planner", None)
    monkeypatch.setattr("farside.runtime.dispatch.joint.run_together", None)
    sweep(u, 3)
    for n in (1, 2, 3):
        sweep(expected, n)
    np.testing.assert_allclose(u.numpy(), expected)


def test_a_repeated_operator_takes_the_fast_path(mesh, monkeypatch):
    def step(x, n):
        return n - abs(x * 0.5 + x)

    x = far.asarray(DATA)
    step(x, 1), step(x, 2)
    monkeypatch.setattr("farside.runtime.dispatch.repeats.Repeats.issue", None)
    y = step(x, 3)
    monkeypatch.undo()
    assert described(y) == described(x)
    np.testing.assert_array_equal(y.numpy(), step(DATA, 3))


def test_a_repeated_operator_notices_what_has_changed(mesh):
    def warm(x):
        return [x * 2 for _ in range(3)][-1]

    small = far.ones(100_000, dtype=far.int8)
    warm(small)
    with pytest.raises(OverflowError):
        small * 300
    x, uneven = far.asarray(DATA), far.shard(DATA, sizes=(1000, 0, 4000))
    other = far.asarray(DATA, device=far.Mesh(MEMBERS[2::-1]))
    warm(x)
    assert described(warm(uneven)) == described(uneven)
    with far.device(other.device):
        assert warm(other).device is other.device
    with far.device(W1):
        assert str((small * 2).device) == W1
    warm(x)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = warm(x)
    assert far.unique_values(tape.gradient(y, x)).tolist() == [2]
    np.testing.assert_array_equal(in_thread(lambda: warm(x).numpy()).result(), DATA * 2)
    warm(small)
    failed = warm(small**-small)
    with pytest.raises(InvalidArgumentError, match="negative"):
        far.wait()
    far.clear_error()
    with pytest.raises(far.errors.FarsideError, match="negative"):
        (failed * 2).numpy()
    far.clear_error()
    assert far.unique_values(warm(small)).tolist() == [2]


@pytest.mark.parametrize("warm", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_an_interrupted_write_is_whole_or_not_at_all(context, warm):
    def write(x):
        x[1:] += x[:-1] * 0 + 1

    def interrupt():
        raise KeyboardInterrupt

    def live():
        return sum(context.worker_status(task).live_tensors for task in MEMBERS[:2])

    before, mesh = live(), splitting_mesh(2)
    for boundary in itertools.count(0, 1 if warm else 13):
        x = far.zeros(16, device=mesh)
        write(x), write(x)
        if not warm:
            mesh._plans.clear(), mesh._repeats._known.clear()
        point = at_boundary(boundary, interrupt)
        with pytest.raises(KeyboardInterrupt), point:
            write(x)
            interrupt()
        assert far.clear_error() is None
        assert x.tolist() in ([0] + [2] * 15, [0] + [3] * 15), boundary
        if not point.reached:
            break
    del x
    gc.collect()
    eventually(lambda: live() <= before, "no leak")
