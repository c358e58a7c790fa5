"""Counting what crosses the wire."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass

_MAX_TASKS = 4096  # clients choose the names


@dataclass(frozen=True)
class Traffic:
    """Message payloads, without gRPC's framing."""

    bytes_sent: int
    bytes_received: int
    messages_sent: int


class TrafficMeter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes_sent = self._bytes_received = self._messages_sent = 0
        self._delivered: Counter[str] = Counter()

    def sent(self, nbytes: int) -> None:
        with self._lock:
            self._bytes_sent += nbytes
            self._messages_sent += 1

    def received(self, nbytes: int) -> None:
        with self._lock:
            self._bytes_received += nbytes

    def delivered(self, task: str, nbytes: int) -> None:
        """A tensor has reached another worker."""
        with self._lock:
            if len(self._delivered) < _MAX_TASKS or task[:300] in self._delivered:
                self._delivered[task[:300]] += nbytes

    def by_task(self) -> dict[str, int]:
        """The bytes of the tensors that have reached each."""
        return dict(self._delivered)

    def read(self) -> Traffic:
        return Traffic(self._bytes_sent, self._bytes_received, self._messages_sent)
