"""One client's state on a worker. It takes messages in and gives messages out, and does no I/O itself.

Nothing that a client says is trusted. A message that makes no sense ends that client's session, and an op that makes
no sense fails like any other; neither touches another session.
"""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from farside.core.addresses import split_address
from farside.core.dtypes import Array, DType
from farside.core.errors import FarsideError, InvalidArgumentError, ResourceExhaustedError, translate
from farside.core.wire import protocol
from farside.core.wire.codec import decode_value, detached, encode_failure, encode_value
from farside.ops.environment import Resource
from farside_protos import worker_pb2 as pb
from farside_server.execution.accounts import Event
from farside_server.execution.inbox import Arrival
from farside_server.execution.memory import TENSOR_OVERHEAD
from farside_server.execution.outflow import Item
from farside_server.execution.queue import Queue
from farside_server.execution.runner import Runner
from farside_server.sessions.peers import Courier
from farside_server.sessions.recall import Recall
from farside_server.sessions.replies import Replies, Stream

if TYPE_CHECKING:
    from farside_server.sessions.worker import Worker

_log = logging.getLogger("farside.worker")

MAX_PEERS = 4096
MAX_UPLOADS = 4096
_MAX_UNCONFIRMED_BYTES = 512 * protocol.MIB
_GET_SECONDS = 0.5  # how long a worker that is stopping waits for a client to start a download that it has asked for
_FEW_RUNNERS = 2  # cheaper to go on looking at than to drop and add again
_IMMOVABLE = "a variable cannot leave its device; read its value first"


