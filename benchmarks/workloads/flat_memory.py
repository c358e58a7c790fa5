"""Resident sizes over 2 million ops with changing scalars and indices."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.memory import resident
from benchmarks.tools.timing import expect

PARTS = 20
_FLAT_MIB = 5


def growth(run: str, part: Callable[[], object], pids: dict[str, int]) -> Iterator[Figure]:
    """How far each process rises, after the first quarter of the parts has filled its bounded caches."""
    sizes = []
    for _ in range(PARTS):
        part()
        sizes.append([resident(pid) for pid in pids.values()])
    for name, series in zip(pids, zip(*sizes, strict=True), strict=True):
        early, late = max(series[: PARTS // 4]), max(series[PARTS // 4 :])
        note = f"{early:.1f} MiB in the first quarter, {late:.1f} MiB after it"
        yield Figure(f"{name}'s growth over {run}", "MiB", [late - early], note, at_most=_FLAT_MIB)


def flat_memory(job: Job) -> Iterator[Figure]:
    ops = job.size(2_000_000, 60_000)
    rounds = -(-ops // (3 * PARTS))
    values = np.random.default_rng(job.seed).integers(0, 100, rounds * PARTS)
    starts = iter(range(0, len(values), rounds))
    with connected(1) as (context, (worker,)):
        table = far.asarray(values, device=W0)

        def part() -> None:
            first = next(starts)
            total = far.zeros((), dtype=far.int64, device=W0)
            for i in range(first, first + rounds):  # no index or scalar comes twice
                total = total + table[i] * i
            expect(total.numpy(), values[first : first + rounds] @ np.arange(first, first + rounds), "the total")

        yield from growth(f"{ops:,} ops", part, {"Client": os.getpid(), "Worker": worker})
        yield Figure("Ops that the worker ran for it", "ops", [context.worker_status(W0).ops_executed])
