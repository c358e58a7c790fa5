"""What a group of ops is given to run with, and how its work is shared among threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from farside.core.dtypes import Array


class Means(NamedTuple):
    allocate: Callable[[Any, Any], Array] = np.empty
    check_cancelled: Callable[[], None] = lambda: None
    timed: bool = False  # Each node is to count the seconds that its kernel takes.
    threads: int = 1
    reserve: Callable[[int], None] = lambda nbytes: None  # for large scratch buffers


def at_once(jobs: Sequence[Callable[[], object]]) -> None:
    """Run each job on a thread of its own, the first on this one. Once all have ended, raise what any of them did."""
    failures: list[BaseException] = []

    def run(job: Callable[[], object]) -> None:
        try:
            with np.errstate(all="ignore"):
                job()
        except BaseException as error:
            failures.append(error)

    started, own = [], [jobs[0]]
    for job in jobs[1:]:
        try:
            (thread := threading.Thread(target=run, args=(job,), name="farside blocks", daemon=True)).start()
            started.append(thread)
        except RuntimeError:  # The system has no thread to spare.
            own.append(job)
    for job in own:
        run(job)
    for thread in started:
        thread.join()
    if failures:
        try:
            raise failures[0]
        finally:
            failures.clear()  # or its traceback would hold arrays in a cycle
