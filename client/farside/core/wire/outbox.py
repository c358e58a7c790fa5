"""The half of a resumable stream that remembers what was sent."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from typing import Protocol


class Numbered(Protocol):
    number: int

    def SerializeToString(self) -> bytes: ...


class Outbox:
    """Numbers messages from 1 and keeps each until the other side confirms it. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: deque[bytes] = deque()
        self.confirmed = 0
        self.last = 0
        self.nbytes = 0

    def add(self, message: Numbered) -> None:
        with self._lock:
            message.number = self.last + 1
            data = message.SerializeToString()
            self._kept.append(data)
            self.nbytes += len(data)
            self.last += 1

    def confirm(self, number: int) -> None:
        with self._lock:
            while self.confirmed < number and self._kept:
                self.nbytes -= len(self._kept.popleft())
                self.confirmed += 1

    def after(self, number: int) -> tuple[list[bytes], int]:
        """The unconfirmed messages that follow `number`, and the number of the last."""
        with self._lock:
            return list(itertools.islice(self._kept, max(0, number - self.confirmed), None)), self.last
