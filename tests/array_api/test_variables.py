"""Variables: snapshots, atomic updates, sharing, and what errors do to them."""

import copy
import pickle
import threading

import numpy as np
import pytest
from support.harness import W0, W1, eventually

import farside as far
from farside import errors

PS = "/job:ps/replica:0/task:0/device:CPU:0"
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def variable(value, device=PS, **options):
    with far.device(device):
        return far.Variable(value, **options)


@pytest.fixture(params=[CLIENT, PS], ids=["client", "ps"])
def home(request, context):
    return request.param


def test_each_use_is_a_snapshot(home):
    initial = np.arange(4.0)
    v = variable(initial, home)
    initial[:] = 9
    uses = [far.asarray(v), far.asarray(v, device=home), v[:], v.reshape(4), v.to_device(W0), copy.deepcopy(v)]
    v.assign_add(np.ones(4)).assign_sub(0.5)
    v *= 2
    v[0] = -1
    assert isinstance(v, far.Variable) and str(v.device) == home
    assert [use.tolist() for use in uses] == [[0, 1, 2, 3]] * len(uses)
    assert v.tolist() == pickle.loads(pickle.dumps(v)).tolist() == [-1, 3, 5, 7]
    assert repr(v).startswith("Variable([-1.,")


def test_an_update_leaves_the_assigned_tensor_alone(home):
    x = far.ones(3, device=home)
    v = variable(x, home).assign_add(1.0).assign(x).assign_add(v0 := variable(x, home))
    assert (x.tolist(), v.assign_add(v).tolist(), v0.tolist()) == ([1, 1, 1], [4, 4, 4], [1, 1, 1])
    assert v.assign(0).tolist() == [0, 0, 0]


def test_scatter_add_counts_repeats_and_fails_whole(home):
    v = variable(np.zeros((3, 2), np.float32), home)
    v.scatter_add([0, 2, 0], [[1, 2], [3, 4], [5, 6]]).scatter_add([], 1).scatter_add(far.asarray([-2]), 7)
    with pytest.raises(errors.OutOfRangeError, match="scatter_add"):
        v.scatter_add([0, 1, 3], 100).wait()
    far.clear_error()
    assert v.tolist() == [[6, 8], [7, 7], [3, 4]]


def test_scatter_add_broadcasts_updates_over_indices(home):
    v = variable(np.zeros(4, np.int32), home)
    assert v.scatter_add([[0, 0, 3], [2, 3, 0]], [1, 10, 100]).tolist() == [111, 0, 1, 110]


def test_in_place_operators_narrow_as_numpys_do(home):
    v = variable(np.ones(2, np.float32), home)
    v += np.array([1.0, 2.0])
    assert (v.dtype, v.numpy().dtype, v.tolist()) == (np.float32, np.float32, [2, 3])
    with pytest.raises(TypeError):
        v += 1j


@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
def test_a_mismatch_raises_at_the_call(context, method):
    v = variable(np.zeros((2, 3), np.int32))
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(2, 3\) and the value \(3,\)"):
        getattr(v, method)(np.zeros(3, np.int32))
    for value in (np.zeros((2, 3)), 0.5, [[0.5] * 3] * 2):
        with pytest.raises(TypeError, match="dtype int32 and the value float64"):
            getattr(v, method)(value)
    assert far.clear_error() is None


def test_an_indexed_read_runs_where_the_variable_lives(context):
    v = variable(np.arange(6.0).reshape(3, 2))
    with far.device(W0):
        rows = far.asarray([2, 0])
        reads = [v[rows], far.take(v, rows, axis=0), v[::-2]]
        assert str((v + 1).device) == W0
    assert [(str(read.device), read.tolist()) for read in reads] == [(PS, [[4, 5], [0, 1]])] * 3


def test_a_copy_of_a_variable_is_not_kept(context):
    v = variable(1.0)
    with far.device(W1):
        assert [float(v.assign_add(1) * 1) for _ in range(3)] == [2, 3, 4]


def test_clear_error_names_the_variables_that_missed_updates(pair, gate):
    early, late, gate = variable(0.0, W0), variable(0.0, W0, shared_name="late"), gate()
    early.assign_add(1)
    late.assign_add(1)
    gate(far.ones(1, device=W0), fail="injected")
    late.assign_add(1)
    gate.open()
    report = far.clear_error()
    assert [v.name for v in report.missed_updates] == ["late"] and "missed updates: late" in str(report)
    assert (float(early), float(late)) == (1, 1)


def test_clients_share_by_name_and_only_by_name(cluster, context):
    mine, private = variable(1.0, shared_name="total"), variable(1.0)
    with far.connect(cluster):
        theirs, other = variable(50.0, shared_name="total"), variable(2.0)
        theirs.assign_add(other).wait()
        with pytest.raises(errors.InvalidArgumentError, match=r"'total' exists as float64 with shape \(\)"):
            variable([1.0], shared_name="total")
        with pytest.raises(TypeError, match="not int64"):
            variable(1, shared_name="total")
        assert far.clear_error() is None
    assert (float(mine), float(private)) == (3, 1)
    del mine, theirs
    eventually(lambda: float(variable(7.0, shared_name="total")) == 7, "the name to be free again")


def test_updates_from_many_threads_are_atomic(context):
    v = variable(np.zeros(50_000))
    torn = []

    def work():
        for _ in range(50):
            v.assign_add(1.0)
            snapshot = far.asarray(v)
            torn.append(snapshot.max() - snapshot.min())
        far.wait()

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(v.tolist()) == {150} and not far.stack(torn).numpy().any()


def test_an_update_reuses_the_buffer_unless_a_read_holds_it():
    v = far.Variable(np.zeros(10))

    def address():
        return v._resource.array.array.ctypes.data

    before = address()
    row = v[2:]
    v.assign_add(1.0).scatter_add([1], 1.0)
    assert address() == before and not row.numpy().any()
    snapshot = far.asarray(v)
    v.assign_add(1.0)
    assert address() != before and snapshot[0] == 1
