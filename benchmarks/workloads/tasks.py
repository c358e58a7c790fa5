"""Trivial tasks on two workers: many at once, and one at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import own_code
from benchmarks.job import Figure, Job
from benchmarks.tools.timing import Loop, expect, fastest, quickest, timed


def _check(count: int, results: list[int]) -> None:
    expect(results, range(1, count + 1), "the tasks' results")


def _loop(form: Callable[[range], list[int]]) -> Loop:
    return Loop(lambda count: form(range(count)), _check)


def checked_time(peer: own_code.Tasks, form: Callable[[range], list[int]], count: int) -> float:
    peer.settle()
    seconds, results = timed(form, range(count))
    _check(count, results)
    return seconds


def tasks(job: Job) -> Iterator[Figure]:
    count = job.size(5000, 200)
    with own_code.start(job.peer) as peer:
        rate = fastest(job, "one task", "ms", {name: _loop(form) for name, form in peer.one_by_one.items()})
        yield dataclasses.replace(rate, samples=[1000 / sample for sample in rate.samples])
        for kind in ("mapped", "batched", "submitted"):
            forms = {name: partial(checked_time, peer, form) for name, form in getattr(peer, kind).items()}
            for form in forms.values():
                form(100)
            yield quickest(job, f"{kind} tasks", {name: partial(form, count) for name, form in forms.items()}, tries=1)
