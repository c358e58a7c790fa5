"""The bytes that a worker's tensors keep allocated."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from typing import Any

import numpy as np

from farside.ops.environment import buffer_of


def place_of(value: Any) -> str | None:
    """The name of the GPU's memory that a value is in, or None for the host's."""
    return getattr(buffer_of(value), "place", None)


class _Entry(weakref.ref[Any]):
    __slots__ = ("key", "nbytes", "place")

    key: int
    nbytes: int
    place: str | None


class Ledger:
    """Adds up the buffers that it is shown, each once and for as long as it lives, whoever holds it by then.

    It holds them weakly, so keeping the total costs as much as what has changed, and not as much as what there is.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}  # by the buffer's id
        self._freed: deque[_Entry] = deque()
        self._on_free = self._freed.append  # runs wherever a buffer dies, so it takes no lock
        self._counts: Counter[str | None] = Counter()  # by place
        self._totals: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    def _sweep(self) -> None:
        while self._freed:
            entry = self._entries.pop(self._freed.popleft().key)
            self._counts[entry.place] -= 1
            self._totals[entry.place] -= entry.nbytes

    def add(self, value: Any) -> int:
        """Count the buffer behind a value, and give the bytes that this adds."""
        buffer = buffer_of(value)
        with self._lock:
            self._sweep()  # first, because the buffer may have the id of one that has died
            if id(buffer) in self._entries or isinstance(buffer, np.generic):
                return 0
            entry = self._entries[id(buffer)] = _Entry(buffer, self._on_free)
            entry.key, entry.nbytes, entry.place = id(buffer), buffer.nbytes, getattr(buffer, "place", None)
            self._counts[entry.place] += 1
            self._totals[entry.place] += entry.nbytes
            return int(entry.nbytes)

    def lacks(self, value: Any) -> int:
        """The bytes that `add` would add."""
        buffer = buffer_of(value)
        entry = self._entries.get(id(buffer))
        return 0 if entry is not None and entry() is buffer else int(buffer.nbytes)

    def read(self) -> tuple[int, int]:
        """How many buffers are alive, and their bytes."""
        with self._lock:
            self._sweep()
            return len(self._entries), self._totals.total()

    def read_at(self, place: str | None) -> tuple[int, int]:
        """The same for one place."""
        with self._lock:
            self._sweep()
            return self._counts[place], self._totals[place]
