"""Asking a client to give up the implicit copies that it keeps on this worker. Only it knows which are still needed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

_PATIENCE = 10.0  # as long as it takes to notice that a client is silent
_POLL = 0.05


@dataclass
class Request:
    nbytes: int
    until: float
    sent: bool = False
    freed: int | None = None  # how many copies, once the client has answered


class Recall:
    """One request at a time, which all who are short of memory share. A client that is late is not waited for again."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self.possible = False  # the client keeps copies, and knows how to answer
        self._notify = notify
        self._request: Request | None = None
        self._changed = threading.Condition(threading.Lock())

    def ask(self, nbytes: int) -> Request:
        with self._changed:
            request = self._request = self._request or Request(nbytes, time.monotonic() + _PATIENCE)
        self._notify()
        return request

    def take(self) -> int:
        """The bytes to ask the client for, once for each request, or 0."""
        request = self._request
        if request is None or request.sent:
            return 0
        request.sent = True
        return request.nbytes

    def answered(self, freed: int) -> None:
        with self._changed:
            if self._request is not None:
                self._request.freed, self._request = freed, None
            self._changed.notify_all()

    def wait(self, request: Request, check: Callable[[], None] | None, in_touch: Callable[[], bool]) -> bool:
        """Says whether anything was freed. `check` raises if the op that is waiting should stop."""
        with self._changed:
            while request.freed is None and self.possible and in_touch() and time.monotonic() < request.until:
                if check is not None:
                    check()
                self._changed.wait(_POLL)
            return bool(request.freed)
