"""The worker's end of one connection to a session."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any

from farside_protos import worker_pb2 as pb
from farside_server.sessions.session import Session

_TICK = 0.02  # how often a long segment's progress is reported
_DOZE_AFTER = 1.0


class Stream:
    """One thread reads, and another reports what the queues' threads have done."""

    def __init__(self, session: Session) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self.finished = threading.Event()
        self.session = session
        self.path = ("", "")  # the name of its transport, and why it is not on a faster one
        self.answered = False  # The last message asked for something, and has left nothing to do.
        self._turn = threading.Lock()
        self._sent = 0
        self._reader: int | None = None  # the id of the thread that reads
        self._owed = False
        self._dozing = False  # the reporter has stopped ticking, and must be woken when work arrives
        self._active_at = time.monotonic()
        self._stopped = False

    def notify(self) -> None:
        if self._reader == threading.get_ident():
            self._owed = True  # it sends the news itself, at the end of the message
        else:
            self._wakeups.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._wakeups.put(None)

    def read(self, messages: Iterator[bytes], send: Callable[[bytes], None]) -> None:
        session = self.session
        self._reader = threading.get_ident()
        try:
            for data in messages:
                session.take_in(data)
                del data  # it may be large, and the next may be long in coming
                self._active_at = time.monotonic()
                self.answered = bool(session.replies.ready) and not session.runners.busy
                if self._owed or not session.runners.busy:
                    self._owed = False
                    self._flush(send)
                if self._dozing or session.farewell is not None:
                    self._wakeups.put(None)
        finally:
            self._reader = None

    def report(self, send: Callable[[bytes], None]) -> None:
        """Send news as it comes, until the stream is stopped or the session ends."""
        session, ticked = self.session, False
        while not self._stopped:
            farewell = session.farewell
            self._flush(send, acknowledge=ticked, farewell=farewell)
            if farewell is not None:
                return
            if session.runners.busy:
                self._active_at = time.monotonic()
            self._dozing = time.monotonic() - self._active_at > _DOZE_AFTER
            ticked = True
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=_DOZE_AFTER if self._dozing else _TICK)
                ticked = False
            while not self._wakeups.empty():
                self._wakeups.get()

    def _flush(self, send: Callable[[bytes], None], acknowledge: bool = False, farewell: Any = None) -> None:
        replies = self.session.replies
        with self._turn:
            if self._stopped:
                return
            replies.collect()
            messages, self._sent = replies.outbox.after(self._sent)
            if acknowledge and not messages and (acknowledgement := replies.acknowledgement()):
                messages = [acknowledgement]
            if farewell is not None:
                messages.append(pb.WorkerMessage(farewell=farewell).SerializeToString())
                self._stopped = True
            for message in messages:
                send(message)
