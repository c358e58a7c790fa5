"""What the open pages are sent. Its sources work from when the first page opens until the last one closes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from farside.insight.dashboard.records import Cursor, clock
from farside.insight.recording import unprofiled

_STOP_SECONDS = 1.0


class Watch:
    """One stretch of time with a page open: its threads, and what to undo at its end."""

    def __init__(self) -> None:
        self._over = threading.Event()
        self._lock = threading.Lock()  # guards the two lists
        self._threads: list[threading.Thread] = []
        self._undo: list[Callable[[], None]] = []

    def repeat(self, step: Callable[[], float | None], last: Callable[[], None] = lambda: None) -> None:
        """On a new thread, call `step` and sleep for as long as it says, until it says None. Then call `last`."""

        def run() -> None:
            with unprofiled():
                try:
                    while (seconds := step()) is not None and not self._over.wait(seconds):
                        pass
                finally:
                    last()

        with self._lock:
            if not self._over.is_set():
                (thread := threading.Thread(target=run, name="farside dashboard watch", daemon=True)).start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def at_end(self, undo: Callable[[], None]) -> None:
        with self._lock:
            if not self._over.is_set():
                return self._undo.append(undo)
        undo()

    def end(self) -> None:
        with self._lock:
            self._over.set()
        while self._undo:
            self._undo.pop()()
        until = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:  # One that waits for a silent worker ends by itself.
            thread.join(max(0.0, until - time.monotonic()))


class Source(Protocol):
    def start(self, watch: Watch) -> None: ...

    def read(self, cursor: Cursor) -> dict[str, Any]:
        """Its part of a message to a page."""


class Feed:
    def __init__(self, title: str, sources: Sequence[Source]) -> None:
        self.closed = False
        self._title = title
        self._sources = sources
        self._lock = threading.RLock()  # guards the next two
        self._pages = 0
        self._watch: Watch | None = None

    @contextlib.contextmanager
    def page(self) -> Iterator[Callable[[], dict[str, Any]]]:
        """For as long as one page is open. Gives a function that says all that is new since it was last called."""
        cursor: Cursor = {}

        def news() -> dict[str, Any]:
            message = {"title": self._title, "time": clock(), "closed": self.closed}
            for source in self._sources:
                message |= source.read(cursor)
            return message

        try:
            with self._lock:
                self._pages += 1
                if self._watch is None and not self.closed:
                    self._watch = Watch()
                    for source in self._sources:
                        source.start(self._watch)
            yield news
        finally:
            with self._lock:
                self._pages -= 1
                if not self._pages:
                    self._end_watch()

    def close(self) -> None:
        with self._lock:
            self.closed, self._sources = True, ()
            self._end_watch()

    def _end_watch(self) -> None:
        if self._watch is not None:
            self._watch.end()
            self._watch = None
