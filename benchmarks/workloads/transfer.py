"""256 MiB up to a worker, across to the other, and down."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

from benchmarks import peers
from benchmarks.job import Figure, Job
from benchmarks.tools.memory import GIB, MIB
from benchmarks.tools.timing import expect, timed

_WARM_UPS = 2


def transfer(job: Job) -> Iterator[Figure]:
    size = job.size(256, 32) * MIB
    array = np.random.default_rng(job.seed).random(size // 4, np.float32)  # random, so that nothing compresses it
    expected = array + 1 + 1
    with peers.start(job.peer) as peer:
        peer.worker_pids()
        tours = [_tour(peer, array, expected) for _ in range(_WARM_UPS + job.size(3, 1))][_WARM_UPS:]
        for name, times in zip(("up", "across", "down"), zip(*tours, strict=True), strict=True):
            yield Figure(name, "GiB/s", [size / GIB / seconds for seconds in times])


def _tour(peer: peers.Peer, array: peers.Array, expected: peers.Array) -> tuple[float, float, float]:
    _pause()
    up, handle = timed(peer.upload, array)
    handle = peer.plus_one(handle, 0)
    _pause()
    across, copy = timed(peer.across, handle)
    handle = copy = peer.plus_one(copy, 1)
    _pause()
    down, result = timed(peer.download, handle)
    expect(result, expected, "the array that came back")
    return up, across, down


def _pause() -> None:
    """Let the workers free what was dropped, off the clock."""
    time.sleep(0.05)
