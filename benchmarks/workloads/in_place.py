"""Rounds of `x[i] += 1`, which should cost the same on a tensor of 100 MB as on one of 1 MB."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed


def in_place(job: Job) -> Iterator[Figure]:
    rounds = job.size(10_000, 1_000)

    def increment(x: far.Tensor, indices: list[int]) -> None:
        for i in indices:
            x[i] += 1
        x.wait()

    def measure(megabytes: int) -> float:
        length = megabytes * 10**6 // 8
        indices = np.random.default_rng(job.seed).integers(0, length, rounds)
        x = far.ones(length, dtype=far.int64, device=W0)  # unlike zeros, ones have touched every page
        x.wait()
        seconds, _ = timed(increment, x, indices.tolist())
        expect(x.numpy(), 1 + np.bincount(indices, minlength=length), "the counts")
        return seconds

    with connected(1):
        measure(1)
        small, large = in_turns(job.repeats, lambda: measure(1), lambda: measure(100))
    note = middle_turn(large, small, "{:.3f} s")
    yield Figure(f"{rounds:,} of x[i] += 1: 100 MB against 1 MB", "x", ratios(large, small), note, at_most=1.25)
