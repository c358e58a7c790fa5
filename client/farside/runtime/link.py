"""The client's tie to one task: its session, whether the worker is up, and the requests that await a reply."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from farside.core.errors import FarsideError, UnavailableError
from farside.core.waiting import Deadline, Promise
from farside.core.wire.protocol import task_name
from farside.runtime.session import Session
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.runtime.bulk_client import BulkClient
    from farside.runtime.cluster import Cluster
    from farside.runtime.queue import Queue


class Link:
    """Holds no I/O: a `Connection` feeds it, and is woken through `doorbell`."""

    bulk: BulkClient

    def __init__(self, cluster: Cluster, job: str, index: int, address: str) -> None:
        self.cluster = cluster
        self.job, self.index = job, index
        self.task = task_name(job, index)
        self.address = address
        self.peer_address = address  # where other workers find this one
        self.welcome = pb.Welcome()
        self.session = Session()
        self.down: str | None = f"{self.task} at {address} has not answered yet"
        self.draining: str | None = None
        self.refusal: FarsideError | None = None  # the worker answered, and said no
        self.retired = False

        self.doorbell: SimpleQueue[None] = SimpleQueue()
        self.idle = False  # the sender is asleep, and the next op must ring
        self.rung_at = 0.0
        self.urgent = False

        self._state = threading.RLock()  # orders the changes between up, down and retired
        self._requests: dict[int, Promise[pb.Reply]] = {}
        self._next_request = itertools.count(1).__next__

    def describe(self, what: str) -> str:
        return f"{self.task} at {self.address} {what}"

    # ---- For the user's threads ----

    def ring(self) -> None:
        """Have waiting work sent soon."""
        self.rung_at = time.monotonic()
        self.doorbell.put(None)
        self.idle = False

    def hurry(self) -> None:
        """Have waiting work sent now."""
        self.urgent = True
        self.doorbell.put(None)

    def fetch(self, queue: Queue, tensor: int, spec_only: bool, deadline: Deadline) -> pb.Value:
        def post(request: int) -> None:
            fetch = pb.Fetch(request=request, queue=queue.id, tensor=tensor, spec_only=spec_only)
            queue.session.controls.append(pb.Control(fetch=fetch))

        return self._ask(queue.session, post, deadline, "a tensor").value

    def query(self, kind: pb.Query.Kind, deadline: Deadline, payload: bytes = b"") -> pb.Reply:
        session = self.session

        def post(request: int) -> None:
            session.queries.append(pb.Query(request=request, kind=kind, payload=payload))

        return self._ask(session, post, deadline, self.task)

    def _ask(self, session: Session, post: Callable[[int], None], deadline: Deadline, what: str) -> pb.Reply:
        request = self._next_request()
        promise: Promise[pb.Reply] = Promise()
        try:
            self._requests[request] = promise  # before the look at `down`, so that one of the two sides sees the other
            if reason := self.down or session.lost:
                raise UnavailableError(reason)
            post(request)
            self.hurry()
            return promise.result(deadline, what)
        finally:
            self._requests.pop(request, None)

    # ---- For the connection ----

    def on_welcome(self, welcome: pb.Welcome) -> None:
        with self._state:
            if self.retired:
                return
            fresh, self.session.established = not self.session.established, True
            if fresh:
                self.welcome = welcome
                self.task = task_name(self.job, self.index, welcome.replica)
                self.draining = None
                self.cluster.on_devices_changed(self)
            self.down = self.refusal = None
        self.cluster.signal.notify()

    def on_message(self, message: pb.WorkerMessage) -> None:
        session = self.session
        session.outbox.confirm(message.received)
        if message.number <= session.received:
            return
        for progress in message.progress:
            queue, pipeline = session.queues[progress.queue]
            pipeline.on_progress(queue, progress)
        for reply in message.replies:
            if promise := self._requests.get(reply.request):
                promise.put(reply)
        for undelivered in message.undelivered:
            self.cluster.forward(undelivered)
        if message.draining:
            self.draining = self.describe("is shutting down")
            self.cluster.revoke_permits()
        if message.wanted:
            session.give_up_copies(message.wanted)
        session.received = message.number
        if message.draining or message.wanted:
            self.hurry()

    def on_down(self, reason: str) -> None:
        """The worker is gone or silent. It may yet come back with the session."""
        with self._state:
            if self.retired:
                return
            was_up, self.down = self.down is None, reason
            if was_up:
                self.cluster.on_link_down(self, reason)
                self.bulk.abort()
                for promise in list(self._requests.values()):
                    promise.put(UnavailableError(reason))
        self.cluster.signal.notify()

    def on_session_lost(self, reason: str) -> None:
        """The worker has none of this client's tensors. The next stream starts a new session."""
        with self._state:
            if not self.retired:
                self.on_down(reason)
                self.session.lost = reason
                self.session = Session()

    def retire(self, reason: str) -> None:
        """End the link for good, and ask the worker to free the session."""
        with self._state:
            self.on_down(reason)
            self.session.lost = self.session.lost or reason
            self.session.closing = self.retired = True
        self.hurry()
