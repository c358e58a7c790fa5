"""Putting a worker's times on the client's clock."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

_ROUND_TRIPS = 5


class Reading(NamedTuple):
    theirs: float
    offset: float  # add it to their time to get ours
    error: float  # the true offset is within this of it


def read_clock(ask: Callable[[], float]) -> Reading:
    """The reading from the fastest of a few round trips, taken to have been made half way through it."""
    readings = []
    for _ in range(_ROUND_TRIPS):
        before = time.perf_counter()
        theirs = ask()
        after = time.perf_counter()
        readings.append(Reading(theirs, (before + after) / 2 - theirs, (after - before) / 2))
    return min(readings, key=lambda reading: reading.error)


def converter(first: Reading, last: Reading) -> Callable[[float], float]:
    """From their time to ours. The clocks are taken to drift only if no single offset fits both readings."""
    low = max(first.offset - first.error, last.offset - last.error)
    high = min(first.offset + first.error, last.offset + last.error)
    if low <= high or last.theirs <= first.theirs:
        return lambda theirs: theirs + (low + high) / 2
    drift = (last.offset - first.offset) / (last.theirs - first.theirs)
    return lambda theirs: theirs + first.offset + drift * (theirs - first.theirs)
