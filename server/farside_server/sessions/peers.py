"""Taking one session's tensors to one other worker."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from farside.core.dtypes import Array
from farside.core.errors import FarsideError, UnavailableError
from farside.core.traffic import TrafficMeter
from farside.core.wire.codec import encode_failure, encode_value
from farside.core.wire.protocol import BATCH_BYTES, MAX_INLINE_VALUE_BYTES
from farside.transport.faults import Broken
from farside.transport.grpc.channels import Dialer
from farside.transport.route import Route
from farside.transport.transfer import Transfer
from farside_protos import worker_pb2 as pb
from farside_server.execution.background import Background
from farside_server.execution.outflow import Item, Outflow
from farside_server.sessions.schedule import Schedule


def _encoded(item: Item) -> pb.Value:
    """A value that cannot leave its device goes as a failure, and the rest of its parcel is not held up."""
    if item.value is not None:
        try:
            return encode_value(item.to_host(item.value))
        except FarsideError as error:
            item.value, item.failure = None, encode_failure(error)
    return pb.Value(failure=item.failure)


class PeerSender:
    """Small values go in parcels, on one thread. Each large one that is under way has a thread and a connection.

    What cannot be delivered is reported to the client, which can reach the receiver even if this worker cannot.
    """

    def __init__(
        self,
        sender: str,
        to: pb.Endpoint,
        dialer: Dialer,
        traffic: TrafficMeter,
        outflow: Outflow,
        report: Callable[[pb.Undelivered], None],
        record: Callable[[str, str, int, int, float, Array], None],
    ) -> None:
        self.task = to.task
        self.route = Route(dialer, to.address)
        self._sender = sender
        self._to = pb.Endpoint(task=to.task, address=to.address, session=to.session)
        self._patience = dialer.heartbeat_timeout
        self._traffic = traffic
        self._outflow = outflow
        self._report = report
        self._record = record
        self._closed = False
        self._small: Background[Item] = Background(f"farside parcels to {to.task}", self._send_parcels)
        self._lock = threading.Lock()  # guards the rest
        self._schedule = Schedule()
        self._carriers: dict[Item, Background[Item]] = {}  # of the large items that are under way
        self._spare: list[Background[Item]] = []

    @property
    def busy(self) -> bool:
        return self._small.busy or self._schedule.busy

    def serves(self, endpoint: pb.Endpoint) -> bool:
        """Whether this sender goes to the same task or address, even if in another session."""
        return endpoint.task == self._to.task or endpoint.address == self._to.address

    def add(self, item: Item) -> None:
        self._outflow.add(item)
        if item.value is not None and item.value.nbytes > MAX_INLINE_VALUE_BYTES:
            self._advance(self._schedule.add, item)
        else:
            self._hand(item, self._small)

    def close(self) -> list[threading.Thread | None]:
        with self._lock:
            self._closed = True
            threads, dropped = [self._small, *self._spare, *self._carriers.values()], self._schedule.withdraw()
        self.route.close()
        self._outflow.done(dropped)
        return [thread.close() for thread in threads]

    def _transfer(self) -> Transfer:
        def route() -> Route:
            if self._closed:
                raise UnavailableError("the session has ended")
            return self.route

        return Transfer(route, self._traffic, self._patience)

    def _send_parcels(self, items: deque[Item]) -> None:
        while items:
            parcel, taken, size = pb.Parcel(session=self._to.session, task=self._to.task), [], 0
            began = time.perf_counter()
            try:
                while items and size < BATCH_BYTES:
                    item = items.popleft()
                    taken.append(item)
                    value = _encoded(item)
                    parcel.deliveries.append(item.delivery(value))
                    size += 64 + (value.ByteSize() if item.value is None else item.value.nbytes)
                self._transfer().deliver(parcel)
                self._sent(taken, began)
            except Exception as error:
                self._give_up(taken, lambda: [items.popleft() for _ in range(len(items))], error)

    def _advance(self, event: Callable[[Item], None], item: Item) -> None:
        """Tell the schedule of something, and start what that makes due."""
        with self._lock:
            event(item)
            dropped = self._schedule.withdraw() if self._closed else []
            due = [(item, self._carrier(item)) for item in iter(self._schedule.start_next, None)]
        if dropped:
            self._outflow.done(dropped)
        for item, carrier in due:
            if not self._hand(item, carrier):
                self._advance(self._finish, item)

    def _hand(self, item: Item, carrier: Background[Item]) -> bool:
        """Says whether the carrier took it. If not, it has been given up."""
        try:
            if not carrier.add(item):
                raise UnavailableError("the session has ended")
        except (RuntimeError, UnavailableError) as error:
            self._give_up([item], self._withdraw, error)
            return False
        return True

    def _carrier(self, item: Item) -> Background[Item]:
        name = f"farside chunks to {self.task}"
        carrier = self._carriers[item] = self._spare.pop() if self._spare else Background(name, self._send_large)
        return carrier

    def _finish(self, item: Item) -> None:
        self._spare.append(self._carriers.pop(item))
        self._schedule.finish(item)

    def _withdraw(self) -> list[Item]:
        with self._lock:
            return self._schedule.withdraw()

    def _send_large(self, items: deque[Item]) -> None:
        while items:
            self._put(item := items.popleft())
            self._advance(self._finish, item)

    def _put(self, item: Item) -> None:
        began = time.perf_counter()
        try:
            assert item.value is not None
            array = item.to_host(item.value)
            spec = encode_value(array, with_data=False).spec
            header = pb.PutHeader(session=self._to.session, task=self._to.task, spec=spec)
            header.queue, header.op_id, header.slot = item.queue, item.op_id, item.slot
            self._transfer().put(header, array, lambda: self._advance(self._schedule.found_room, item))
            self._sent([item], began)
        except Exception as error:
            self._give_up([item], self._withdraw, error)

    def _sent(self, items: list[Item], began: float) -> None:
        for item in items:
            if item.value is not None:
                self._record("send", self._to.task, item.queue, item.op_id, began, item.value)
        self._outflow.done(items)

    def _give_up(self, failed: list[Item], take_waiting: Callable[[], list[Item]], error: Exception) -> None:
        route = f"{self._sender} cannot send to {self._to.task} at {self._to.address}"
        if isinstance(error, FarsideError):
            failure = encode_failure(type(error)(f"{route}: {error.message}"))
        else:
            reason = error.reason if isinstance(error, Broken) else repr(error)
            failure = encode_failure(UnavailableError(f"{route} ({reason}); workers must be able to reach each other"))
            failed += take_waiting()  # or each would wait as long again
        self._outflow.done(failed)
        for item in failed:
            value = pb.Value(failure=item.failure or failure)
            self._report(pb.Undelivered(to=self._to, delivery=item.delivery(value)))
