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


class PeerSender:
    """Small values go in parcels and large ones in chunks, each kind on its own thread and connection.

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
        self._sender = sender
        self._to = pb.Endpoint(task=to.task, address=to.address, session=to.session)
        self._dialer = dialer
        self._traffic = traffic
        self._outflow = outflow
        self._report = report
        self._record = record
        self._lock = threading.Lock()
        self._routes: dict[bool, Route] = {}
        self._closed = False
        self._small: Background[Item] = Background(f"farside parcels to {to.task}", self._send_parcels)
        self._large: Background[Item] = Background(f"farside chunks to {to.task}", self._send_large)

    @property
    def busy(self) -> bool:
        return self._small.busy or self._large.busy

    def serves(self, endpoint: pb.Endpoint) -> bool:
        """Whether this sender goes to the same task or address, even if in another session."""
        return endpoint.task == self._to.task or endpoint.address == self._to.address

    def add(self, item: Item) -> None:
        large = item.value is not None and item.value.nbytes > MAX_INLINE_VALUE_BYTES
        self._outflow.add(item)
        if not (self._large if large else self._small).add(item):
            self._outflow.done([item])

    def close(self) -> list[threading.Thread | None]:
        with self._lock:
            self._closed = True
        for route in self._routes.values():
            route.close()
        return [self._small.close(), self._large.close()]

    def _transfer(self, large: bool) -> Transfer:
        def open_route() -> Route:
            with self._lock:
                if self._closed:
                    raise UnavailableError("the session has ended")
                if large not in self._routes:
                    self._routes[large] = Route(self._dialer, self._to.address)
                return self._routes[large]

        return Transfer(open_route, self._traffic, self._dialer.heartbeat_timeout)

    def _send_parcels(self, items: deque[Item]) -> None:
        while items:
            parcel, taken, size = pb.Parcel(session=self._to.session, task=self._to.task), [], 0
            began = time.perf_counter()
            try:
                while items and size < BATCH_BYTES:
                    item = items.popleft()
                    taken.append(item)
                    value = pb.Value(failure=item.failure) if item.value is None else encode_value(item.value)
                    parcel.deliveries.append(item.delivery(value))
                    size += 64 + (value.ByteSize() if item.value is None else item.value.nbytes)
                self._transfer(False).deliver(parcel)
                self._sent(taken, began)
            except Exception as error:
                self._give_up(taken, items, error)

    def _send_large(self, items: deque[Item]) -> None:
        while items:
            item, began = items.popleft(), time.perf_counter()
            try:
                assert item.value is not None
                spec = encode_value(item.value, with_data=False).spec
                header = pb.PutHeader(session=self._to.session, task=self._to.task, spec=spec)
                header.queue, header.op_id, header.slot = item.queue, item.op_id, item.slot
                self._transfer(True).put(header, item.value)
                self._sent([item], began)
            except Exception as error:
                self._give_up([item], items, error)

    def _sent(self, items: list[Item], began: float) -> None:
        for item in items:
            if item.value is not None:
                self._record("send", self._to.task, item.queue, item.op_id, began, item.value)
        self._outflow.done(items)

    def _give_up(self, failed: list[Item], waiting: deque[Item], error: Exception) -> None:
        route = f"{self._sender} cannot send to {self._to.task} at {self._to.address}"
        if isinstance(error, FarsideError):
            failure = encode_failure(type(error)(f"{route}: {error.message}"))
        else:
            reason = error.reason if isinstance(error, Broken) else repr(error)
            failure = encode_failure(UnavailableError(f"{route} ({reason}); workers must be able to reach each other"))
            failed += [waiting.popleft() for _ in range(len(waiting))]  # or each would wait as long again
        self._outflow.done(failed)
        for item in failed:
            value = pb.Value(failure=item.failure or failure)
            self._report(pb.Undelivered(to=self._to, delivery=item.delivery(value)))
