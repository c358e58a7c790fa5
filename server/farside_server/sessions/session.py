"""One client's state on a worker. It takes messages in and gives messages out, and does no I/O itself.

Nothing that a client says is trusted. A message that makes no sense ends that client's session, and an op that makes
no sense fails like any other; neither touches another session.
"""

from __future__ import annotations

import functools
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from farside.core.errors import FarsideError, InvalidArgumentError, ResourceExhaustedError, translate
from farside.core.traffic import TrafficMeter
from farside.core.wire import protocol
from farside.core.wire.codec import detached, encode_failure, encode_value
from farside.ops.environment import Resource
from farside.transport.grpc.channels import Dialer
from farside_protos import keeping_pb2 as kp
from farside_protos import worker_pb2 as pb
from farside_server.backends.devices import Device
from farside_server.config import Config
from farside_server.execution.accounts import Event
from farside_server.execution.inbox import Arrival
from farside_server.execution.leftovers import Leftover
from farside_server.execution.memory import MemoryBudget
from farside_server.execution.outflow import Item
from farside_server.execution.printing import Printed
from farside_server.execution.services import Services
from farside_server.sessions.arrivals import Arrivals
from farside_server.sessions.departures import IMMOVABLE, Departures
from farside_server.sessions.peers import PeerSender
from farside_server.sessions.published import Published
from farside_server.sessions.recall import Recall
from farside_server.sessions.replies import Replies
from farside_server.sessions.runners import Runners

_log = logging.getLogger("farside.worker")

_MAX_UNCONFIRMED_BYTES = 512 * protocol.MIB
_CENSUS_ENTRIES = 1 << 20
_FAILURE_CENSUS_ENTRIES = 1 << 14
_GET_SECONDS = 0.5  # how long a worker that is stopping waits for a client to start a download that it has asked for


@dataclass(frozen=True)
class Host:
    """All that a session knows of the worker that it is on."""

    config: Config
    devices: Sequence[Device]
    budget: MemoryBudget
    dialer: Dialer
    peer_traffic: TrafficMeter
    draining: threading.Event
    status: Callable[[], pb.Status]
    insight: Callable[[Session, bytes], bytes]  # answers a query for metrics or a profile
    end: Callable[[Session, str], None]  # forgets a session and ends it, for a reason
    published: Published
    census: Callable[[Session, int], bytes]  # which lists at most so many of the session's values
    find: Callable[[bytes], Session | None]


