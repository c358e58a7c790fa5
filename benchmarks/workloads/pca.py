"""scikit-learn's PCA on 200 MB that is made on a worker, beside the same fit on local NumPy."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import sklearn
import threadpoolctl
from sklearn.decomposition import PCA

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.timing import SETTLE_SECONDS, expect, in_turns, middle_turn, ratios, timed


def pca(job: Job) -> Iterator[Figure]:
    threads = len(os.sched_getaffinity(0))
    with connected(1, threads=threads) as (context, _), threadpoolctl.threadpool_limits(threads):
        with far.device(W0):
            remote = far.random.default_rng(job.seed).normal(size=(job.size(250_000, 10_000), 100))
            remote = remote * far.linspace(1, 10, 100)  # distinct variances make the components unique
        local = remote.numpy()
        yield from _compare(context, remote, local, job.size(9, 1))


def _compare(context: far.Context, remote: far.Tensor, local: Any, repeats: int) -> Iterator[Figure]:
    expected = PCA(5).fit(local)
    received = []

    def fit(data: Any) -> PCA:
        with sklearn.config_context(array_api_dispatch=data is remote):
            model = PCA(5).fit(data)
        far.wait()
        return model

    def measure(data: Any) -> float:
        time.sleep(SETTLE_SECONDS)
        before = context.traffic().bytes_received
        seconds, model = timed(fit, data)
        received.append(context.traffic().bytes_received - before)
        for name in ("explained_variance_", "components_"):
            expect(np.asarray(getattr(model, name)), getattr(expected, name), name, tolerance=1e-8)
        return seconds

    measure(remote)
    ours, numpy = in_turns(repeats, lambda: measure(remote), lambda: measure(local))
    title = f"PCA fit of {local.nbytes / 1e6:.0f} MB"
    note = middle_turn(ours, numpy, "{:.3f} s")
    yield Figure(f"{title}: time against NumPy", "x", ratios(ours, numpy), note, at_most=1.2)
    yield Figure(f"{title}: sent to the client", "kB", [max(received) / 1e3], at_most=1000)
