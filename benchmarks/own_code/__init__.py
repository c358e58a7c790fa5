"""The user's own functions on each system. A module here is imported only in its own environment."""

from __future__ import annotations

import contextlib
import gc
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Ways of calling `increment` on the workers for each of some numbers, by name. Each gives the results, in order.
Forms = Mapping[str, Callable[[range], list[int]]]


@dataclass(frozen=True)
class Tasks:
    mapped: Forms  # a task for each number, issued in any way
    batched: Forms  # a task may cover many numbers
    submitted: Forms  # a call on the client for each number, and then one wait
    one_by_one: Forms  # each result is awaited before the next task is issued
    settle: Callable[[], object] = gc.collect  # clears up after earlier tasks, off the clock


def increment(number: int) -> int:
    return number + 1


def increment_all(numbers: range) -> list[int]:
    return list(map(increment, numbers))


def halves(numbers: range) -> list[range]:
    return [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]


class Incrementer:
    """For actors."""

    def increment(self, number: int) -> int:
        return increment(number)


def start(peer: str) -> contextlib.AbstractContextManager[Tasks]:
    """Start two single-threaded workers, and register a joblib back end under the peer's name."""
    return importlib.import_module(f"benchmarks.own_code.on_{peer}").start()
