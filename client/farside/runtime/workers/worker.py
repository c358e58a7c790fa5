"""One task, as the client sees it: its state, its session, and the requests that await its reply.

There is no I/O here. A `Connection` hands in what the worker says, and is woken when there is something to send. So
only that connection's thread brings a worker up or finds it down, and any other thread can only retire it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import FarsideError, UnavailableError, UnimplementedError
from farside.core.waiting import Deadline, Promise, in_background
from farside.core.wire.codec import decode_layout, encode_value
from farside.core.wire.protocol import task_name
from farside.runtime.lifetime import Lifetime
from farside.runtime.workers.abilities import Abilities
from farside.runtime.workers.session import Session
from farside.runtime.workers.status import MOVES, State, Status
from farside.transport.faults import Broken
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:  # these import gRPC, which a program that never connects should not pay for
    from farside.runtime.workers.transfers import Transfers
    from farside.transport.transfer import Transfer

T = TypeVar("T")
_Meanwhile: TypeAlias = Callable[[], None] | None


class Listener(Protocol):
    """Is told a worker's news, with no lock held."""

    def on_new_session(self, worker: RemoteWorker) -> None:
        """The worker has described itself, and is about to be up."""

    def on_status(self, worker: RemoteWorker) -> None:
        """Its status has changed."""

    def on_outage(self, worker: RemoteWorker, reason: str) -> None:
        """What was pending on it has to fail. This may be said twice."""

    def on_undelivered(self, undelivered: pb.Undelivered) -> None:
        """It could not send something to another worker."""


