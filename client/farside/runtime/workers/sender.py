"""The outgoing half of one stream, and when its batches leave."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from farside.runtime.workers.session import Session
from farside.runtime.workers.worker import RemoteWorker

_LINGER = 0.001  # how long a batch waits for more ops
_GAP_PER_WORKER = 0.004  # a batch and its acknowledgement cost the client about a twentieth of this
_IDLE_POLL = 0.1  # finalisers wake nobody, so this is how long a release can wait


class Sender:
    """The transport iterates over it on a thread of its own, which calls `on_tick` a few times a second or more."""

    def __init__(self, worker: RemoteWorker, being_fed: Callable[[], int], on_tick: Callable[[], None]) -> None:
        self._worker = worker
        self._being_fed = being_fed
        self._on_tick = on_tick
        self._session = worker.session
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._go: SimpleQueue[None] = SimpleQueue()
        self._stopped = False
        self._gap = 0.0

    def start(self) -> None:
        self._worker.wakeups = self._wakeups
        self._go.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._go.put(None)
        self._wakeups.put(None)

    def __iter__(self) -> Iterator[bytes]:
        self._go.get()
        session, sent = self._session, 0
        while not self._stopped:
            session.collect()
            messages, sent = session.outbox.after(sent)
            if not messages:  # even with nothing to confirm, the stream may have a note of its own to send
                messages = [session.acknowledgement() or b""]
            while messages:
                yield messages.pop(0)
            self._on_tick()
            self._await_work(session)
        self._worker.wakeups.put(None)  # in case this collected something after its successor last looked

    def _await_work(self, session: Session) -> None:
        worker, wakeups, sent_at = self._worker, self._wakeups, time.monotonic()
        with contextlib.suppress(Empty):
            worker.idle = True
            first_op_at = sent_at
            if not worker.urgent and not session.has_work():
                wakeups.get(timeout=_IDLE_POLL)
                first_op_at = worker.woken_at
            worker.idle = False
            if not worker.urgent and (linger := self._departure(sent_at, first_op_at) - time.monotonic()) > 0:
                wakeups.get(timeout=linger)
        worker.idle = False
        while not wakeups.empty():
            wakeups.get()
        if worker.urgent:
            worker.urgent, self._gap = False, 0.0

    def _departure(self, sent_at: float, first_op_at: float) -> float:
        """When a batch that nobody waits for should leave.

        A client that streams ops to many workers would spend all its time on batches of one op. So while batches follow
        each other closely the gap between them doubles, up to a bound that grows with the workers being fed.
        """
        others = self._being_fed() - 1
        bound = _GAP_PER_WORKER * others
        streaming = first_op_at - sent_at < bound
        self._gap = min(bound, max(_LINGER, 2 * self._gap)) if streaming else 0.0
        return max(first_op_at + _LINGER, sent_at + self._gap)