class Session:
    def __init__(self, worker: Worker, hello: pb.Hello, task: str, number: int) -> None:
        self.worker = worker
        self.id = hello.session
        self.task = task
        self.label = f"client {number}"  # for logs; the id is a capability, and stays out of them
        self.keep_alive = hello.keep_alive
        self.received = 0
        self.runners: dict[int, Runner] = {}
        # Those that have work or news, so that idle ones cost nothing. Replaced, never changed, by the reader.
        self.active: tuple[Runner, ...] = ()
        self.replies = Replies(self)
        self.recall = Recall(self.ring)
        self.stream: Stream | None = None
        self.detached_at: float | None = time.monotonic()
        self.announced: deque[float] = deque(maxlen=64)  # by when each `Get` that a reply has invited should start
        self.events: deque[Event] | None = None  # set, and bounded, while the client is profiling
        self.farewell: pb.Failure | None = None  # set once the session has ended

        self._dialer = worker.dialer.with_heartbeat(hello.heartbeat_timeout)
        self._intake = threading.Lock()  # the readers of an old stream and a new one can overlap
        self._lock = threading.Lock()  # guards the tables below, and additions to `runners`
        self._couriers: dict[tuple[str, bytes], Courier] = {}
        self._uploads: dict[int, Arrival] = {}
        self._spent_tickets: deque[int] = deque(maxlen=MAX_UPLOADS)

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self.active)

    @property
    def sending(self) -> bool:
        return any(courier.busy for courier in list(self._couriers.values()))

    @property
    def drained(self) -> bool:
        """Whether stopping now would cost the client nothing that it has issued."""
        notice, outbox = self.replies.drain_notice, self.replies.outbox
        told = self.stream is None or (notice is not None and outbox.confirmed >= notice)
        if not told or self._intake.locked() or self.busy or self.sending:  # in the order in which work passes through
            return False
        return not any(time.monotonic() < until for until in list(self.announced))

    def values(self) -> Iterator[Any]:
        for runner in list(self.runners.values()):
            yield from runner.queue.values()
        yield from (value for upload in list(self._uploads.values()) if (value := upload.value) is not None)

    def ring(self) -> None:
        """Have the client told of what has changed."""
        if stream := self.stream:
            stream.ring()

    def runner(self, queue_id: int) -> Runner:
        if runner := self.runners.get(queue_id):
            return runner
        executor, index = protocol.split_queue_id(queue_id)
        if index >= len(self.worker.devices) or executor >> 32:
            raise InvalidArgumentError(f"queue {queue_id:#x} names a device or an executor that cannot exist")
        with self._lock:
            if queue_id not in self.runners:
                if self.farewell is not None:
                    raise InvalidArgumentError("the session has ended")
                if len(self.runners) >= protocol.MAX_QUEUES:
                    raise ResourceExhaustedError(f"a client may have {protocol.MAX_QUEUES} queues on a worker")
                device = self.worker.devices[index]
                queue = Queue(queue_id, f"{self.task}/device:{device.kind}:{device.index}")
                self.runners[queue_id] = Runner(self, queue, device)
            return self.runners[queue_id]

    # ---- The session stream ----

    def take_in(self, data: bytes) -> None:
        """Act on one message from the client. Never raises."""
        try:
            message = pb.ClientMessage.FromString(data)
            with self._intake:
                self._take_in(message)
        except Exception as error:
            self.reject(error)

    def _take_in(self, message: pb.ClientMessage) -> None:
        self.replies.outbox.confirm(message.received)
        if message.number <= self.received or self.farewell is not None:
            return
        if message.number != self.received + 1:
            raise InvalidArgumentError(f"message {message.number} came after message {self.received}")
        if self.replies.outbox.nbytes > _MAX_UNCONFIRMED_BYTES:
            raise ResourceExhaustedError("the client does not confirm what it receives")
        self.received = message.number
        for control in message.controls:
            self._control(control)
        if message.keeps:
            self.recall.possible = True
        if len(self.active) > _FEW_RUNNERS:
            self.active = tuple([one for one in self.active if one.busy or self.replies.owes_news_of(one.queue)])
        for segment in message.segments:
            runner = self.runner(segment.queue)
            if runner not in self.active:
                self.active += (runner,)
            runner.submit(segment)
        for query in message.queries:
            if query.kind == pb.Query.STATUS:
                self.replies.ask_status(query.request)
            elif query.kind == pb.Query.INSIGHT:
                from farside_server.insight.description import answer

                self.replies.ready.append(pb.Reply(request=query.request, payload=answer(self, query.payload)))
            else:
                self.replies.ready.append(pb.Reply(request=query.request))
            self.ring()
        if message.close:
            self.worker.end_session(self, "closed the session")

    def _control(self, control: pb.Control) -> None:
        match control.WhichOneof("kind"):
            case "fetch":
                fetch = control.fetch
                answer = functools.partial(self._answer, fetch.request, fetch.spec_only)
                self.runner(fetch.queue).queue.watch(fetch.tensor, answer)
            case "send":
                send, queue = control.send, self.runner(control.send.queue).queue
                to = detached(send.to)
                queue.watch(send.tensor, functools.partial(self._send_stored, queue, to, send.op_id))
            case "delivery":
                self.deliver(control.delivery)
            case "adopt":
                self._adopt(control.adopt)
            case "halt":
                self.runner(control.halt.queue).queue.halt(control.halt)
            case "peer_lost":
                self.runner(control.peer_lost.queue).queue.lose_peer(control.peer_lost)
            case "give_up":
                for copy in control.give_up.copies:
                    self.runner(copy.queue).queue.store.pop(copy.tensor, None)
                self.recall.answered(len(control.give_up.copies))
            case _:
                raise InvalidArgumentError("a control is of a kind that this worker does not know")

    def _answer(self, request: int, spec_only: bool, value: Any, failure: pb.Failure | None) -> None:
        if isinstance(value, Resource):
            failure = encode_failure(InvalidArgumentError(_IMMOVABLE))
        if failure is None:
            answer = encode_value(value, with_data=not spec_only and value.nbytes <= protocol.MAX_INLINE_VALUE_BYTES)
            if not (spec_only or answer.HasField("data")):
                self.announced.append(time.monotonic() + _GET_SECONDS)
        else:
            answer = pb.Value(failure=failure)
        self._say(pb.Reply(request=request, value=answer))

    def _say(self, item: pb.Reply | pb.Undelivered) -> None:
        self.replies.ready.append(item)
        self.ring()

    def record(self, kind: str, name: str, queue: int, op_id: int, began: float, value: Any) -> None:
        """Note a transfer that has just ended, if the client is profiling."""
        if (events := self.events) is not None:
            events.append(Event(kind, name, queue, op_id, began, time.perf_counter(), (value.shape,), value.nbytes))

    def reject(self, error: Exception) -> None:
        if self.farewell is None:
            reason = translate(error).message[:300]
            _log.warning("%s sent a message that breaks the protocol or a limit: %s", self.label, reason)
            self.worker.end_session(self, f"ended the session over a message that it could not accept ({reason})")

    # ---- Transfers ----

    def _send_stored(self, queue: Queue, to: pb.Endpoint, op_id: int, value: Any, failure: pb.Failure | None) -> None:
        if value is not None:
            self.worker.budget.hold(value)
        self.send(queue, to, op_id, 0, value, failure)

    def send(
        self, queue: Queue, to: pb.Endpoint, op_id: int, slot: int, value: Any, failure: pb.Failure | None
    ) -> Item | None:
        """Gives the item if it has yet to be delivered."""
        near = self.runner(to.queue).queue if to.session == self.id else None
        if isinstance(value, Resource) and (near is None or near.device_name != queue.device_name):
            value, failure = None, encode_failure(InvalidArgumentError(_IMMOVABLE))
        if near is not None:
            if value is not None and self.runner(to.queue).backend is not self.runner(queue.id).backend:
                value = np.asarray(value)
            if value is not None:
                self.worker.budget.hold(value)
            near.deliver(op_id, slot, Arrival(value, failure))
        elif courier := self._courier(to):
            courier.add(item := Item(to.queue, op_id, slot, value, failure))
            return item
        return None

    def _courier(self, to: pb.Endpoint) -> Courier | None:
        key = (to.address, to.session)
        with self._lock:
            if key not in self._couriers and self.farewell is None:
                split_address(to.address)
                # An idle courier to an earlier session at that address, or to that task elsewhere, is of no more use.
                for old, courier in list(self._couriers.items()):
                    if courier.serves(to) and not courier.busy:
                        self._couriers.pop(old).close()
                if len(self._couriers) >= MAX_PEERS:
                    raise ResourceExhaustedError(f"a client may have a worker send to {MAX_PEERS} others")
                self._couriers[key] = Courier(
                    self.task,
                    to,
                    self._dialer,
                    self.worker.peer_traffic,
                    self.worker.budget.outflow,
                    self._say,
                    self.record,
                )
            return self._couriers.get(key)

    def _patience(self, place: pb.Delivery | pb.PutHeader, until: float) -> Callable[[], bool]:
        """A tensor for which there is no room waits while its op is not ready for it, or sends may make room."""
        queue, outflow = self.runner(place.queue).queue if place.op_id else None, self.worker.budget.outflow

        def patience() -> bool:
            early = queue is not None and queue.is_early(place.op_id, place.slot)
            wanted = self.farewell is None and (queue is None or queue.done < place.op_id)
            return wanted and time.monotonic() < until and (early or outflow.nbytes > 0)

        return patience

    def deliver(self, delivery: pb.Delivery, until: float = 0.0) -> None:
        """`until` is how long it may wait for memory."""
        queue, value, budget = self.runner(delivery.queue).queue, delivery.value, self.worker.budget
        charge = value.ByteSize() + TENSOR_OVERHEAD
        try:
            if value.HasField("failure"):
                arrival = Arrival(failure=detached(value.failure))
            else:
                budget.reserve(charge, self, patience=self._patience(delivery, until))
                budget.settle(charge)
                arrival = Arrival(decode_value(value))
                budget.hold(arrival.value)
        except (FarsideError, ValueError) as error:
            arrival = Arrival(failure=encode_failure(translate(error)))
        queue.deliver(delivery.op_id, delivery.slot, arrival)

    def allocate(self, header: pb.PutHeader, until: float, shape: tuple[int, ...], dtype: DType) -> Array:
        """A buffer for a tensor that is about to arrive."""
        budget, charge = self.worker.budget, math.prod(shape) * dtype.itemsize + TENSOR_OVERHEAD
        budget.reserve(charge, self, patience=self._patience(header, until))
        try:
            array = np.empty(shape, dtype)
            budget.ledger.add(array)
            return array
        except (MemoryError, ValueError) as error:
            raise translate(error) from None
        finally:
            budget.settle(charge)

    def expect(self, header: pb.PutHeader) -> Arrival | None:
        """The arrival that a `Put` fills, or None if nothing wants it any more."""
        if not header.ticket:
            return self.runner(header.queue).queue.expect(header.op_id, header.slot)
        with self._lock:
            if header.ticket in self._spent_tickets or self.farewell is not None:
                return None
            if header.ticket not in self._uploads and len(self._uploads) >= MAX_UPLOADS:
                raise ResourceExhaustedError(f"a client may have {MAX_UPLOADS} uploads under way")
            return self._uploads.setdefault(header.ticket, Arrival())

    def _adopt(self, adopt: pb.Adopt) -> None:
        with self._lock:
            upload = self._uploads.pop(adopt.ticket, None)
            self._spent_tickets.append(adopt.ticket)
        if adopt.op_id:
            if upload is None or not upload.complete:
                upload = Arrival(failure=encode_failure(InvalidArgumentError("an upload is missing or incomplete")))
            self.runner(adopt.queue).queue.deliver(adopt.op_id, 0, upload)

    # ---- Ending ----

    def end(self, farewell: pb.Failure) -> list[threading.Thread]:
        """Free everything. Gives the threads that are still winding down."""
        with self._lock:
            self.farewell = farewell
            self._uploads.clear()
        self.recall.possible = False
        threads = [thread for courier in self._couriers.values() for thread in courier.close()]
        for runner in self.runners.values():
            runner.queue.close()
            threads.append(runner.thread.close())
        self.ring()
        return [thread for thread in threads if thread is not None]
