"""Loops over elements and slices, whose ops have open signatures and whose scalars the client may know."""

import itertools
import sys

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread
from support.interrupts import at_boundary

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.ops.table import EXACT_OPS, OPS
from farside.runtime import Known
from farside.runtime.known import worked_out
from farside.runtime.workers.worker import RemoteWorker

MIB = 1 << 20


def random_step(rng, size):
    """A function of a namespace, two matrices and a list of what the program has seen."""
    i, j, k = map(int, rng.integers(-size, size, 3))
    n, back = int(rng.integers(1, size)), int(rng.choice([1, -1]))
    number = [2, 3, np.int8(2), np.int64(3), True][rng.integers(5)]

    def update(xp, a, b, seen):
        a[i, j] -= a[j, :n] @ b[:n, k] % 7
        a[i, j] = a[i, j] % 50

    def row(xp, a, b, seen):
        a[i, :n] += number * b[j, -n:][::back] - a[k, :n] % 5

    def overlap(xp, a, b, seen):
        a[1:][n - 1 :, ::back] = a[n - 1 : -1] % 9
        b[..., None][:, i] = a[j, :, None]

    def branch(xp, a, b, seen):
        for column in range(size):
            if a[i, column] * number > b[column][j]:
                a[k, column] = max(a[i, column], b[j, column] - 1)
            seen.append(a[k, column] - b[i, column])

    def held(xp, a, b, seen):
        element, view, copy = a[i, j], a[i][::back], +a[i]
        a[i] = b[k] * 2 % 11
        seen += [element, +view, copy, abs(-view[n:])]

    def picked(xp, a, b, seen):
        mask, places = a[i] > 3, xp.astype(b[j] % size, xp.int64)
        seen += [a[k][mask] + b[k][mask], a[mask], b[places], xp.sum(a[:n], axis=0)]

    def mixed(xp, a, b, seen):
        b[i, k] = a[j, k]
        b[:n] = number
        a[i] %= 13
        seen.append(a[i, j] / 4 + b[0] * 0.5)

    return [update, row, overlap, branch, branch, held, picked, mixed][rng.integers(8)]


