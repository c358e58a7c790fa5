"""Counting what crosses the wire."""

from __future__ import annotations

import threading
from dataclasses import dataclass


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

    def sent(self, nbytes: int) -> None:
        with self._lock:
            self._bytes_sent += nbytes
            self._messages_sent += 1

    def received(self, nbytes: int) -> None:
        with self._lock:
            self._bytes_received += nbytes

    def read(self) -> Traffic:
        return Traffic(self._bytes_sent, self._bytes_received, self._messages_sent)
