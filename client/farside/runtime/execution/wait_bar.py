"""What a notebook shows while its cell waits for ops."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from farside.core.progress import ProgressBar, in_notebook
from farside.runtime.execution.epoch import Epoch


class WaitBar:
    """Counts down the ops that were pending when it was first asked to `show`, up to the id `last` if there is one."""

    def __init__(self, epochs: Iterable[Epoch], last: int | None = None) -> None:
        self._epochs, self._last = epochs, last
        self._bar: ProgressBar | None = None
        self._goals: list[tuple[Epoch, int]] = []
        self._total = 0

    def show(self) -> None:
        if not (in_notebook() and threading.current_thread() is threading.main_thread()):
            return
        if self._bar is None:
            self._goals = [(epoch, self._last or epoch.last) for epoch in self._epochs]
            self._total = self._left()
            self._bar = ProgressBar("", self._total, "ops")
        pending = [
            found for epoch, goal in self._goals if (found := epoch.first_after(epoch.done)) and found[0] <= goal
        ]
        if pending:
            self._bar.label = f"waiting for {min(pending, key=lambda pair: pair[0])[1]}"
            self._bar.show(self._total - self._left(), timed=True)

    def _left(self) -> int:
        return sum(epoch.count_between(epoch.done, goal) for epoch, goal in self._goals)

    def erase(self) -> None:
        if self._bar is not None:
            self._bar.erase()
