"""The memory of received tensors, which a worker uses again."""

import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from support.harness import W0, W1

import farside as far
from farside_server.execution import buffers
from farside_server.execution.buffers import Buffers

MIB = 1 << 20
BYTE = np.dtype(np.uint8)


def test_memory_is_used_again_only_when_its_last_view_has_gone():
    pool = Buffers(8 * MIB)
    first = pool.empty((2 * MIB,), BYTE)
    address, view = first.ctypes.data, first[5:].reshape(1, -1)
    del first
    second = pool.empty((2 * MIB,), BYTE)
    assert (pool.idle_bytes(), np.shares_memory(second, view)) == (0, False)
    del view
    third = pool.empty((512, 1023), np.dtype(np.float32))
    assert (third.ctypes.data, third.shape, third.flags.writeable, pool.idle_bytes()) == (address, (512, 1023), True, 0)


def test_idle_memory_is_bounded_in_size_and_in_time(monkeypatch):
    pool = Buffers(8 * MIB)
    arrays = [pool.empty((size,), BYTE) for size in (1000, 9 * MIB, 3 * MIB, 3 * MIB, 3 * MIB)]
    arrays.clear()
    assert pool.idle_bytes() == 6 * MIB
    pool.shrink_to(4 * MIB)
    pool.tidy()
    assert pool.idle_bytes() == 3 * MIB
    monkeypatch.setattr(buffers, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 6))
    pool.tidy()
    assert pool.idle_bytes() == 0


def test_a_view_on_the_worker_keeps_its_values_while_more_tensors_arrive(context):
    views = [far.flip(far.full(2 * MIB, n, dtype=BYTE, device=W0).to_device(W1)) for n in range(4)]
    for _ in range(4):
        far.full(2 * MIB, 99, dtype=BYTE, device=W0).to_device(W1).wait()
    assert [set(np.unique(view.numpy())) for view in views] == [{0}, {1}, {2}, {3}]


def test_idle_buffers_give_way_and_received_tensors_are_counted_and_changed_in_place(fleet):
    context = fleet.connect(fleet.worker("--memory-limit", "64MiB"))
    data = np.ones(15 * MIB, np.uint8)
    far.asarray(data, device=W0).wait()
    far.ones(62 * MIB, dtype=BYTE, device=W0).wait()
    held = [far.asarray(data, device=W0) for _ in range(4)]
    held[0] += 1  # for which there is room only in place
    assert (int(far.min(held[0])), int(far.max(held[1]))) == (2, 1)
    assert context.worker_status(W0).live_bytes // MIB == 60
    with pytest.raises(far.errors.ResourceExhaustedError):
        far.asarray(data, device=W0).wait()
    far.clear_error()


class Walked(deque):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


def test_idle_buffers_are_counted_without_a_walk(monkeypatch):
    kept = Buffers(8 * MIB)
    idle = kept._idle = Walked()
    arrays = [kept.empty((MIB,), BYTE) for _ in range(10)]
    idle.walks = 0
    del arrays
    assert kept.idle_bytes() == 8 * MIB
    kept.shrink_to(5 * MIB)  # as for every op that reserves memory
    assert (kept.idle_bytes(), len(idle), idle.walks) == (5 * MIB, 5, 0)
    again = kept.empty((MIB,), BYTE)
    assert kept.idle_bytes() == 4 * MIB
    del again
    monkeypatch.setattr(buffers, "_LINGER_SECONDS", -1)
    kept.tidy()
    assert (kept.idle_bytes(), len(idle)) == (0, 0)
