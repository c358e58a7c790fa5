"""Timing work whose result is checked off the clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from benchmarks.job import Figure, Job

T = TypeVar("T")

SETTLE_SECONDS = 0.2  # an idle BLAS pool spins for a while, on the cores that the other side needs next


def timed(work: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def expect(actual: Any, expected: Any, what: str, tolerance: float = 0.0) -> None:
    """Fail the job on a wrong value. `tolerance` is a share of the largest expected magnitude."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if tolerance and actual.shape == expected.shape:
        good = np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
    else:
        good = np.array_equal(actual, expected)
    if not good:
        raise AssertionError(f"wrong value of {what}: got {actual.ravel()[:4]}, expected {expected.ravel()[:4]}")


@dataclass(frozen=True)
class Loop:
    """`run(count)` does something `count` times and gives a result, which `check(count, result)` judges."""

    run: Callable[[int], Any]
    check: Callable[[int, Any], None]

    def rate(self, count: int) -> float:
        seconds, result = timed(self.run, count)
        self.check(count, result)
        return count / seconds

    def count_for(self, seconds: float) -> int:
        """Warm up, and find a count that takes about this long."""
        self.rate(2)
        count = 8
        while count / (rate := self.rate(count)) < seconds / 4:
            count *= 3
        return max(2, round(rate * seconds))


def fastest(job: Job, name: str, unit: str, forms: Mapping[str, Loop]) -> Figure:
    """Try every form, then measure the fastest one afresh, so that having many forms is no advantage."""
    counts = {form: loop.count_for(job.seconds) for form, loop in forms.items()}
    best = max(counts, key=counts.__getitem__)
    tried = ", ".join(f"{form} {count / job.seconds:,.0f}/s" for form, count in counts.items() if form != best)
    note = f"{best} (also tried: {tried})" if tried else best
    return Figure(name, unit, [forms[best].rate(counts[best]) for _ in range(job.repeats)], note)


def quickest(job: Job, name: str, forms: Mapping[str, Callable[[], float]], tries: int = 2) -> Figure:
    """As `fastest`, for forms that do a fixed piece of work and give its seconds. The tries also warm up."""
    tries = tries if len(forms) > 1 else 1
    trials = {form: 1000 * min(run() for _ in range(tries)) for form, run in forms.items()}
    best = min(trials, key=trials.__getitem__)
    tried = "; ".join(f"{form} {time:,.0f} ms" for form, time in trials.items() if form != best)
    note = f"{best} (also tried: {tried})" if tried else best
    return Figure(name, "ms", [1000 * forms[best]() for _ in range(job.repeats)], note)


def in_turns(repeats: int, *measures: Callable[[], float]) -> list[list[float]]:
    """The samples of each measure. They take turns in changing order, so that a drifting machine favours none."""
    samples: list[list[float]] = [[] for _ in measures]
    turns = list(zip(measures, samples, strict=True))
    for _ in range(repeats):
        for measure, taken in turns:
            taken.append(measure())
        turns.reverse()
    return samples


def ratios(tops: list[float], bottoms: list[float]) -> list[float]:
    return [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]


def middle_turn(tops: list[float], bottoms: list[float], form: str) -> str:
    """The two sides of the median ratio, as in "3 s against 2 s"."""
    turns = sorted(zip(tops, bottoms, strict=True), key=lambda turn: turn[0] / turn[1])
    return " against ".join(map(form.format, turns[len(turns) // 2]))
