"""Large ops that a worker holds back and runs together: the same bits, errors and order as one by one."""

import contextlib
import itertools
import re
import sys

import numpy as np
import pytest
from support.harness import W0, W1, Fleet, eventually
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

    def totals(xp, x):
        for found in xp.sum(x[a] * x[b]), xp.mean(x[a] - 1, axis=0), xp.max(xp.sin(x[c][second])), xp.sum(x[b], axis=0):
            x[target] += xp.sin(found)

    def middle(xp, x):
        if len(shape) > 2:
            x[target] = x[b] - xp.mean(x[a] * 3, axis=1, keepdims=True) + xp.sum(x[c], axis=(1, 2), keepdims=True) / 99

    def crosswise(xp, x):
        turned = xp.permute_dims(x[a], tuple(range(len(shape)))[::-1])
        x[target] = xp.sin(x[b] + xp.sum((turned - 1) / 2 * turned))

    def complex_numbers(xp, x):
        z = x[a] * (0.3 + 0.7j)
        x[target] = xp.real(xp.exp(z * z * 0.1) * z) / 9

    statements = chain, kept, in_place, shifted, shifted, shifted_in_place, from_its_own_row, backwards, while_viewed
    return d.pick(*statements, lanes, stretched, totals, totals, middle, crosswise, complex_numbers)


@pytest.fixture(scope="module")
def _by_threads(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("threads"))
    try:
        yield [fleet.worker("--threads", count).address for count in (1, 2, 3)]
    finally:
        fleet.close()


@pytest.fixture
def threaded(_by_threads, gate):
    """Task n has n + 1 threads."""
    with far.connect(_by_threads) as context:
        yield context
        gate.open_all()


def random_program(seed, reduces=True):
    """Arrays, statements, and their results on the client, where nothing is fused. Without sums they are NumPy's."""
    d = Draws(seed)
    shape = d.pick((600_001,), (1901, 311), (170, 50, 70))
    arrays, statements = [d.rng.normal(size=shape) for _ in range(3)], []
    while len(statements) < 6:
        statement = random_statement(d, shape)
        sums = ("totals", "crosswise", "middle", *["stretched"] * (len(shape) == 1))
        statements += [statement] * (reduces or statement.__name__ not in sums)
    xp = far if reduces else np
    unfused = [xp.asarray(x, copy=True) for x in arrays]
    for statement in statements:
        statement(xp, unfused)
    return d, arrays, statements, [np.asarray(x).tobytes() for x in unfused]


SEEDS = [range(3), pytest.param(range(3, 30), marks=pytest.mark.thorough)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_random_programs_give_the_same_bits_on_any_threads_however_their_ops_arrive(threaded, gate, seeds):
    def run(statements, tensors):
        for statement in statements:
            statement(far, tensors)
        return tensors

    for seed in seeds:
        d, arrays, statements, expected = random_program(seed)
        for task, way in enumerate(d.rng.permutation(["at once", "in pieces", "traced"])):
            device, held = f"/job:worker/task:{task}", gate()
            tensors = [far.asarray(x, device=device) for x in arrays]
            if way == "traced":
                tensors = far.function(lambda x, own=statements: run(own, [y + 0 for y in x]))(tensors)
            elif way == "at once":  # so that the worker has all of the program before it starts
                held(far.zeros((), device=device))
                run(statements, tensors)
            else:
                for statement in statements:
                    with cut_at_random(threaded, d):
                        statement(far, tensors)
            held.open()
            assert [x.numpy().tobytes() for x in tensors] == expected, (seed, task, way)


@contextlib.contextmanager
def cut_at_random(context, d):
    """End a batch, or wait for the worker, after some of the calls in the block."""

    def cut(frame, event, argument):
        if event == "return" and frame.f_back.f_code.co_filename == __file__ and d.rng.random() < 0.1:
            d.pick(context.wait, context._state.roster.flush)()

    sys.setprofile(cut)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_random_programs_give_numpys_bits_on_a_mesh(threaded, gate, seeds):
    mesh = far.Mesh([W0, W1])
    for seed in seeds:
        d, arrays, statements, expected = random_program(seed, reduces=False)
        tensors, held = [far.asarray(x, device=mesh) for x in arrays], gate()
        if together := seed % 2:
            held(far.zeros((), device=W0))
        for statement in statements:
            statement(far, tensors)
            if not together and d.flag():
                tensors[d.int(0, 2)].wait()
        held.open()
        assert [x.numpy().tobytes() for x in tensors] == expected, seed


@pytest.mark.parametrize("stop", ["error", "cancel"])
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.thorough)], ids=str)
def test_a_random_program_that_is_stopped_keeps_each_value_that_it_calls_ready(threaded, gate, stop, seeds):
    for seed in seeds:
        d, arrays, statements, _ = random_program(seed)
        unfused, expected, found, held = [far.asarray(x) for x in arrays], [], [], gate()
        for statement in statements:
            statement(far, unfused)
            expected.append((unfused[0] * 2).numpy().tobytes())
        with far.Executor() as executor, far.device(d.pick(W0, W1)):
            tensors, last = [far.asarray(x) for x in arrays], d.int(0, 4)
            small, outside = far.ones(2), far.asarray([5])
            held(far.zeros(()))
            for n, statement in enumerate(statements):
                statement(far, tensors)
                found.append(tensors[0] * 2)
                if n == last and stop == "error":
                    far.take(small, outside)
            held.open()
            if stop == "cancel":
                found[last].wait()
                executor.cancel()
            else:
                with pytest.raises(OutOfRangeError):
                    executor.wait()
            executor.clear_error()
            states = [far.debug_info(x).state for x in found]
            ready = states.count("ready")
            assert ready == last + 1 or (stop == "cancel" and ready > last), seed
            assert [x.numpy().tobytes() for x in found[:ready]] == expected[:ready], seed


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