class Session:
    def __init__(self, host: Host, hello: pb.Hello, task: str, number: int) -> None:
        self.id = hello.session
        self.guest_key = secrets.token_hex(16).encode()
        self.task = task
        self.label = f"client {number}"  # for logs; the id is a capability, and stays out of them
        self.keep_alive = hello.keep_alive
        self.on_news: Callable[[], None] | None = None  # wakes the stream, while there is one
        self.announced: deque[float] = deque(maxlen=64)  # by when each `Get` that a reply has invited should start
        self.sends: deque[tuple[int, int, int]] | None = None  # for a dashboard: the receiving queue and op, and bytes
        self.farewell: pb.Failure | None = None  # set once the session has ended

        self.services = Services(
            self.id, host.config, host.budget, self.notify, self.reject, self._send, Printed(self.notify)
        )
        self.runners = Runners(task, host.devices, self.services, lambda: host.census(self, _FAILURE_CENSUS_ENTRIES))
        self.arrivals = Arrivals(self.id, self.runners, host.budget)
        self.departures = Departures(self.id, self.runners, host.budget, self._new_sender)
        self.recall = Recall(self.notify)
        self.replies = Replies(self.runners, self.recall, self.services.printed, host.draining)

        self._host = host
        self._dialer = host.dialer.with_heartbeat(hello.heartbeat_timeout)
        self._turn = threading.Lock()  # held while a message is taken in, as an old stream and a new one can overlap

    @property
    def drained(self) -> bool:
        """Whether stopping now would cost the client nothing that it has issued."""
        notice, outbox = self.replies.drain_notice, self.replies.outbox
        told = self.on_news is None or (notice is not None and outbox.confirmed >= notice)
        # In the order in which work passes through.
        if not told or self._turn.locked() or self.runners.busy or self.departures.busy:
            return False
        return not any(time.monotonic() < until for until in list(self.announced))

    def values(self) -> Iterator[Any]:
        for runner in self.runners:
            yield from runner.queue.values()
        yield from self.arrivals.values()

    def notify(self) -> None:
        """Have the client told of what has changed."""
        if on_news := self.on_news:
            on_news()

    # ---- The session stream ----

    def take_in(self, data: bytes) -> None:
        """Act on one message from the client. Never raises."""
        try:
            message = pb.ClientMessage.FromString(data)
            with self._turn:
                self._take_in(message)
        except Exception as error:
            self.reject(error)

    def _take_in(self, message: pb.ClientMessage) -> None:
        replies = self.replies
        replies.outbox.confirm(message.received)
        if message.number <= replies.received or self.farewell is not None:
            return
        if message.number != replies.received + 1:
            raise InvalidArgumentError(f"message {message.number} came after message {replies.received}")
        if replies.outbox.nbytes > _MAX_UNCONFIRMED_BYTES:
            raise ResourceExhaustedError("the client does not confirm what it receives")
        replies.received = message.number
        for control in message.controls:
            self._control(control)
        if message.keeps:
            self.recall.possible = True
        self.runners.submit(message.segments, replies.owes_news_of)
        for query in message.queries:
            if query.kind == pb.Query.STATUS:
                replies.ask_later(query.request, lambda: pb.Reply(status=self._host.status()))
            elif query.kind == pb.Query.INSIGHT:
                replies.ready.append(pb.Reply(request=query.request, payload=self._host.insight(self, query.payload)))
            elif query.kind == pb.Query.CENSUS:
                replies.ask_later(query.request, self._census)
            elif query.kind == pb.Query.PAUSE:
                fronts = [self.runners.get(queue).pause() for queue in memoryview(query.payload).cast("q")]
                replies.ready.append(pb.Reply(request=query.request, payload=protocol.pack_word(max(fronts))))
            elif query.kind == pb.Query.PUBLISHED:
                replies.ready.append(self._run_errand(query))
            else:
                replies.ready.append(pb.Reply(request=query.request))
            self.notify()
        if message.close:
            self._host.end(self, "closed the session")

    def _census(self) -> pb.Reply:
        return pb.Reply(payload=self._host.census(self, _CENSUS_ENTRIES))

    def _run_errand(self, query: pb.Query) -> pb.Reply:
        try:
            parts = self._host.published.run(kp.Errand.FromString(query.payload), self.runners.queue, self._lend)
        except FarsideError as error:
            return pb.Reply(request=query.request, value=pb.Value(failure=encode_failure(error)))
        return pb.Reply(request=query.request, payload=kp.Parts(parts=parts).SerializeToString())

    def _lend(self, ticket: int, value: Any) -> None:
        if ticket and (arrival := self.arrivals.expect(pb.PutHeader(ticket=ticket))):
            arrival.value, arrival.complete = value, True

    def _control(self, control: pb.Control) -> None:
        queue = self.runners.queue
        match control.WhichOneof("kind"):
            case "fetch":
                fetch = control.fetch
                answer = functools.partial(self._answer, fetch.request, fetch.spec_only)
                queue(fetch.queue).watch(fetch.tensor, answer, fetch.leftover)
            case "send":
                send = detached(control.send)
                queue(send.queue).watch(send.tensor, functools.partial(self._send_stored, send), send.leftover)
            case "delivery":
                self.arrivals.deliver(control.delivery)
            case "adopt":
                self.arrivals.adopt(control.adopt)
            case "halt":
                queue(control.halt.queue).halt(control.halt)
            case "peer_lost":
                queue(control.peer_lost.queue).lose_peer(control.peer_lost)
            case "give_up":
                for copy in control.give_up.copies:
                    queue(copy.queue).store.pop(copy.tensor, None)
                self.recall.answered(len(control.give_up.copies))
            case _:
                raise InvalidArgumentError("a control is of a kind that this worker does not know")

    def _answer(self, request: int, spec_only: bool, value: Any, failure: pb.Failure | None) -> None:
        if type(value) is Leftover:
            answer = encode_value(value.array, with_data=False)
            answer.missed = value.resolved()[1]
        elif isinstance(value, Resource):
            answer = pb.Value(failure=IMMOVABLE)
        elif failure is None:
            inline = not spec_only and value.nbytes <= protocol.MAX_INLINE_VALUE_BYTES
            try:
                answer = encode_value(value, with_data=inline)
            except FarsideError as error:  # It could not leave its device.
                answer = pb.Value(failure=encode_failure(error))
            if not (spec_only or inline):
                self.announced.append(time.monotonic() + _GET_SECONDS)
        else:
            answer = pb.Value(failure=failure)
        self._say(pb.Reply(request=request, value=answer))

    def _say(self, item: pb.Reply | pb.Undelivered) -> None:
        self.replies.ready.append(item)
        self.notify()

    def reject(self, error: Exception) -> None:
        if self.farewell is None:
            reason = translate(error).message[:300]
            _log.warning("%s sent a message that breaks the protocol or a limit: %s", self.label, reason)
            self._host.end(self, f"ended the session over a message that it could not accept ({reason})")

    # ---- Sending to other queues ----

    def _send(self, source: int, to: pb.Endpoint, item: Item) -> bool:
        return self.departures.send(source, to, item)

    def _send_stored(self, send: pb.Send, value: Any, failure: pb.Failure | None) -> None:
        if type(value) is Leftover:
            value = value.array
        if value is not None:
            self._host.budget.hold(value)
        elif send.to.session == self.id:
            arrival = Arrival(failure=failure)
            arrival.leftover = self.runners.queue(send.queue).promise_leftover(send.tensor)
            self.runners.queue(send.to.queue).deliver(send.op_id, 0, arrival)
            return
        # Within a worker only a reference passes, even to another session.
        sender = None if isinstance(value, Resource) else self._host.find(send.to.session)
        (sender or self)._send(send.queue, send.to, Item(send.to.queue, send.op_id, 0, value, failure))

    def _new_sender(self, to: pb.Endpoint) -> PeerSender:
        host, dialer = self._host, self._dialer.with_token(to.guest_key) if to.guest_key else self._dialer
        return PeerSender(self.task, to, dialer, host.peer_traffic, host.budget.outflow, self._say, self._record)

    def _record(self, kind: str, name: str, queue: int, op_id: int, began: float, value: Any) -> None:
        """Note a transfer that has just ended."""
        self._host.peer_traffic.delivered(name, value.nbytes)
        if (sends := self.sends) is not None:
            sends.append((queue, op_id, value.nbytes))
        if (events := self.services.events) is not None:
            events.append(Event(kind, name, queue, op_id, began, time.perf_counter(), (value.shape,), value.nbytes))

    # ---- Ending ----

    def end(self, farewell: pb.Failure) -> list[threading.Thread]:
        """Free everything. Gives the threads that are still winding down."""
        self.farewell = farewell
        self.recall.possible = False
        threads = self.runners.close() + self.departures.close()
        self.arrivals.close()
        self.notify()
        return [thread for thread in threads if thread is not None]
