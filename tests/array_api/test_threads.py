"""Threads that write to one tensor. A switch is forced at every call boundary, so that no race is left to chance."""

import contextlib
import itertools
import sys

import numpy as np
import pytest
from support.harness import W0, eventually, in_thread
from support.interrupts import at_boundary

import farside as far

CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


@pytest.fixture(params=["client", "own executors", "one executor", "one synchronous executor"])
def setting(request, context):
    """The device, and the scope in which each thread works."""
    shared = "one" in request.param.split()
    scope = far.Executor(asynchronous="synchronous" not in request.param) if shared else contextlib.nullcontext()
    return CLIENT if request.param == "client" else W0, scope


def assign(x, row):
    x[row] = row + 1


def add_to_row(x, row):
    x[row] += row + 1


def through_views(x, row):
    x[:, :][row][::-1] += row + 1


def add_to_all(x, row):
    x += (row + 1) * (np.arange(len(x)) == row)[:, None].astype(np.float32)


def add_narrowed(x, row):
    x += (row + 1.0) * (np.arange(len(x)) == row)[:, None]


@far.function
def add_to(x, row):
    x[row] += row + 1


def traced(x, row):
    add_to(x, np.int64(row))


def traced_on_a_view(x, row):
    add_to(x[:, :], np.int64(row))


WRITES = [assign, add_to_row, through_views, add_to_all, add_narrowed, traced, traced_on_a_view]


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("write", WRITES)
def test_four_threads_write_distinct_rows(setting, eager_switching, write):
    device, scope = setting
    x = far.zeros((80, 2), dtype=far.float32, device=device)
    column = x[:, 0]

    def fill(first):
        with scope:
            for row in range(first, 80, 4):
                write(x, row)
                assert float(column[row]) == row + 1

    for thread in [in_thread(lambda first=first: fill(first)) for first in range(4)]:
        thread.result()
    assert x.tolist() == [[row + 1] * 2 for row in range(80)]


def rival(x, work):
    """Run `work` on another thread, now if the tensor's lock allows it, and else as soon as it does."""
    thread = in_thread(work)
    if not x._lock()._is_owned():
        thread.result()
    return thread


@pytest.mark.parametrize("write", WRITES)
def test_a_write_may_land_at_any_point_of_another(write):
    write(far.zeros((2, 2), dtype=far.float32), 0)  # traced beforehand, since threads wait for each other's traces
    for boundary in itertools.count():
        x, rivals = far.zeros((2, 2), dtype=far.float32), []
        with at_boundary(boundary, lambda x=x, rivals=rivals: rivals.append(rival(x, lambda: write(x, 1)))):
            write(x, 0)
        if not rivals:
            break
        rivals[0].result()
        assert x.tolist() == [[1, 1], [2, 2]], boundary
    assert boundary > 20


@pytest.mark.parametrize("take", [lambda x, _: x[1], lambda x, _: x[1, :], lambda _, stale: (stale + 0, stale)[1]])
def test_a_view_sees_a_write_that_lands_while_it_is_taken(context, take):
    for boundary in itertools.count():
        x, rivals = far.zeros((2, 2), device=W0), []
        stale = x[1]
        x[0] = 1
        with at_boundary(boundary, lambda x=x, rivals=rivals: rivals.append(rival(x, lambda: assign(x, 1)))):
            view = take(x, stale)
        if not rivals:
            break
        rivals[0].result()
        assert view.tolist() == [2, 2], boundary


def test_tensors_that_are_written_from_each_others_views_do_not_deadlock(context, eager_switching):
    a, b = far.zeros((2, 3), device=W0), far.zeros((2, 3), device=W0)
    a[0], b[0] = 1, 2

    def add(target, source):
        row = source[0]
        for _ in range(100):
            target[1] += row

    for thread in [in_thread(lambda: add(a, b)), in_thread(lambda: add(b, a))]:
        thread.result()
    assert (a[1].tolist(), b[1].tolist()) == ([200] * 3, [100] * 3)


def test_reading_a_view_keeps_its_timeout_while_another_thread_is_writing(pair, gate):
    held, x = gate(), far.zeros((2, 2), device=W0)
    view, operand = x[0], held(far.ones(2, device=W0))
    x += 0

    def write():
        with far.Executor(asynchronous=False):
            x[...] += operand

    writer = in_thread(write)
    eventually(lambda: not x._lock().acquire(blocking=False) or x._lock().release(), "the write to begin")
    for read in (view.numpy, view.wait):
        with pytest.raises(far.errors.DeadlineExceededError):
            read(timeout=0.05)
    held.open()
    writer.result()
    assert view.tolist() == [1, 1]
