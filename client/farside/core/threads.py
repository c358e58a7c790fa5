"""Running a few jobs side by side."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np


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