@pytest.mark.parametrize("xp", [far, fnp], ids=["Tensor", "ndarray"])
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.thorough)], ids=str)
def test_random_loops_give_numpys_values_and_dtypes(context, xp, seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        dtypes = [("int64", "int16"), ("float64", "float64"), ("float32", "int8"), ("int32", "int32")][seed % 4]
        theirs = [rng.integers(9, size=(6, 6)).astype(dtype) for dtype in dtypes]
        ours, expected, found = [xp.asarray(x, device=W0) for x in theirs], [], []
        for _ in range(40):
            step = random_step(rng, 6)
            step(np, *theirs, expected), step(xp, *ours, found)
        for x, y in zip(found + ours, expected + theirs, strict=True):
            assert x.device == ours[0].device
            np.testing.assert_array_equal(x.numpy(), y, strict=True, err_msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_slice_gives_the_same_bits_as_an_operand_and_as_an_op(context, dtype):
    def program(a):
        a = a * (1.1 + 0.3j if dtype == "complex128" else 1)
        for i in range(64):
            a[i, ::-2] **= 1.1
            a[::2, i] *= a[i, :32]
        return far.stack([far.exp(a[i, ::-1]) * a[:, i] + a[i, :] @ a[:, i] for i in range(64)]).numpy()

    a = far.asarray(np.random.default_rng(0).random((64, 64)), device=W0)
    with far.profile():  # under which every slice is an op
        expected = program(a)
    np.testing.assert_array_equal(program(a), expected)


def test_an_assignment_may_overlap_its_value_and_drop_its_leading_axes(context):
    for _ in range(3):
        x, y = far.arange(10, device=W0), far.arange(10, 20, device=W0)
        x[::2] = x[:5]
        x[1] = y[1:2]
        x[8:] = y[None, :2]
        assert x.tolist() == [0, 11, 1, 3, 2, 5, 3, 7, 10, 11]


def test_slices_of_new_lengths_are_neither_ops_nor_signatures(context):
    x, total = far.arange(3000.0, device=W0), far.zeros((), device=W0)
    total = (total + x[:1] @ x[1:2]).wait()
    executed, queue = context.worker_status(W0).ops_executed, x._h.epoch.queue
    defined = len(queue.definitions)
    for n in range(1, 1500):
        total = total + x[:n] @ x[-n:]
        x[:n] *= 1
    assert float(total) == sum(np.arange(n) @ np.arange(3000 - n, 3000) for n in range(1, 1500))
    assert context.worker_status(W0).ops_executed - executed < 3 * 1500 + 9
    assert len(queue.definitions) - defined < 9


@pytest.mark.parametrize("xp", [far, fnp], ids=["Tensor", "ndarray"])
def test_what_is_wrong_raises_at_the_call_however_often_it_was_right(context, xp):
    a = xp.zeros((4, 5), dtype=xp.int8, device=W0)
    for _ in range(3):
        a[0, 1] = 7
        a[1, :2] += a[2, :2] * 2
    for error, wrong in [
        (OverflowError, lambda: a.__setitem__((0, 1), 300)),
        (ValueError, lambda: a.__setitem__((0, 1), float("nan"))),
        (OverflowError, lambda: a[2, :2] * 300),
        (IndexError, lambda: a[4, 1]),
        (IndexError, lambda: a[1:][3]),
        (ValueError, lambda: a[1, :2].__iadd__(a[2, :3])),
        (ValueError, lambda: a[1, :1].__iadd__(a[2, :3])),
        (TypeError, lambda: a[1, :2].__iadd__(0.5)),
    ]:
        with pytest.raises(error):
            wrong()
    assert far.clear_error() is None and int(a.sum()) == 7


def test_a_failure_names_its_line_and_leaves_earlier_views_readable(context):
    a = far.arange(6, device=W0)
    for exponents in (a, a, -a):
        view = a[1:]
        line, _ = sys._getframe().f_lineno, a[:3] ** exponents[3:]
    with pytest.raises(ValueError, match="negative") as caught:
        far.wait()
    assert (caught.value.op, caught.value.call_site) == ("pow", f"{__file__}:{line}")
    assert view.wait().tolist() == [1, 2, 3, 4, 5] and far.debug_info(view).nbytes == 40
    far.clear_error()


def test_small_ops_stay_inside_the_memory_limit(fleet):
    fleet.connect(fleet.worker("--memory-limit", 20 * MIB), device=W0)
    x, kept = far.ones((24, 65536)), []
    shared = x.to_device(W0)
    with pytest.raises(errors.ResourceExhaustedError):
        for n in range(100):
            kept.append(x[n % 24] * 2)
        far.wait()
    far.clear_error()
    assert 10 < [far.debug_info(y).state for y in kept].count("ready") < 17
    kept.clear()
    x[0].wait(), (x[0] + 1).wait()
    x[0, :2] = 5  # which has to copy, since the buffer is also another tensor's
    with pytest.raises(errors.ResourceExhaustedError):
        x.wait()
    far.clear_error()
    assert float(shared.sum()) == 24 * 65536


def test_a_tape_does_not_follow_a_view_that_was_taken_before_it(context):
    x = far.ones(3, device=W0)
    early = x[1:]
    with far.GradientTape() as tape:
        tape.watch(x)
        y = early * 5 + x[:2]
    assert tape.gradient(y, x).tolist() == [1, 1, 0]


def test_threads_lose_no_write_to_their_slices(context):
    x = fnp.zeros((2, 4), device=W0)

    def work(row):
        for _ in range(300):
            x[:, 1:] += 1
            x[row, 0] += x[row, 1] * 0 + 1
        far.wait()

    for thread in [in_thread(lambda row=row: work(row)) for row in range(2)]:
        thread.result()
    assert x.tolist() == [[300, 600, 600, 600]] * 2


def test_an_interrupt_leaves_each_write_whole_or_not_done(context):
    def interrupt():
        raise KeyboardInterrupt

    x, before = fnp.zeros((2, 3), device=W0), context.worker_status(W0).live_tensors
    for number in itertools.count():
        x[...] = 0
        with pytest.raises(KeyboardInterrupt), at_boundary(number, interrupt):
            x[0, 1:] += 1
            x[1, 0] = x[0, 1] + x[0, 2]
            sys.setprofile(None)
            number = None
            raise KeyboardInterrupt
        assert x.tolist() in ([[0, 0, 0]] * 2, [[0, 1, 1], [0, 0, 0]], [[0, 1, 1], [2, 0, 0]])
        if number is None:
            break
    eventually(lambda: context.worker_status(W0).live_tensors <= before, "every other tensor to be freed")


@pytest.fixture
def fetches(monkeypatch):
    made, fetch = [], RemoteWorker.fetch
    monkeypatch.setattr(RemoteWorker, "fetch", lambda *args: made.append(1) or fetch(*args))
    return made


def test_an_interrupt_leaves_the_clients_copy_of_a_block_right(context):
    def interrupt():
        raise KeyboardInterrupt

    for number in itertools.count():
        x = fnp.zeros(8, device=W0) + 0
        assert not any(bool(x[i] > x[0]) for i in range(8))
        with pytest.raises(KeyboardInterrupt), at_boundary(number, interrupt):
            x[1] += 1
            sys.setprofile(None)
            number = None
            raise KeyboardInterrupt
        assert float(x[1]) == x.tolist()[1]
        if number is None:
            break


def test_a_loop_that_branches_on_elements_waits_for_few_of_them(context, fetches):
    def program(x):
        for i in range(1, len(x)):
            if x[i] % 3 == 0 and x[i - 1] < x[i]:
                x[i] = x[i - 1] - 1
        return sum(1 for element in x if element > 10_000)

    array = np.arange(20_000)
    x = fnp.asarray(array, device=W0)
    assert program(x) == program(array) and len(fetches) < 50
    np.testing.assert_array_equal(x.numpy(), array)


def test_a_loop_that_runs_ahead_waits_for_nothing(pair, gate, fetches):
    x, held = fnp.ones(9, device=W0), gate()
    assert x[0] == 1
    held(x)
    total = sum(x[i] for i in range(9))
    assert len(fetches) == 1
    held.open()
    assert total == 9


def test_tensors_that_one_mask_selects_are_asked_for_one_size(context, fetches):
    x = far.arange(12, device=W0).reshape(6, 2)
    mask = x[:, 0] > 4
    assert [y.shape for y in (x[mask], x[:, 1][mask], x[mask])] == [(3, 2), (3,), (3, 2)] and len(fetches) == 1
    mask[0] = True
    assert x[mask].shape == (4, 2)


def test_a_known_scalar_is_a_tensor_like_any_other(context):
    x = fnp.arange(1.0, 9.0, device=W0)

    def known():
        found = next(element for element in (x[i % 8] for i in range(16)) if element > 0 and type(element._h) is Known)
        return found * 0 + 3

    assert (known().device, far.debug_info(known()).state) == (x.device, "ready")
    assert [float(y) for y in (fnp.exp(known() - 3), known().to_device(W1), (known() * x)[1])] == [1, 3, 6]
    assert float(far.function(lambda a: a * 2)(known())) == 6
    captured = known()
    assert float(far.function(lambda a: a * captured)(x[0])) == float(captured) == 3
    with far.device(W1):
        assert (captured + 1).device != x.device
    source = known()
    with far.GradientTape() as tape:
        tape.watch(source)
        y = source * source
    assert float(tape.gradient(y, source)) == 6
    x += 1
    assert [float(x[i]) for i in range(8)] == list(range(2, 10))
    far.take(x, far.asarray([99], device=W0))
    with pytest.raises(errors.OutOfRangeError):
        far.wait()
    with pytest.raises(errors.OutOfRangeError):
        x[7]
    far.clear_error()


@pytest.mark.filterwarnings("error")
def test_what_the_client_works_out_is_what_the_kernel_gives():
    scalars = [np.dtype(code).type(value) for code in "?bilBLfd" for value in (0, 7)]
    scalars += [np.int8(-3), np.uint64(2**64 - 1), np.float32("nan"), np.int64(2**62 + 1)]
    numbers, count = [True, -1, 70, 300, 2**63, 2**200, 0.5, 1e300], 0
    pairs = [(a, b) for a in scalars for b in scalars + numbers] + [(a, b) for a in numbers for b in scalars]
    for op in (OPS[name] for name in EXACT_OPS if name not in ("abs", "bitwise_invert", "logical_not", "negative")):
        for pair in pairs:
            if (known := worked_out(op, pair, None)) is not None:
                with np.errstate(all="ignore"):
                    expected = op.kernel(*pair)
                assert (known.spec.dtype, known.value.tobytes()) == (expected.dtype, expected.tobytes()), (op, pair)
                count += 1
    assert count > 5000
