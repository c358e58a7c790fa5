"""The few things that executors and their tensors need from their context."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from farside.runtime.execution.errors import Causes
from farside.runtime.handles import Handle
from farside.runtime.lifetime import Lifetime
from farside.runtime.workers.roster import Roster
from farside.runtime.workers.worker import RemoteWorker


class LogArchive:
    """The latest pieces that epochs have dropped from their logs, up to a number of items for each worker."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._pieces: dict[RemoteWorker, deque[tuple[int, list[Any]]]] = defaultdict(deque)
        self._sizes: dict[RemoteWorker, int] = defaultdict(int)

    def add(self, worker: RemoteWorker, queue: int, entries: list[Any]) -> None:
        if entries:
            with self._lock:
                pieces = self._pieces[worker]
                pieces.append((queue, entries))
                self._sizes[worker] += len(entries)
                while self._sizes[worker] > self._most:
                    self._sizes[worker] -= len(pieces.popleft()[1])

    def pieces(self) -> list[tuple[RemoteWorker, int, list[Any]]]:
        with self._lock:
            return [(worker, *piece) for worker, pieces in self._pieces.items() for piece in pieces]


@dataclass(eq=False)
class Services:
    lifetime: Lifetime
    roster: Roster
    causes: Causes
    blame: Callable[[RemoteWorker, bytes], str]  # says, from a worker's census, what holds the most of its memory
    archive: LogArchive | None = None  # set by a profile
    # Each is told of an "upload" or a "download" that has just ended, its tensor, and when it began.
    on_transfer: list[Callable[[str, Handle, float], None]] = field(default_factory=list)
    # Each is given what an epoch drops from its log, under the executor's lock, if its queue has ever moved data.
    on_settled: list[Callable[[RemoteWorker, int, list[Any]], None]] = field(default_factory=list)
