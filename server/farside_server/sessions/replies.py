"""What a session has to tell its client."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from farside.core.wire.outbox import Outbox
from farside.core.wire.protocol import BATCH_BYTES
from farside_protos import worker_pb2 as pb
from farside_server.execution.printing import Printed
from farside_server.execution.queue import Queue
from farside_server.sessions.recall import Recall
from farside_server.sessions.runners import Runners

# An account of memory should reflect the releases sent before it was asked for, unless they are stuck behind real work.
_STATUS_PATIENCE = 0.1
_MOST_UNCONFIRMED_PRINT = 64 << 20


class Replies:
    def __init__(
        self,
        runners: Runners,
        recall: Recall,
        printed: Printed,
        draining: threading.Event,
    ) -> None:
        self.outbox = Outbox()
        self.ready: deque[pb.Reply | pb.Undelivered] = deque()
        self.received = 0  # the number of the client's last message, which each of ours confirms
        self.drain_notice: int | None = None  # the number of the message that said that the worker is stopping
        self._runners = runners
        self._recall = recall
        self._printed = printed
        self._draining = draining
        self._accounts: deque[tuple[float, int, Callable[[], pb.Reply]]] = deque()
        self._reported: dict[int, tuple[int, object]] = {}
        self._acknowledged = 0
        self._turn = threading.Lock()  # an old stream and a new one can overlap

    def ask_later(self, request: int, account: Callable[[], pb.Reply]) -> None:
        self._accounts.append((time.monotonic() + _STATUS_PATIENCE, request, account))

    def owes_news_of(self, queue: Queue) -> bool:
        return self._reported.get(queue.id) != (queue.done, queue.state)

    def collect(self) -> None:
        """Move what there is to say into the outbox. Progress is read last and sent first, to cover each reply."""
        with self._turn:
            while self._accounts and (not self._runners.busy or self._accounts[0][0] < time.monotonic()):
                _, request, account = self._accounts.popleft()
                reply = account()
                reply.request = request
                self.ready.append(reply)
            items = [self.ready.popleft() for _ in range(len(self.ready))]
            message, wanted = pb.WorkerMessage(), self._recall.take()
            for runner in self._runners.active:
                queue = runner.queue
                now = (queue.done, queue.state)
                if self._reported.get(queue.id) != now:
                    self._reported[queue.id] = now
                    message.progress.append(queue.progress())
            if self.outbox.nbytes < _MOST_UNCONFIRMED_PRINT:
                message.printed.extend(
                    self._printed.take()
                )  # after the progress, so that it has all that those ops printed
            announce = self._draining.is_set() and self.drain_notice is None
            if not (items or message.progress or message.printed or announce or wanted):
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
        message.received = self._acknowledged = self.received
        self.outbox.add(message)

    def acknowledgement(self) -> bytes | None:
        if self._acknowledged == self.received:
            return None
        self._acknowledged = self.received
        return pb.WorkerMessage(received=self._acknowledged).SerializeToString()
