"""Time and memory at ten times the ops, the live tensors, and a tensor's size."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, W1, add_chain, connected
from benchmarks.tools.memory import MIB, peak, resident
from benchmarks.tools.timing import expect, timed
from benchmarks.workloads.small_ops import check_chain


def ops(job: Job) -> Iterator[Figure]:
    def work(count: int) -> float:
        seconds, result = timed(add_chain, count)
        check_chain(count, result)
        return seconds

    return _tenfold(job, "ops", job.size(50_000, 5_000), work)


def live_tensors(job: Job) -> Iterator[Figure]:
    def hold_and_add_up(count: int) -> far.Tensor:
        one = far.ones(4, dtype=far.int64, device=W0)
        held = [one * i for i in range(count)]
        far.wait()
        total = one * 0
        while held:
            total = total + held.pop()
        total.wait()
        return total

    def work(count: int) -> float:
        seconds, total = timed(hold_and_add_up, count)
        expect(total.numpy(), np.full(4, count * (count - 1) // 2), "the tensors' sum")
        return seconds

    return _tenfold(job, "live tensors", job.size(20_000, 2_000), work)


def tensor_size(job: Job) -> Iterator[Figure]:
    """Even the smaller size is past the processor's caches, and past what malloc keeps for reuse."""

    def work(mebibytes: int) -> float:
        array = np.arange(mebibytes * MIB // 4, dtype=np.int32)
        seconds, result = timed(lambda: (far.asarray(array, device=W0) + 1).to_device(W1).numpy())
        array += 1
        expect(result, array, "the array that came back")
        return seconds

    return _tenfold(job, "MiB in a tensor", job.size(64, 4), work)


def _tenfold(job: Job, what: str, small: int, work: Callable[[int], float]) -> Iterator[Figure]:
    """The smaller size goes first, because a process's peak only rises."""
    with connected(2) as (_, workers):
        pids = [os.getpid(), *workers]
        work(1)
        idle = sum(map(resident, pids))
        times, peaks = [], []
        for size, repeats in ((small, job.repeats), (10 * small, job.size(3, 1))):
            times.append(median(work(size) for _ in range(repeats)))
            peaks.append(sum(map(peak, pids)))
    title = f"From {small:,} to {10 * small:,} {what}"
    yield Figure(f"{title}: time", "x", [times[1] / times[0]], f"{times[0]:.3f} s, then {times[1]:.3f} s", at_most=10)
    note = f"peaks of all three processes: {peaks[0]:,.0f} MiB, then {peaks[1]:,.0f} MiB; {idle:,.0f} MiB when idle"
    yield Figure(f"{title}: memory", "x", [peaks[1] / peaks[0]], note, at_most=10)
