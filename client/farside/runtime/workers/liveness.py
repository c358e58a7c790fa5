"""The verdict that a worker is down, from the ways in which streams to it have broken. There is no I/O here.

A break is not a death. The worker is declared down only when its port keeps refusing connections, when it ignores
HTTP/2 pings for the heartbeat timeout, or when no new stream can be opened for that long.
"""

from __future__ import annotations

import enum

from farside.transport.faults import Broken, Fault

_REFUSED_GRACE = 0.4  # how long a port may refuse connections before its process counts as gone


class Contact(enum.Enum):
    NONE = enum.auto()  # dialling a worker that has not joined, or is down
    STREAMING = enum.auto()  # it has welcomed the present stream
    RESUMING = enum.auto()  # the stream broke, and there is no verdict yet


class Liveness:
    """Changed only by the connection's thread. Times are on the monotonic clock."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self.contact = Contact.NONE
        self.last_fault = "no answer"
        self._heartbeat = heartbeat_timeout
        self._give_up_at = 0.0
        self._refused_since: float | None = None

    def patience(self, now: float) -> float:
        """How long the next stream may take to connect."""
        return max(0.05, self._give_up_at - now) if self.contact is Contact.RESUMING else self._heartbeat

    def on_welcome(self) -> None:
        self.contact = Contact.STREAMING

    def on_end(self) -> None:
        """The stream ended in a way that leaves nothing to resume."""
        self.contact = Contact.NONE

    def on_break(self, broken: Broken, now: float) -> str | None:
        """Gives the verdict, if there is one now."""
        if self.contact is Contact.STREAMING:
            # After silence, one short try tells a dead connection from a frozen worker.
            grace = min(1.0, self._heartbeat / 4) if broken.fault is Fault.SILENT else self._heartbeat
            self.contact, self._give_up_at, self._refused_since = Contact.RESUMING, now + grace, None
        self._refused_since = (self._refused_since or now) if broken.fault is Fault.REFUSED else None
        self.last_fault = broken.reason
        if self._refused_since is not None and now - self._refused_since >= _REFUSED_GRACE:
            verdict = "its process is gone (connection refused)"
        elif self.contact is Contact.RESUMING and now >= self._give_up_at:
            verdict = f"silent for {self._heartbeat:g} s ({broken.reason})"
        else:
            return None
        self.contact = Contact.NONE
        return verdict