class RemoteWorker:
    def __init__(
        self, job: str, index: int, address: str, lifetime: Lifetime, transfers: Transfers, listener: Listener
    ) -> None:
        self.job, self.index = job, index
        self.task = task_name(job, index)
        self.address = address
        self.peer_address = address  # where other workers find this one
        self.welcome = pb.Welcome()
        self.abilities = Abilities(self.welcome)
        self.session = Session()
        self.status = Status(State.JOINING, self.describe("has not answered yet"))
        self.next_upload = itertools.count(1).__next__

        # How the user's threads tell the connection's sender that there is work.
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.idle = False  # the sender is asleep, and the next op must wake it
        self.woken_at = 0.0
        self.urgent = False

        self._lifetime = lifetime
        self._transfers = transfers
        self._listener = listener
        self._lock = threading.RLock()  # for replacing `status` and `session`
        self._requests: dict[int, Promise[pb.Reply]] = {}
        self._next_request = itertools.count(1).__next__

    def describe(self, what: str) -> str:
        return f"{self.task} at {self.address} {what}"

    # ---- For the user's threads ----

    def require_keeping(self, what: str) -> None:
        if not self.welcome.abilities.keeps_data:
            raise UnimplementedError(
                f"{self.task} runs Farside {self.welcome.version}, which cannot {what}; "
                "upgrade that worker to the client's release"
            )

    def wake(self) -> None:
        """Have waiting work sent soon."""
        self.woken_at = time.monotonic()
        self.wakeups.put(None)
        self.idle = False

    def hurry(self) -> None:
        """Have waiting work sent now."""
        self.urgent = True
        self.wakeups.put(None)

    def fetch(self, session: Session, fetch: pb.Fetch, deadline: Deadline, meanwhile: _Meanwhile = None) -> pb.Value:
        """It leaves in one message with the ops that are waiting, so an op and its fetch cost one round trip."""

        def post(request: int) -> None:
            fetch.request = request
            session.controls.append(pb.Control(fetch=fetch))

        return self._ask(session, post, deadline, "a tensor", meanwhile).value

    def query(self, kind: pb.Query.Kind, deadline: Deadline, payload: bytes = b"") -> pb.Reply:
        session = self.session

        def post(request: int) -> None:
            session.queries.append(pb.Query(request=request, kind=kind, payload=payload))

        return self._ask(session, post, deadline, self.task)

    def _ask(
        self, session: Session, post: Callable[[int], None], deadline: Deadline, what: str, meanwhile: _Meanwhile = None
    ) -> pb.Reply:
        request = self._next_request()
        promise: Promise[pb.Reply] = Promise()
        try:
            self._requests[request] = promise  # before the look at the status, so that one side sees the other
            if reason := self.status.outage or session.lost:
                raise UnavailableError(reason)
            post(request)
            self.hurry()
            return promise.result(deadline, what, meanwhile)
        finally:
            self._requests.pop(request, None)

    def upload(self, session: Session, number: int, array: Array, deadline: Deadline) -> None:
        """Leave an array on the worker under a number. It is read in place, so this returns when it is all sent."""
        header = pb.PutHeader(session=session.id, ticket=number, spec=encode_value(array, with_data=False).spec)
        self._transfer("upload", array.nbytes, lambda it: it.put(header, array), deadline)

    def download(self, session: Session, queue: int, tensor: int, spec: pb.Spec, deadline: Deadline) -> Array:
        shape, dtype, nbytes = decode_layout(spec)
        request = pb.GetRequest(session=session.id, queue=queue, tensor=tensor)
        return self._transfer("download", nbytes, lambda it: it.get(request, np.empty(shape, dtype)), deadline)

    def _transfer(self, what: str, nbytes: int, work: Callable[[Transfer], T], deadline: Deadline) -> T:
        def address() -> str:
            if reason := self.status.outage:
                raise UnavailableError(reason)
            return self.address

        try:
            return self._transfers.run(what, nbytes, address, work, deadline)
        except Broken as broken:
            self._lifetime.check_open()
            reason = self.status.outage or self.describe(f"broke off the {what}: {broken.reason}")
            raise UnavailableError(reason) from None

    def retire(self, reason: str) -> None:
        """Have no more to do with the worker, and ask it to free the session. Doing so again finishes the job."""
        self._move(Status(State.RETIRED, reason))
        reason = self.status.reason or reason
        self._fail_pending(reason)
        self.session.lost = self.session.lost or reason
        self.session.closing = True
        self.hurry()

    def disown(self, reason: str) -> None:
        """In the child of a fork, where the threads are gone and any lock may be held for good."""
        self.status, self.session.lost = Status(State.RETIRED, reason), reason

    # ---- For the connection ----

    def on_welcome(self, welcome: pb.Welcome) -> None:
        if self.status.state is State.RETIRED:
            return
        if not self.session.established:
            self.session.established = True
            self.welcome, self.abilities = welcome, Abilities(welcome)
            self.task = task_name(self.job, self.index, welcome.replica)
            self._listener.on_new_session(self)
        self._come_up()

    def on_message(self, message: pb.WorkerMessage) -> None:
        session = self.session
        session.outbox.confirm(message.received)
        if message.number <= session.received:
            return
        for printed in message.printed:
            with contextlib.suppress(OSError, ValueError, AttributeError):  # the stream is closed, or there is none
                print(printed.text, end="", file=sys.stderr if printed.errors else sys.stdout, flush=True)
        for progress in message.progress:
            session.queues[progress.queue].on_progress(progress)
        for reply in message.replies:
            if promise := self._requests.get(reply.request):
                promise.put(reply)
        for undelivered in message.undelivered:
            self._listener.on_undelivered(undelivered)
        if message.draining:
            session.drain_notice = message.number
            self._come_up()
        if message.wanted:
            session.give_up_copies(message.wanted)
        session.received = message.number
        if message.draining or message.wanted:
            self.hurry()

    def on_down(self, reason: str) -> None:
        """The worker is gone or silent. It may yet come back with the session."""
        self._go_down(Status(State.DOWN, reason))

    def on_refusal(self, refusal: FarsideError) -> None:
        self._go_down(Status(State.REFUSED, refusal.message, refusal))

    def on_session_lost(self, reason: str) -> None:
        """The worker has none of this client's tensors. The next stream starts a new session."""
        self.on_down(reason)
        fresh = Session()
        with self._lock:
            if self.status.state is not State.RETIRED:
                self.session.lost, self.session = reason, fresh

    # ---- Moves ----

    def _come_up(self) -> None:
        draining = self.session.drain_notice
        self._move(Status(State.DRAINING, self.describe("is shutting down")) if draining else Status(State.UP))

    def _go_down(self, status: Status) -> None:
        was_up = self.status.outage is None
        if self._move(status) and was_up:
            self._fail_pending(status.reason or "")

    def _move(self, status: Status) -> bool:
        """Take a status if the move is legal, and say whether it was."""
        with self._lock:
            if status.state not in MOVES[self.status.state]:
                return False
            self.status = status
        self._listener.on_status(self)
        return True

    def _fail_pending(self, reason: str) -> None:
        self._listener.on_outage(self, reason)
        self._transfers.abort()
        for promise in list(self._requests.values()):
            promise.put(UnavailableError(reason))


def ask_all(
    workers: Sequence[RemoteWorker], kind: pb.Query.Kind, deadline: Deadline, payloads: Sequence[bytes] = ()
) -> list[pb.Reply]:
    """Ask several workers at once."""
    asks = [functools.partial(x.query, kind, deadline, payloads[n] if payloads else b"") for n, x in enumerate(workers)]
    promises = list(map(in_background, asks[1:]))
    return [ask() for ask in asks[:1]] + [promise.result(deadline, "the workers") for promise in promises]
