"""Large ops that a worker holds back and runs together: the same bits, errors and order as one by one."""

import sys

import numpy as np
import pytest
from support.harness import W0, W1, eventually
from support.op_draws import Draws

import farside as far
from farside.errors import CancelledError, OutOfRangeError, ResourceExhaustedError

MIB = 1 << 20


def random_statement(d, shape):
    """A function of the namespace and of a list of arrays of this shape, which it changes."""
    a, b, c, target = (d.int(0, 2) for _ in range(4))
    reach, name = d.pick(1, 2, shape[0] // 3), d.pick("add", "subtract", "multiply", "maximum")
    starts, function = [d.int(0, reach) for _ in range(3)], d.pick("sin", "exp", "abs", "round", "tanh")
    inner = (slice(1, -1),) * (len(shape) - 1) if d.flag() else ()
    first, second, third = ((slice(start, shape[0] - reach + start), *inner) for start in starts)

    def chain(xp, x):
        x[target] = getattr(xp, function)(getattr(xp, name)(x[a], x[b]) / 3) - x[c] * 0.5

    def kept(xp, x):
        between = xp.cos(x[a]) + 1
        x[b], x[target] = between, xp.where(between > 1.5, x[c], -between) * x[a][0]

    def in_place(xp, x):
        x[target] += xp.astype(xp.astype(x[a], xp.float32) * 0.25, xp.float64) - x[target]

    def shifted(xp, x):
        x[target][first] = getattr(xp, name)(x[target][second], x[b][third]) * 0.5

    def shifted_in_place(xp, x):
        x[target][first] -= xp.sin(x[target][second])

    def from_its_own_row(xp, x):
        x[target][...] = x[a] * 0.5 - x[target][reach]

    def backwards(xp, x):
        x[target][::-1] = xp.exp(xp.sin(x[a]))

    def stretched(xp, x):
        narrow = xp.astype(xp.broadcast_to(x[a][1], shape), xp.float32)
        x[target] = x[b] + xp.sum(narrow, axis=-1, keepdims=True) / 512

    def lanes(xp, x):
        if len(shape) > 1:
            total, place = xp.sum(x[a] * x[b], axis=-1, keepdims=True), xp.argmax(x[a] - x[c], axis=-1)
            x[target] = xp.sin(total + x[b] + place[..., None])

    def while_viewed(xp, x):
        view, before = x[target][second], x[target] + 0
        x[target][first] = x[a][third] * 0.5
        x[b][third] = view + before[first] * 0.25

    statements = chain, kept, in_place, shifted, shifted, shifted_in_place, from_its_own_row, backwards, while_viewed
    return d.pick(*statements, lanes, stretched)


@pytest.mark.parametrize("place", ["worker", "mesh"])
def test_random_programs_give_numpys_bits_however_their_ops_arrive(pair, gate, place):
    device = W0 if place == "worker" else far.Mesh([W0, W1])
    for seed in range(12):
        d = Draws(seed)
        shape = d.pick((400_001,), (1301, 311), (130, 50, 70))
        arrays = [d.rng.normal(size=shape) for _ in range(3)]
        tensors, held = [far.asarray(x, device=device) for x in arrays], gate()
        if together := seed % 2:  # so that the worker has all of the program before it starts
            held(far.zeros((), device=W0))
        for _ in range(6):
            statement = random_statement(d, shape)
            statement(np, arrays)
            statement(far, tensors)
            if not together and d.flag():
                tensors[d.int(0, 2)].wait()
        held.open()
        for tensor, array in zip(tensors, arrays, strict=True):
            assert tensor.numpy().tobytes() == array.tobytes(), seed


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_thin_products_give_the_same_bits_in_a_group_and_alone(pair, gate, dtype):
    def program(together):
        """Both run on one worker, since the bits that BLAS gives depend on how many threads it has."""
        with far.device(W0), far.Executor(asynchronous=together):
            x, w, centres = (far.asarray(array.astype(dtype)) for array in arrays)
            if together:
                held(far.zeros(()))
            gradient = x.T @ (1 / (1 + far.exp(-(x @ w))) - x[:, 0])
            moments = x.T @ ((x @ centres) * 2)
            x[:, :9] = far.sin(x @ centres)
            return gradient, moments, far.argmin(1 - x @ centres, axis=1), x @ (gradient * 2), x

    rng, held = np.random.default_rng(0), gate()
    arrays = [rng.normal(size=shape) for shape in ((70_001, 24), 24, (24, 9))]
    alone, fused = program(False), program(True)
    held.open()
    for first, second in zip(fused, alone, strict=True):
        assert first.numpy().tobytes() == second.numpy().tobytes()
    np.testing.assert_allclose(fused[1].numpy(), arrays[0].T @ arrays[0] @ arrays[2] * 2, rtol=1e-3, atol=1)


@pytest.fixture
def limited(fleet, gate):
    """A worker with room for five tensors like the one given, which is held at a gate until the test opens that."""
    context, held = fleet.connect(fleet.worker("--memory-limit", 42 * MIB), device=W0), gate()
    x = far.ones(MIB).wait()
    held(far.zeros(()))
    held.wait_until_entered()

    def go():
        context.worker_status(W0)  # whose answer follows all that has been issued
        held.open()

    return x, go


def test_what_is_released_unread_takes_no_memory(limited):
    x, go = limited
    terms = [x * n for n in range(10)]
    total = sum(terms[1:], terms[0])
    del terms
    go()
    assert float(total.max()) == 45


def test_a_stencil_is_written_in_place(limited):
    x, go = limited
    others = [far.ones(MIB) for _ in range(4)]
    x[1:-1] = x[:-2] + x[2:] + x[1:-1]
    x += x * 2
    go()
    assert (x[:2].tolist(), float(x[-2]), len(others)) == ([3, 9], 9, 4)


def test_a_lack_of_memory_fails_the_op_that_would_have_failed(limited):
    x, go = limited
    good = [x + n for n in range(4)]
    line, bad = sys._getframe().f_lineno, x * 7
    view, small, later = x.reshape(2, -1), far.ones(2) + 1, x - 1
    go()
    with pytest.raises(ResourceExhaustedError) as caught:
        later.wait()
    assert (caught.value.op, caught.value.call_site) == ("multiply", f"{__file__}:{line}")
    assert far.clear_error().discarded == {W0: 4}
    assert [far.debug_info(y).state for y in (bad, view, small)] == ["failed", "discarded", "discarded"]
    assert [float(y[-1]) for y in good] == [1, 2, 3, 4]


def test_a_later_copy_does_not_take_the_memory_of_the_ops_before_it(limited):
    x, go = limited
    crosswise = far.ones((1024, 2048)).T
    doubled, flat = x * 2, crosswise.reshape(-1)
    go()
    with pytest.raises(ResourceExhaustedError) as caught:
        flat.wait()
    far.clear_error()
    assert (caught.value.op, float(doubled[0])) == ("reshape", 2)


def test_ops_that_fit_only_one_by_one_run_one_by_one(limited):
    x, go = limited
    values = [x, *[far.ones(MIB) for _ in range(3)]]
    del x
    for n in range(1, 4):
        values[n] = values[n] * 2 + n
    go()
    assert [float(y[0]) for y in values] == [1, 3, 4, 5]


def test_a_failure_in_the_middle_leaves_what_came_before(limited):
    x, go = limited
    before = x * 2 + 1
    bad = far.take(far.ones(2), far.asarray([5]))
    after = before * 2
    go()
    with pytest.raises(OutOfRangeError):
        after.wait()
    assert far.clear_error().error.op == "take" and far.debug_info(bad).state == "failed"
    assert float(before.sum()) == 3 * MIB


def test_results_that_wait_behind_a_slow_peer_can_be_read_and_cancelled(pair, gate):
    mesh, held = far.Mesh([W0, W1]), gate()
    with far.Executor() as executor:
        x = far.arange(2.0 * MIB, device=mesh).wait()
        held(far.zeros((), device=W1))
        doubled = x * 2
        shifted = x[1:] + x[:-1] + far.shard(x[1:], sizes=(MIB + 1, MIB - 2))
        assert far.shards(doubled)[0].numpy(timeout=20)[5] == 10
        executor.cancel()
        held.open()
        with pytest.raises(CancelledError):
            shifted.wait()
        executor.clear_error()
        assert float((x[1:] - x[:-1]).max()) == 1
    del x, doubled, shifted
    eventually(lambda: pair.worker_status(W0).live_bytes < MIB, "the group's inputs to be freed")


def test_a_member_with_no_rows_to_write(pair):
    x = far.shard(far.arange(3.0 * MIB), far.Mesh([W0, W1]), sizes=(2 * MIB, MIB))
    x[: 2 * MIB] = x[1 : 2 * MIB + 1] * 2
    assert x[2 * MIB - 1 : 2 * MIB + 1].tolist() == [4 * MIB, 2 * MIB]


def test_a_copy_is_sent_though_its_source_is_released_at_once(context):
    x = far.ones(MIB, device=W0)
    copies = [((x + n) * 2).to_device(W1) for n in range(5)]
    assert [float(y[-1]) for y in copies] == [2, 4, 6, 8, 10]
