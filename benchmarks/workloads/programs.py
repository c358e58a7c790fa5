"""The time of each whole program on two single-threaded workers, and on one thread of local NumPy."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.job import Figure, Job
from benchmarks.programs import PEER_ENVIRONMENT, Problem, measure, pose


def _run(name: str, job: Job) -> Iterator[Figure]:
    if job.peer == "heat":
        yield _on_heat(name, job)
    else:
        yield {"farside": _on_farside, "numpy": _on_numpy, "dask": _on_dask}[job.peer](job, pose(name, job))


def _on_farside(job: Job, problem: Problem) -> Figure:
    import farside as far
    from benchmarks.peers.farside_peer import connected

    def solve() -> Any:
        result = problem.solve(far, *arrays)
        far.wait()
        return result

    def fetch(result: far.Tensor) -> Any:
        return result.numpy()

    with connected(2, threads=1), far.Mesh():
        arrays = [far.asarray(array) for array in problem.arrays]
        far.wait()
        return measure(job, problem, {"plain array code": solve}, fetch)


def _on_numpy(job: Job, problem: Problem) -> Figure:
    import threadpoolctl

    with threadpoolctl.threadpool_limits(1):
        return measure(job, problem, {"plain array code": partial(problem.solve, np, *problem.arrays)}, np.asarray)


def _on_dask(job: Job, problem: Problem) -> Figure:
    from benchmarks.programs import on_dask

    return on_dask.measure(job, problem)


def _on_heat(name: str, job: Job) -> Figure:
    launcher = [str(Path(sys.executable).with_name("mpiexec")), "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
    rank = [sys.executable, "-m", "benchmarks.programs.on_heat", name, json.dumps(asdict(job))]
    printed = subprocess.check_output([*launcher, *rank], env={**os.environ, **PEER_ENVIRONMENT}, text=True)
    return Figure(**json.loads(printed.splitlines()[-1]))


black_scholes = partial(_run, "black_scholes")
jacobi = partial(_run, "jacobi")
conjugate_gradients = partial(_run, "conjugate_gradients")
logistic = partial(_run, "logistic")
k_means = partial(_run, "k_means")
singular_values = partial(_run, "singular_values")
sort = partial(_run, "sort")
small_ops = partial(_run, "small_ops")