@pytest.mark.parametrize("kind", ["fused", "transposed", "complex"])
def test_a_chain_fits_where_its_input_and_one_result_do(fleet, kind):
    fleet.connect(fleet.worker("--memory-limit", 70 * MIB), device=W0)
    x = far.ones((2048, 1024), dtype=complex) if kind == "complex" else far.ones((2048, 2048))
    x = x.T if kind == "transposed" else x
    for _ in range(3):
        result = far.exp((x - far.arange(float(x.shape[1]))) / 2)
        assert complex(result[-1, 1]) == 1
        del result


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float32", "float64"])
def test_a_reduction_in_blocks_is_numpys_up_to_rounding(threaded, dtype):
    array = np.random.default_rng(0).integers(0, 100, (4001, 30, 10)).astype(dtype)
    x = far.asarray(array, device=W1)
    for name, axis in itertools.product(("sum", "mean", "max", "min", "all", "any"), (None, 0, (2, 0), 1)):
        found, expected = (getattr(y, name)(axis, keepdims=axis == 0) for y in (x, array))
        np.testing.assert_allclose(found.numpy(), expected, 1e-6, strict=True)


def test_a_reduction_ends_a_chain_with_nothing_allocated(limited):
    x, go = limited
    others = [far.ones(MIB) for _ in range(4)]
    total, highest = ((x + others[0]) ** 2).sum(), (x * 3 - 1).max()
    go()
    assert (float(total), float(highest)) == (4 * MIB, 2)


def test_a_traced_function_allocates_only_its_results(fleet):
    worker = fleet.worker()
    fleet.connect(worker, device=W0)
    x = far.ones(8 * MIB).wait()
    before = worker.peak()
    assert float(far.function(lambda x: (far.sin(x - 1) + far.cos(x - 1) * x).sum())(x)) == 8 * MIB
    assert worker.peak() - before < 32 * MIB


def test_a_traced_chain_may_be_of_any_length(context):
    chain = far.function(lambda x: sum([1] * 1200, x))
    assert float(chain(far.ones(MIB // 8, device=W0)).max()) == 1201


def test_the_buffers_of_a_wide_group_count_against_the_limit(limited):
    x, go = limited
    row = far.reshape(x[: MIB // 4], (2, -1))
    terms = [row * n for n in range(60)]
    total = sum(terms[::-1], sum(terms)).max()
    del terms
    go()
    with pytest.raises(ResourceExhaustedError):
        total.wait()
    far.clear_error()


def test_a_profile_shows_a_group_with_its_lines(pair, gate):
    x, held = far.ones(MIB, device=W0), gate()
    with far.profile() as profile:
        held(far.zeros((), device=W0))
        line, y = sys._getframe().f_lineno, x * 2 + 1
        y = y.sum()
        held.open()
    assert re.search(rf"Fused .*\n3 ops .*test_fusion.py:{line},{line + 1}\n", profile.summary() + "\n")
