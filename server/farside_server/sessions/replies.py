"""What a session has to tell its client, and the stream that tells it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from farside.core.wire.outbox import Outbox
from farside.core.wire.protocol import BATCH_BYTES
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside_server.execution.queue import Queue
    from farside_server.sessions.session import Session

_TICK = 0.02  # how often a long segment's progress is reported
_DOZE_AFTER = 1.0
# A status should reflect the releases that were sent before it was asked for, unless they are stuck behind real work.
_STATUS_PATIENCE = 0.1


class Replies:
    def __init__(self, session: Session) -> None:
        self.outbox = Outbox()
        self.ready: deque[pb.Reply | pb.Undelivered] = deque()
        self.drain_notice: int | None = None  # the number of the message that said that the worker is stopping
        self._session = session
        self._statuses: deque[tuple[float, int]] = deque()
        self._reported: dict[int, tuple[int, object]] = {}
        self._acknowledged = 0
        self._lock = threading.Lock()  # an old stream and a new one can overlap

    def ask_status(self, request: int) -> None:
        self._statuses.append((time.monotonic() + _STATUS_PATIENCE, request))

    def owes_news_of(self, queue: Queue) -> bool:
        return self._reported.get(queue.id) != (queue.done, queue.state)

    def collect(self) -> None:
        """Move what there is to say into the outbox. Progress is read last and sent first, to cover each reply."""
        session = self._session
        with self._lock:
            while self._statuses and (not session.busy or self._statuses[0][0] < time.monotonic()):
                self.ready.append(pb.Reply(request=self._statuses.popleft()[1], status=session.worker.status()))
            items = [self.ready.popleft() for _ in range(len(self.ready))]
            message, wanted = pb.WorkerMessage(), session.recall.take()
            for runner in session.active:
                queue = runner.queue
                now = (queue.done, queue.state)
                if self._reported.get(queue.id) != now:
                    self._reported[queue.id] = now
                    message.progress.append(queue.progress())
            announce = session.worker.draining and self.drain_notice is None
            if not (items or message.progress or announce or wanted):
                return
            size = 0
            for item in items:
                if size > BATCH_BYTES:
                    self._post(message)
                    message, size = pb.WorkerMessage(), 0
                if isinstance(item, pb.Reply):
                    message.replies.append(item)
                else:
                    message.undelivered.append(item)
                size += item.ByteSize()
            message.draining, message.wanted = announce, wanted
            self._post(message)
            if announce:
                self.drain_notice = self.outbox.last

    def _post(self, message: pb.WorkerMessage) -> None:
        message.received = self._acknowledged = self._session.received
        self.outbox.add(message)

    def acknowledgement(self) -> bytes | None:
        if self._acknowledged == self._session.received:
            return None
        self._acknowledged = self._session.received
        return pb.WorkerMessage(received=self._acknowledged).SerializeToString()


class Stream:
    """One connection to a session. One thread reads, and another reports what the queues' threads have done."""

    def __init__(self, session: Session) -> None:
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self.finished = threading.Event()
        self._session = session
        self._sending = threading.Lock()
        self._sent = 0
        self._reader: int | None = None  # the id of the thread that reads
        self._owed = False
        self._dozing = False  # the reporter has stopped ticking, and must be rung when work arrives
        self._active_at = time.monotonic()
        self._stopped = False

    def ring(self) -> None:
        if self._reader == threading.get_ident():
            self._owed = True  # it sends the news itself, at the end of the message
        else:
            self._doorbell.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._doorbell.put(None)

    def read(self, messages: Iterator[bytes], send: Callable[[bytes], None]) -> None:
        session = self._session
        self._reader = threading.get_ident()
        try:
            for data in messages:
                session.take_in(data)
                del data  # it may be large, and the next may be long in coming
                self._active_at = time.monotonic()
                if self._owed or not session.busy:
                    self._owed = False
                    self._flush(send)
                if self._dozing or session.farewell is not None:
                    self._doorbell.put(None)
        finally:
            self._reader = None

    def report(self, send: Callable[[bytes], None]) -> None:
        """Send news as it comes, until the stream is stopped or the session ends."""
        session, ticked = self._session, False
        while not self._stopped:
            farewell = session.farewell
            self._flush(send, acknowledge=ticked, farewell=farewell)
            if farewell is not None:
                return
            if session.busy:
                self._active_at = time.monotonic()
            self._dozing = time.monotonic() - self._active_at > _DOZE_AFTER
            ticked = True
            with contextlib.suppress(Empty):
                self._doorbell.get(timeout=_DOZE_AFTER if self._dozing else _TICK)
                ticked = False
            while not self._doorbell.empty():
                self._doorbell.get()

    def _flush(self, send: Callable[[bytes], None], acknowledge: bool = False, farewell: Any = None) -> None:
        replies = self._session.replies
        with self._sending:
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
