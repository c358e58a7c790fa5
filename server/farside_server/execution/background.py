"""A thread that exists only while it has work, so that idle queues and peers cost nothing."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

_LINGER_SECONDS = 1.0


class Background(Generic[T]):
    """Calls `work(items)` whenever there are items. `work` takes them from the front, and does not raise."""

    def __init__(self, name: str, work: Callable[[deque[T]], None], on_idle: Callable[[], None] | None = None) -> None:
        self._name = name
        self._work = work
        self._on_idle = on_idle
        self._items: deque[T] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._working = False
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._items) or self._working

    def add(self, item: T) -> bool:
        """Says whether the item was taken, as it is until `close`. Raises RuntimeError if no thread can be started."""
        with self._lock:
            if self._closed:
                return False
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()
                self._thread = thread
            self._items.append(item)
        self._wakeups.put(None)
        return True

    def close(self) -> threading.Thread | None:
        """Take no more items. Gives the thread if there is one; it ends when `work` has dealt with what is left."""
        with self._lock:
            self._closed = True
            self._wakeups.put(None)
            return self._thread

    def _run(self) -> None:
        while True:
            try:
                self._wakeups.get(timeout=0 if self._closed else _LINGER_SECONDS)
            except Empty:
                with self._lock:
                    if not self._items:
                        self._thread = None
                        break
            if self._items:
                self._working = True
                self._work(self._items)
                self._working = False
        if self._on_idle is not None:
            self._on_idle()
