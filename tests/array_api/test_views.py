"""Indexing, views and writes."""

import operator

import numpy as np
import pytest
from support.op_draws import Draws
from support.op_modes import CLIENT, WORKER

import farside as far
from farside import errors

OTHER_WORKER = "/job:worker/replica:0/task:1/device:CPU:0"


@pytest.fixture(params=[CLIENT, WORKER], ids=["local", "remote"])
def anywhere(request):
    if request.param == WORKER:
        request.getfixturevalue("context")
    with far.device(request.param):
        yield


def run_program(seed, share=False):
    """Do the same random things to pairs of an array and a tensor."""
    d = Draws(seed)
    start = d.array(d.shape(1, 3, min_size=2), ["int64", "float32"])
    memory = start.copy()
    pairs = [(start, far.asarray(memory, copy=False if share else None))]
    for _ in range(30):
        array, tensor = pairs[d.int(0, len(pairs) - 1)]
        action = d.pick("view", "view", "gather", "assign", "copy over", "in place", "item in place", "derive", "read")
        key = d.key(array.shape, advanced=action == "gather" or (action != "view" and d.int(0, 3) == 0))
        key = key[0] if len(key) == 1 else key
        if action in ("view", "gather"):
            pairs.append((np.asarray(array[key]), tensor[key]))
        elif action == "assign":
            value = d.pick(d.int(-9, 9), d.array(d.narrower(np.shape(array[key])), ["int8"]))
            array[key] = tensor[key] = value
        elif action == "copy over" and array.ndim:
            array[::-1], tensor[::-1] = array, tensor
        elif action == "in place":
            update, value = d.pick(operator.iadd, operator.isub, operator.imul), d.int(-2, 2)
            own_row = array.ndim and array.size and d.flag() and update is not operator.imul
            assert update(tensor, tensor[-1:] if own_row else value) is tensor
            update(array, array[-1:] if own_row else value)
        elif action == "item in place":
            array[key] += 1
            tensor[key] += 1
        elif action == "derive":
            pairs.append((array.T.copy(), tensor.T))
        elif share and d.flag():
            start += 1
            memory += 1
        else:
            np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
        if len(pairs) > 3 and d.int(0, 5) == 0:
            del pairs[d.int(0, len(pairs) - 1)]
    for array, tensor in pairs:
        assert tensor.shape == array.shape
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    if share:
        np.testing.assert_array_equal(memory, start)


def test_random_programs_agree_with_numpy(anywhere):
    for seed in range(80):
        run_program(seed)


def test_random_programs_on_shared_memory_agree_with_numpy():
    for seed in range(120):
        run_program(seed, share=True)


def test_one_integer_for_each_axis_gives_a_copy(anywhere):
    x = far.arange(3)
    x[0], x[2] = x[2], x[0]
    assert x.tolist() == [2, 1, 0]


def test_a_loop_over_rows_reads_writes_and_checks_each(anywhere):
    x = far.reshape(far.arange(12), (6, 2))
    rows = list(x)
    for i in range(-6, 6):
        x[i] += 1
        rows[i][0] *= -1
    assert [row.tolist() for row in rows] == x.tolist() == [[2 * i, 2 * i + 3] for i in range(6)]
    for outside in (6, -7):
        with pytest.raises(IndexError, match="size 6"):
            x[outside]
    del rows[1:]
    assert len(x._views) == 1


def test_a_tensor_as_an_index_gives_a_copy():
    x, i = far.zeros((2, 2)), far.asarray(1)
    x[i][0] = 1
    x[i, 1] = 2
    assert x.tolist() == [[0, 0], [0, 2]]


def test_an_empty_list_selects_nothing():
    assert far.take_along_axis(far.arange(3), []).shape == far.repeat(far.arange(0), []).shape == (0,)
    x = far.ones((3, 2))
    assert x[[]].shape == far.take(x, [], axis=0).shape == (0, 2)


def test_functions_give_independent_values(anywhere):
    x = far.zeros((2, 2))
    results = [x.T, x.reshape(4), far.real(x), far.flip(x), far.unstack(x)[0], x.to_device(x.device), x[[0]]]
    for result in [*results, far.broadcast_to(x, (3, 2, 2)), far.asarray(x, copy=True), far.imag(x)]:
        result += 1
        assert np.all(result.numpy() == 1)
    assert not x.numpy().any()


def test_views_of_a_tensor_whose_shape_depends_on_values(anywhere):
    x = far.arange(10)
    big = x[x > 4]
    tail = big[1:][::2]
    tail *= 10
    big[-1] = 0
    assert (big.tolist(), tail.tolist(), int(x[6])) == ([5, 60, 7, 80, 0], [60, 80], 6)


