"""Whole programs on float64 arrays, as plain Array API code that Farside's mesh and NumPy both run.

`on_dask` and `on_heat` have each program's hand-tuned forms. A form may arrange the work as it likes, but must use the
same method: singular values from the Gram matrix, which squares the condition number, would not count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.job import Figure, Job
from benchmarks.peers import Array
from benchmarks.tools.timing import expect, quickest, timed

# Ways to run one program on data that is in place, by name. Each returns once its result is computed.
Forms = Mapping[str, Callable[[], Any]]

INTEREST, VOLATILITY = 0.02, 0.3
LEARNING_RATE = 0.5
CLUSTERS = 16

# For the distributed peers' processes. Malloc keeps what is freed, so that a temporary costs no page faults.
PEER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
}


def normal_cdf(xp: Any, d: Any) -> Any:
    """Abramowitz and Stegun's 26.2.17, since the Array API has no erf."""
    k = 1 / (1 + 0.2316419 * xp.abs(d))
    series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = xp.exp(-0.5 * d * d) * series / math.sqrt(2 * math.pi)
    return xp.where(d > 0, 1 - tail, tail)


def black_scholes(xp: Any, price: Any, strike: Any, years: Any) -> Any:
    """The price of each call."""
    spread = VOLATILITY * xp.sqrt(years)
    d = (xp.log(price / strike) + (INTEREST + VOLATILITY**2 / 2) * years) / spread
    return price * normal_cdf(xp, d) - strike * xp.exp(-INTEREST * years) * normal_cdf(xp, d - spread)


def sweep(u: Any) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def jacobi(xp: Any, grid: Any, steps: int) -> Any:
    u = xp.asarray(grid, copy=True)
    for _ in range(steps):
        sweep(u)
    return u


def conjugate_gradients(xp: Any, a: Any, b: Any, steps: int) -> Any:
    x, r, p, squared = xp.zeros_like(b), b, b, b @ b
    for _ in range(steps):
        q = a @ p
        alpha = squared / (p @ q)
        x, r = x + alpha * p, r - alpha * q
        previous, squared = squared, r @ r
        p = r + squared / previous * p
    return x


def logistic_gradient(xp: Any, x: Any, y: Any, w: Any) -> Any:
    return x.T @ (1 / (1 + xp.exp(-(x @ w))) - y)


def logistic(xp: Any, x: Any, y: Any, steps: int) -> Any:
    w = xp.zeros(x.shape[1], dtype=xp.float64)
    for _ in range(steps):
        w = w - LEARNING_RATE / x.shape[0] * logistic_gradient(xp, x, y, w)
    return w


def k_means(xp: Any, x: Any, centres: Any, steps: int) -> Any:
    for _ in range(steps):
        nearest = xp.argmin(xp.sum(centres * centres, axis=1) - 2 * (x @ centres.T), axis=1)
        members = xp.astype(nearest[:, None] == xp.arange(CLUSTERS), xp.float64)
        centres = members.T @ x / xp.sum(members, axis=0)[:, None]
    return centres


def singular_values(xp: Any, x: Any) -> Any:
    return xp.linalg.svdvals(x)


def sort(xp: Any, x: Any) -> Any:
    return xp.sort(x)


def small_ops(xp: Any, x: Any, step: Any, steps: int) -> Any:
    for _ in range(steps):
        x = x + step
    return x


@dataclass(frozen=True)
class Problem:
    """A program and its data, which are the same in every job that has the same seed."""

    program: Callable[..., Any]
    arrays: tuple[Array, ...]
    counts: tuple[int, ...] = ()

    def solve(self, xp: Any, *arrays: Any) -> Any:
        return self.program(xp, *arrays, *self.counts)


def pose(name: str, job: Job) -> Problem:
    chance = np.random.default_rng(job.seed)
    match name:
        case "black_scholes":
            options = job.size(10_000_000, 100_000)
            ranges = ((5, 30), (1, 100), (0.25, 10))
            return Problem(black_scholes, tuple(chance.uniform(low, high, options) for low, high in ranges))
        case "jacobi":
            return Problem(jacobi, (chance.random((job.size(3000, 600),) * 2),), (job.size(20, 3),))
        case "conjugate_gradients":
            index = np.arange(job.size(4000, 400))
            a = 0.9 ** np.abs(index[:, None] - index)  # positive definite, and not yet solved at the last step
            return Problem(conjugate_gradients, (a, chance.standard_normal(len(a))), (job.size(100, 5),))
        case "logistic":
            x = chance.standard_normal((job.size(1_000_000, 40_000), 32))
            y = x @ chance.standard_normal(32) + chance.logistic(size=len(x)) > 0
            return Problem(logistic, (x, y.astype(np.float64)), (job.size(30, 3),))
        case "k_means":
            x = chance.standard_normal((job.size(1_000_000, 40_000), 32))
            return Problem(k_means, (x, x[:CLUSTERS].copy()), (job.size(5, 2),))
        case "singular_values":
            return Problem(singular_values, (chance.standard_normal((job.size(500_000, 20_000), 64)),))
        case "sort":
            return Problem(sort, (chance.random(job.size(20_000_000, 100_000)),))
        case "small_ops":
            return Problem(small_ops, (chance.random(1000), chance.random(1000)), (job.size(2000, 50),))
    raise ValueError(f"there is no program {name!r}")


def measure(
    job: Job,
    problem: Problem,
    forms: Forms,
    fetch: Callable[[Any], Array],
    clock: Callable[[Callable[[], Any]], tuple[float, Any]] = timed,
) -> Figure:
    """Warm up and try every form, then take the fastest one's best time afresh. Every result is held to NumPy's."""
    expected = problem.solve(np, *problem.arrays)

    def run(form: str) -> float:
        seconds, result = clock(forms[form])
        expect(fetch(result), expected, f"the result of {form}", tolerance=1e-9)
        return seconds

    figure = quickest(job, problem.program.__name__, {form: partial(run, form) for form in forms})
    return replace(figure, lowest=True)
