"""Resident sizes over 10,000 training steps, eager and traced."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import connected
from benchmarks.training import check
from benchmarks.training.on_farside import Model
from benchmarks.workloads.flat_memory import PARTS, growth


def training_memory(job: Job) -> Iterator[Figure]:
    steps = job.size(10_000, 400)
    for kind in ("eager", "traced"):
        with connected(1, threads=1) as (_, (worker,)):
            model = Model()
            step = model.step if kind == "eager" else far.function(model.step)
            part = functools.partial(model.go_on, step, steps // PARTS)
            figures = list(growth(f"{steps:,} {kind} steps", part, {"Client": os.getpid(), "Worker": worker}))
            check(steps, model.go_on(step, 0))
            yield from figures
