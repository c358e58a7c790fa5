"""The cost of keeping the buffers of received tensors."""

from collections import deque

import numpy as np

from farside_server.execution import buffers

MIB = 1 << 20


class Walked(deque):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


def test_idle_buffers_are_counted_without_a_walk(monkeypatch):
    kept = buffers.Buffers(8 * MIB)
    idle = kept._idle = Walked()
    arrays = [kept.empty((MIB,), np.dtype(np.uint8)) for _ in range(10)]
    idle.walks = 0
    del arrays
    assert kept.idle_bytes() == 8 * MIB
    kept.shrink_to(5 * MIB)  # as for every op that reserves memory
    assert (kept.idle_bytes(), len(idle), idle.walks) == (5 * MIB, 5, 0)
    again = kept.empty((MIB,), np.dtype(np.uint8))
    assert kept.idle_bytes() == 4 * MIB
    del again
    monkeypatch.setattr(buffers, "_LINGER_SECONDS", -1)
    kept.tidy()
    assert (kept.idle_bytes(), len(idle)) == (0, 0)
