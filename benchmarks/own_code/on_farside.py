"""Tasks on a `farside.Pool`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import farside as far
import farside.joblib
from benchmarks.own_code import Tasks, increment
from benchmarks.peers.farside_peer import connected


def tasks_on(pool: far.Pool) -> Tasks:
    def submit(numbers: range) -> list[int]:
        return [future.result() for future in [pool.submit(increment, n) for n in numbers]]

    mapped = {"Pool.map": lambda numbers: list(pool.map(increment, numbers))}
    one_by_one = {"Pool.submit": lambda numbers: [pool.submit(increment, n).result() for n in numbers]}
    return Tasks(mapped, mapped, {"Pool.submit": submit}, one_by_one)


@contextlib.contextmanager
def start() -> Iterator[Tasks]:
    with connected(2, threads=1), far.Pool() as pool:
        yield tasks_on(pool)
