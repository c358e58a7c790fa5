"""The ways in which a call to a worker can break."""

from __future__ import annotations

import enum


class Fault(enum.Enum):
    REFUSED = enum.auto()  # nothing listens on the port
    SILENT = enum.auto()  # pings went unanswered for the heartbeat timeout
    CROWDED = enum.auto()  # the worker is alive, and has its fill of transfers
    DETOUR = enum.auto()  # a data connection broke, which says nothing of the worker
    OTHER = enum.auto()


class Broken(Exception):
    """A call ended for a reason that may pass."""

    def __init__(self, fault: Fault, reason: str) -> None:
        super().__init__(reason)
        self.fault = fault
        self.reason = reason
