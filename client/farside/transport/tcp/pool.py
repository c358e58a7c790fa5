"""The data connections that a caller keeps to one worker, for its transfers."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque

from farside.transport.tcp.dial import Backoff, Calls, Obstacle, enter, get_ticket
from farside.transport.tcp.pipe import DataPipe
from farside.transport.terms import Terms

_log = logging.getLogger("farside.transport")

IDLE_SECONDS = 60  # after this a worker closes a connection that has had no call
_REUSE_SECONDS = 45
_NOT_YET = "the data port is still being dialled"


class Pool:
    """Nobody waits for a connection. Whoever finds none goes over gRPC, while one is dialled in the background."""

    def __init__(self, address: str, terms: Terms, locality: bytes) -> None:
        self.local = False  # the worker has said that it can share memory with this process
        self.obstacle = terms.obstacle or _NOT_YET  # why the last connection failed, until another is made
        self._address, self._terms, self._locality = address, terms, locality
        self._backoff = Backoff()
        self._lock = threading.Lock()
        self._idle: deque[tuple[float, DataPipe]] = deque()
        self._lent: set[DataPipe] = set()
        self._dialling = self._closed = False

    def has_spare(self, calls: Calls) -> bool:
        """Says whether a connection is idle. If none is, one is dialled, unless that has just failed."""
        if self._idle:
            return True
        with self._lock:
            due = not (self._terms.obstacle or self._dialling or self._closed or self._backoff.left())
            self._dialling |= due
        if due:
            try:
                threading.Thread(target=self._dial, args=(calls,), name="farside dial", daemon=True).start()
            except RuntimeError:
                self._dialling = False
        return False

    def take(self, calls: Calls) -> DataPipe | None:
        self._drop_idle(time.monotonic() - _REUSE_SECONDS)
        with self._lock:
            if self._idle:
                self._lent.add(pipe := self._idle.pop()[1])
                return pipe
        self.has_spare(calls)
        return None

    def give_back(self, pipe: DataPipe) -> None:
        """One that was left in the middle of a call must have been stopped."""
        with self._lock:
            self._lent.discard(pipe)
            if not (pipe.over or self._closed):
                return self._idle.append((time.monotonic(), pipe))
        pipe.close()
        if pipe.cut:
            self._note(Obstacle.ending(pipe))

    def close(self) -> None:
        """Stop those that are in use too."""
        with self._lock:
            self._closed, lent = True, list(self._lent)
        for pipe in lent:
            pipe.stop()
        self._drop_idle(time.monotonic())

    def _dial(self, calls: Calls) -> None:
        try:
            ticket = get_ticket(calls, self._address, self._terms, self._locality)
            self.local = ticket.local
            pipe = enter(ticket, self._address, self._terms)
            self.obstacle = ""
            self.give_back(pipe)
        except Obstacle as obstacle:
            self._note(obstacle, others_too=False)
        finally:
            self._dialling = False

    def _note(self, obstacle: Obstacle, *, others_too: bool = True) -> None:
        self._backoff.note(obstacle)
        if others_too:
            self._drop_idle(time.monotonic())
        if obstacle.reason != self.obstacle and not self._closed:
            _log.debug("transfers with %s go over gRPC: %s", self._address, obstacle.reason)
        self.obstacle = obstacle.reason

    def _drop_idle(self, since: float) -> None:
        """Close those that have been idle since then."""
        with contextlib.ExitStack() as closing, self._lock:
            while self._idle and self._idle[0][0] <= since:
                closing.callback(self._idle.popleft()[1].close)
