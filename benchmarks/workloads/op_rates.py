"""The rates of common statements on small arrays, against the plain add's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import farside as far
import farside.numpy
from benchmarks.job import Figure, Job
from benchmarks.peers import STEP, ZERO, Array
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.timing import Loop, expect, in_turns, middle_turn, ratios

_ROWS = 32
_TABLE = np.arange(_ROWS * 8, dtype=np.float64).reshape(_ROWS, 8)
NAMESPACES = {"Tensor": far, "ndarray": farside.numpy}


def _add(xp: Any, rows: Iterable[int]) -> Any:
    x, step = xp.asarray(ZERO), xp.asarray(STEP)
    for _ in rows:
        x = x + step
    return x


def _increment(xp: Any, rows: Iterable[int]) -> Any:
    x = xp.asarray(ZERO, copy=True)
    for _ in rows:
        x += 1
    return x


def _reduce(xp: Any, rows: Iterable[int]) -> Any:
    a = xp.asarray(_TABLE)
    for _ in rows:
        y = xp.sum(a, axis=0)
    return y


def _scale_slice(xp: Any, rows: Iterable[int]) -> Any:
    a = xp.asarray(_TABLE)
    for i in rows:
        y = a[i, 2:] * 2
    return y


def _update_element(xp: Any, rows: Iterable[int]) -> Any:
    a = xp.asarray(_TABLE, copy=True)
    for i in rows:
        a[i, 3] -= 1
    return a


def _updated(count: int) -> Array:
    a = _TABLE.copy()
    a[:, 3] -= np.bincount(np.arange(count) % _ROWS, minlength=_ROWS)
    return a


@dataclass(frozen=True)
class Statement:
    """`repeat` runs it once for each row number, and `expected` gives the last result from their count."""

    text: str
    repeat: Callable[[Any, Iterable[int]], Any]
    expected: Callable[[int], Array]
    at_least: float | None = None

    def loop(self, xp: Any) -> Loop:
        def run(count: int) -> Any:
            result = self.repeat(xp, itertools.islice(itertools.cycle(range(_ROWS)), count))
            far.wait()
            return result

        return Loop(run, lambda count, result: expect(result.numpy(), self.expected(count), self.text))


ADD = Statement("x = x + step", _add, lambda count: STEP * count)
STATEMENTS = (
    Statement("x += 1", _increment, lambda count: ZERO + count, 0.6),
    Statement("sum(a, axis=0)", _reduce, lambda count: _TABLE.sum(axis=0), 0.6),
    Statement("a[i, 2:] * 2", _scale_slice, lambda count: _TABLE[(count - 1) % _ROWS, 2:] * 2, 0.35),
    Statement("a[i, 3] -= 1", _update_element, _updated, 0.2),
)


def op_rates(job: Job) -> Iterator[Figure]:
    def rate_of(statement: Statement, xp: Any) -> Callable[[], float]:
        loop = statement.loop(xp)
        return partial(loop.rate, loop.count_for(job.seconds / 3))

    with connected(1), far.device(W0):
        add = rate_of(ADD, far)
        for kind, xp in NAMESPACES.items():
            for statement in STATEMENTS if xp is far else (ADD, *STATEMENTS):
                rates, adds = in_turns(job.size(9, 1), rate_of(statement, xp), add)
                name, note = f"{statement.text} on {kind}: rate against the add", middle_turn(rates, adds, "{:,.0f}/s")
                yield Figure(name, "x", ratios(rates, adds), note, at_least=statement.at_least)