def test_in_place_operators_keep_dtype_and_shape(anywhere):
    x = far.ones((2, 2), dtype=far.float32)
    row = x[0]
    x += np.full(2, 0.5)
    row *= far.full(2, 2.0)
    x @= far.eye(2)
    assert (x.dtype, x.tolist()) == (far.float32, [[3, 3], [1.5, 1.5]])
    counts = far.ones(2, dtype=far.int32)
    with pytest.raises(TypeError, match="float64"):
        counts /= 2
    for other in (far.ones((3, 2, 2), dtype=far.float32), far.ones((1, 2, 2))):
        with pytest.raises(ValueError, match="shape"):
            x += other
    assert (counts.tolist(), row.tolist()) == ([1, 1], [3, 3])


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (3, IndexError),
        ((0, -5), IndexError),
        (2**70, IndexError),
        ((0, 0, 0), IndexError),
        ((..., ...), IndexError),
        (1.0, IndexError),
        ("a", IndexError),
        ([0.5], IndexError),
        (np.array([0.0]), IndexError),
        (np.array([True, False]), IndexError),
        (([0, 1], [0, 1, 2]), IndexError),
        (slice(0.5, None), TypeError),
        (slice(None, None, 0), ValueError),
    ],
    ids=str,
)
def test_a_bad_key_raises_at_the_call(context, key, error):
    x = far.zeros((3, 4), device=WORKER)
    for attempt in (lambda: x[key], lambda: x.__setitem__(key, 1)):
        with pytest.raises(error) as caught:
            attempt()
        assert isinstance(caught.value, errors.FarsideError)
    assert not x.numpy().any()


def test_assigned_values_are_cast_as_in_numpy(anywhere):
    x = far.zeros(3, dtype=far.uint8)
    x[0], x[1:] = 2.9, [3, True]
    for value, error in [(256, OverflowError), ([-1], OverflowError), (far.nan, ValueError), (1j, TypeError)]:
        with pytest.raises(error):
            x[:] = value
    with pytest.raises(ValueError, match="broadcast"):
        x[:2] = far.ones(3)
    assert x.tolist() == [2, 3, 1]


@pytest.mark.parametrize(("value", "error"), [(np.float32("nan"), ValueError), (np.int64(300), OverflowError)])
def test_a_numpy_scalar_has_to_fit_as_a_python_number_does(value, error):
    x = far.zeros(2, dtype=far.int8)
    x[1] = np.float32(2.7)
    with pytest.raises(error):
        x[0] = value
    assert x.tolist() == [0, 2]


def test_a_write_that_fails_changes_nothing():
    x = far.full(3, 2)
    with pytest.raises(IndexError):
        x[[0, 1, 7]] = 5
    with pytest.raises(ValueError):
        x[x > 0] = far.ones(2)
    with pytest.raises(ValueError, match="negative"):
        x **= far.asarray([2, 2, -1])
    assert x.tolist() == [2, 2, 2]


def test_updating_a_row_reuses_the_buffer():
    x = far.zeros((100, 100))
    address = x._h.array.ctypes.data
    kept = x[50:]
    for i in range(3):
        x[i] += 1
        x[i][i] = 5
        x[-1, i : i + 2] *= 2
        assert x._h.array.ctypes.data == address
        assert not kept.numpy().any()


def test_a_view_stays_with_its_base(context):
    x = far.zeros(4, device=WORKER)
    with far.device(OTHER_WORKER):
        view = x[1:]
        view += 1
        x[0] = far.asarray(7.0)
        assert str(view.device) == str(x.device) == WORKER
    assert (x.tolist(), view.tolist()) == ([7, 1, 1, 1], [1, 1, 1])


def test_a_view_is_readable_in_the_error_state(context):
    x = far.arange(6, device=WORKER)
    view = x[::-2]
    x += 1
    far.take(x, far.asarray([99]))
    with pytest.raises(errors.OutOfRangeError):
        far.wait()
    with pytest.raises(errors.OutOfRangeError):
        x[1:]
    assert view.tolist() == [6, 4, 2]
    assert "[6, 4, 2]" in repr(view)
    far.clear_error()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.thorough
def test_a_write_goes_through_any_number_of_chained_views(anywhere, traced):
    def last_of_the_positive(x):
        view = positive = x[x > 0]
        for _ in range(2000):
            view = view[1:]
        view += 10
        view *= 2
        return positive, view

    positive, view = (far.function(last_of_the_positive) if traced else last_of_the_positive)(far.arange(2003))
    assert (positive[-3:].tolist(), view.tolist()) == ([2000, 4022, 4024], [4022, 4024])
