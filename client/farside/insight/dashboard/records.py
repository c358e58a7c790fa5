"""The bounded records that a dashboard keeps. Any thread may add to one, or read it."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, TypeAlias, TypeVar

K = TypeVar("K", bound=Hashable)
Cursor: TypeAlias = dict[object, int]  # how much of each record one page has been sent

HISTORY_SECONDS = 300
_RECENT_SECONDS = 60
_BUCKET_SECONDS = 2
_MAX_KEYS = 100_000
_ORIGIN = time.time() - time.perf_counter()


def clock(moment: float | None = None) -> float:
    """Now, or a moment on `time.perf_counter`, in seconds since 1970. It never goes back."""
    return round(_ORIGIN + (time.perf_counter() if moment is None else moment), 3)


class Journal:
    """The latest of a series of entries."""

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()
        self._entries: deque[Any] = deque(maxlen=most)
        self._count = 0

    def add(self, entry: Any) -> None:
        with self._lock:
            self._entries.append(entry)
            self._count += 1

    def unread(self, cursor: Cursor) -> list[Any]:
        with self._lock:
            count, cursor[self] = self._count - cursor.get(self, 0), self._count
            return list(itertools.islice(reversed(self._entries), count))[::-1]


class Tally(Generic[K]):
    """Sums by key, in all and over the last minute."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # It is used on the program's threads, where a signal handler may use it again.
        self._all: dict[K, int] = {}
        self._recent: dict[K, int] = {}
        self._buckets: deque[tuple[float, dict[K, int]]] = deque()  # each with when it began

    def add(self, key: K, amount: int, *, recent: bool = True) -> None:
        with self._lock:
            if amount <= 0 or (key not in self._all and len(self._all) >= _MAX_KEYS):
                return
            if not self._buckets or time.monotonic() > self._buckets[-1][0] + _BUCKET_SECONDS:
                self._expire()
                self._buckets.append((time.monotonic(), {}))
            for sums in (self._all, self._recent, self._buckets[-1][1]) if recent else (self._all,):
                sums[key] = sums.get(key, 0) + amount

    def read(self) -> dict[str, dict[K, int]]:
        with self._lock:
            self._expire()
            return {"all": dict(self._all), "recent": dict(self._recent)}

    def _expire(self) -> None:
        while self._buckets and self._buckets[0][0] < time.monotonic() - _RECENT_SECONDS:
            for key, amount in self._buckets.popleft()[1].items():
                if left := self._recent.pop(key, amount) - amount:
                    self._recent[key] = left
