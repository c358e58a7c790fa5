"""The mesh's large programs on one worker with two threads, beside local NumPy with as many BLAS threads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import threadpoolctl

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers import Array
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.programs import Problem, on_numexpr, pose
from benchmarks.tools.memory import MIB, peak, resident
from benchmarks.tools.timing import SETTLE_SECONDS, expect, in_turns, middle_turn, ratios, timed

THREADS = 2
SPARE_MIB = 50
# Each program after Black-Scholes: its title, and the least lead over NumPy. 1 / 1.2 is 1.2 times NumPy's time.
OTHERS = {
    "jacobi": ("Jacobi", 1.5),
    "conjugate_gradients": ("Conjugate gradients", 1 / 1.2),
    "logistic": ("Logistic regression", 1 / 1.2),
    "k_means": ("16-means", 1 / 1.2),
    "singular_values": ("Singular values", 1 / 1.2),
    "sort": ("Sort", 1 / 1.2),
}
_PLAIN, _TRACED = "Black-Scholes on one worker", "Black-Scholes in a traced function"


def one_worker(job: Job) -> Iterator[Figure]:
    import numexpr

    numexpr.set_num_threads(THREADS)
    with threadpoolctl.threadpool_limits(THREADS):
        yield from black_scholes(job, numexpr.evaluate)
        for name in OTHERS:
            yield other(job, name)


def black_scholes(job: Job, evaluate: Callable[..., Any]) -> Iterator[Figure]:
    problem = pose("black_scholes", job)
    local = partial(problem.solve, np, *problem.arrays)
    expected = local()
    clock = partial(checked_time, job, expected)
    forms = on_numexpr.forms(evaluate, *problem.arrays)
    best = min(forms, key=lambda form: min(clock(forms[form]) for _ in range(2)))
    with _on_worker(problem) as (plain, traced, _):
        measures = [partial(clock, solve) for solve in (plain, traced, local, forms[best])]
        in_turns(1, *measures[:2])
        ours, ours_traced, numpy, theirs = in_turns(job.repeats, *measures)
    yield _lead(f"{_PLAIN}: lead over NumPy", ours, numpy, at_least=2.5)
    yield _lead(f"{_TRACED}: lead over NumPy", ours_traced, numpy)
    yield _lead(f"Black-Scholes in numexpr, {best}: lead over NumPy", theirs, numpy)
    yield _lead(f"{_PLAIN}: lead over numexpr", ours, theirs)
    yield from _peaks(_PLAIN, problem, expected, trace=False)
    yield from _peaks(_TRACED, problem, expected, trace=True)


def other(job: Job, name: str) -> Figure:
    problem = pose(name, job)
    local = partial(problem.solve, np, *problem.arrays)
    clock = partial(checked_time, job, local())
    with _on_worker(problem) as (plain, _, _):
        clock(plain)
        ours, numpy = in_turns(job.repeats, partial(clock, plain), partial(clock, local))
    title, least = OTHERS[name]
    return _lead(f"{title} on one worker: lead over NumPy", ours, numpy, at_least=least)


def checked_time(job: Job, expected: Array, solve: Callable[[], Any]) -> float:
    """In ms. The result is freed before the next run."""
    time.sleep(job.size(SETTLE_SECONDS, 0))
    seconds, result = timed(solve)
    _check(result, expected)
    return 1000 * seconds


def _check(result: Any, expected: Array) -> None:
    expect(result.numpy() if isinstance(result, far.Tensor) else result, expected, "the result", tolerance=1e-9)


@contextlib.contextmanager
def _on_worker(problem: Problem) -> Iterator[tuple[Callable[[], Any], Callable[[], Any], Callable[[], float]]]:
    """A new worker that holds the data. Gives the program, the same traced, and the MiB of its peak above idle."""

    def program(*arrays: far.Tensor) -> Any:
        return problem.solve(far, *arrays)

    def solve(form: Callable[..., Any]) -> Any:
        result = form(*arrays)
        far.wait()
        return result

    with connected(1, threads=THREADS) as (_, (worker,)), far.device(W0):
        idle = resident(worker)
        arrays = [far.asarray(array) for array in problem.arrays]
        far.wait()
        yield partial(solve, program), partial(solve, far.function(program)), lambda: peak(worker) - idle


def _peaks(title: str, problem: Problem, expected: Array, trace: bool) -> Iterator[Figure]:
    """Over the upload and three runs, so that what one run leaves behind counts too."""
    with _on_worker(problem) as (plain, traced, above_idle):
        solve = traced if trace else plain
        solve()
        solve()
        result = solve()
        growth = above_idle()
        _check(result, expected)
    inputs, output = sum(array.nbytes for array in problem.arrays) / MIB, expected.nbytes / MIB
    note = f"{growth:.0f} MiB above idle; the inputs are {inputs:.0f} MiB and the result {output:.0f} MiB"
    bound = None if trace else SPARE_MIB
    yield Figure(f"{title}: peak above idle and inputs", "MiB", [growth - inputs], note, at_most=bound)
    yield Figure(f"{title}: peak above idle, inputs and result", "MiB", [growth - inputs - output], at_most=bound)


def _lead(name: str, ours: list[float], theirs: list[float], at_least: float | None = None) -> Figure:
    return Figure(name, "x", ratios(theirs, ours), middle_turn(ours, theirs, "{:,.0f} ms"), at_least=at_least)
