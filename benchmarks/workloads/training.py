"""Training steps a second, eager and traced, with everything on one worker."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator

from benchmarks import peers
from benchmarks.job import Figure, Job
from benchmarks.tools.timing import Loop, fastest
from benchmarks.training import by_hand, check


def training(job: Job) -> Iterator[Figure]:
    if job.peer == "numpy":
        import threadpoolctl

        threadpoolctl.threadpool_limits(1)  # matrices this small only lose by threads
        figure = fastest(job, "eager", "steps/s", {"gradients by hand": Loop(by_hand, check)})
        yield from (figure, dataclasses.replace(figure, name="traced"))
        return
    with peers.start(job.peer):
        eager, traced = importlib.import_module(f"benchmarks.training.on_{job.peer}").forms()
        for name, forms in (("eager", eager), ("traced", traced)):
            yield fastest(job, name, "steps/s", {form: Loop(run, check) for form, run in forms.items()})
