"""Four-element adds: a dependent chain, and one at a time with its fetch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from benchmarks import peers
from benchmarks.job import Figure, Job
from benchmarks.tools.timing import Loop, expect, fastest


def check_chain(count: int, result: Any) -> None:
    expect(result, peers.STEP * count, "the chain's sum")


def _check_round_trips(count: int, results: Any) -> None:
    expect(results, [peers.STEP] * count, "the fetched sums")


def chain(job: Job) -> Iterator[Figure]:
    with peers.start(job.peer) as peer:
        peer.worker_pids()
        yield fastest(job, "chain", "ops/s", {form: Loop(run, check_chain) for form, run in peer.chains().items()})


def round_trip(job: Job) -> Iterator[Figure]:
    with peers.start(job.peer) as peer:
        peer.worker_pids()
        forms = {form: Loop(run, _check_round_trips) for form, run in peer.round_trips().items()}
        rate = fastest(job, "round trip", "ms", forms)
        yield dataclasses.replace(rate, samples=[1000 / sample for sample in rate.samples])
