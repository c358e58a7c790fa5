"""Sending what a client's function prints back to that client. Any other thread's output goes where it did."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from farside.core.assigned import assigned
from farside_protos import worker_pb2 as pb

_MOST_WAITING = 4 << 20  # characters, for a client that is slow or out of touch
_INSTALLING = threading.Lock()


class Printed:
    """What waits to be sent to one client."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._lock = threading.Lock()
        self._pieces: deque[tuple[bool, str]] = deque()
        self._size = 0

    def add(self, errors: bool, text: str) -> None:
        with self._lock:
            if self._size < _MOST_WAITING:
                self._pieces.append((errors, text[: _MOST_WAITING - self._size]))
                self._size += len(text)
                if self._size >= _MOST_WAITING:
                    self._pieces.append(
                        (True, "\nfarside: a function printed too much at once, and some is left out\n")
                    )
        self._notify()

    def take(self) -> list[pb.Printed]:
        if not self._pieces:
            return []
        with self._lock:
            pieces, self._pieces, self._size = self._pieces, deque(), 0
        return [
            pb.Printed(errors=errors, text=text.encode(errors="backslashreplace").decode()) for errors, text in pieces
        ]


class _Lines:
    """One call's output. It leaves in whole lines, so that those of several workers do not mingle."""

    def __init__(self, printed: Printed, errors: bool) -> None:
        self._printed, self._errors, self._held = printed, errors, list[str]()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._held.append(text)
        if "\n" in text or "\r" in text or len(self._held) > 4096:
            self.flush()
        return len(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if text := "".join([self._held.pop(0) for _ in range(len(self._held))]):
            self._printed.add(self._errors, text)


_ROUTE: ContextVar[tuple[_Lines, _Lines] | None] = ContextVar("farside.printing", default=None)


class _Switch:
    """Stands for `sys.stdout` or `sys.stderr`."""

    def __init__(self, stream: Any, errors: bool) -> None:
        self._stream, self._errors = stream, errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _target(self) -> Any:
        return self._stream if (route := _ROUTE.get()) is None else route[self._errors]

    def write(self, text: str) -> Any:
        return self._target().write(text)

    def writelines(self, lines: Any) -> None:
        self._target().writelines(lines)

    def flush(self) -> None:
        self._target().flush()


@contextlib.contextmanager
def printing_to(printed: Printed) -> Iterator[None]:
    with _INSTALLING:
        for errors, name in enumerate(("stdout", "stderr")):
            if type(stream := getattr(sys, name)) is not _Switch and stream is not None:
                setattr(sys, name, _Switch(stream, bool(errors)))
    route = _Lines(printed, False), _Lines(printed, True)
    try:
        with assigned({_ROUTE: route}):
            yield
    finally:
        for lines in route:
            lines.flush()
