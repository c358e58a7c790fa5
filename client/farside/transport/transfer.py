"""Moving tensors beside the session stream. A transfer that breaks goes on from the last byte that arrived."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from farside.core.dtypes import Array
from farside.core.traffic import TrafficMeter
from farside.core.wire.codec import decode_failure
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.chunks import decode_chunk
from farside.transport.local.ring import Passage
from farside.transport.pipes import BulkPipe, Call, Sink
from farside.transport.route import Route
from farside_protos import worker_pb2 as pb

_log = logging.getLogger("farside.transfer")
_PAUSE = 0.02
# Longer than a channel's pause between connection attempts, during which it repeats its last refusal.
_REFUSED_PATIENCE = 1.5


class Transfer:
    """One transfer, tried again until it has made no progress for `patience` seconds.

    Each method blocks, and raises `Broken` when it gives up or the error with which the worker refused.
    """

    def __init__(self, route: Callable[[], Route], traffic: TrafficMeter, patience: float) -> None:
        self._route = route
        self._traffic = traffic
        self._patience = patience
        self._call: Call | None = None
        self._cancelled = False
        self._path = ""
        self.moved = 0  # bytes known to have arrived
        self.sent = 0  # roughly, the bytes of a `put` that have left

    @property
    def furthest(self) -> int:
        return max(self.moved, self.sent)

    def cancel(self) -> None:
        self._cancelled = True
        if (call := self._call) is not None:
            call.stop()

    def deliver(self, parcel: pb.Parcel) -> None:
        data = parcel.SerializeToString()

        def attempt(route: Route) -> None:
            self._traffic.sent(len(data))
            self._receipt(route.deliver(data))

        self._persist(attempt)

    def put(self, header: pb.PutHeader, array: Array, on_room: Callable[[], object] = bool) -> None:
        """`on_room` is called once or more, when the worker has made room for the tensor."""

        def attempt(route: Route) -> None:
            with self._calling(route, "Put", array.nbytes) as call:
                header.locality = route.locality(call, array.nbytes)
                call.send(pb.Chunk(header=header).SerializeToString())
                receipt = self._receipt(call.receive())
                on_room()
                if receipt.held < array.nbytes:
                    self.sent = receipt.held
                    with self._bulk(call, receipt.ring) as pipe:
                        if pipe is not call:
                            call.send(pb.Chunk(shared=True).SerializeToString())
                        pipe.send_tensor(array, receipt.held, self._count_sent)
                    self._receipt(call.receive())
                self._check_moved(array.nbytes)

        self._persist(attempt, array.nbytes)

    def get(self, request: pb.GetRequest, array: Array) -> Array:
        sink = Sink(array)

        def attempt(route: Route) -> None:
            with self._calling(route, "Get", array.nbytes) as call:
                request.offset, request.locality = sink.held, route.locality(call, array.nbytes)
                call.send(request.SerializeToString())
                offer = _take_offer(call) if request.locality else pb.Ring()
                with self._bulk(call, offer) as pipe:
                    if offer.nonce:
                        call.send(pb.GetRequest(shared=pipe is not call).SerializeToString())
                    pipe.receive_tensor(sink, self._count_received)
                if not sink.full:
                    call.receive()  # which says why
                self._check_moved(array.nbytes)

        self._persist(attempt, array.nbytes)
        return array

    def _count_sent(self, nbytes: int) -> None:
        self._traffic.sent(nbytes)
        self.sent += nbytes

    def _count_received(self, nbytes: int) -> None:
        self._traffic.received(nbytes)
        self.moved += nbytes

    @contextlib.contextmanager
    def _calling(self, route: Route, method: str, nbytes: int) -> Iterator[Call]:
        with route.call(method, nbytes) as call:
            try:
                self._call, self._path = call, call.name
                if self._cancelled:
                    call.stop()
                yield call
            finally:
                self._call = None

    @contextlib.contextmanager
    def _bulk(self, call: Call, offer: pb.Ring) -> Iterator[BulkPipe]:
        """The pipe for the bytes: the ring that the worker has offered, if it can be had, or else the call itself."""
        if (passage := Passage.enter(offer) if offer.nonce else None) is None:
            yield call
            return
        self._path = passage.name
        with contextlib.closing(passage.line):
            call.when_over(passage.line.stop)
            yield passage

    def _receipt(self, data: bytes | None) -> pb.Receipt:
        if data is None:
            raise Broken(Fault.OTHER, "the transfer ended early")
        receipt = pb.Receipt.FromString(data)
        if receipt.HasField("refusal"):
            raise decode_failure(receipt.refusal)
        self.moved = max(self.moved, receipt.held)
        return receipt

    def _check_moved(self, nbytes: int) -> None:
        if self.moved < nbytes:
            raise Broken(Fault.OTHER, "the transfer ended early")

    def _persist(self, attempt: Callable[[Route], None], nbytes: int = 0) -> None:
        moved, sent, stalled_since = -1, -1, 0.0
        while True:
            route = self._route()
            try:
                attempt(route)
                if nbytes:
                    _log.debug("moved %d bytes with %s, through %s", nbytes, route.address, self._path)
                return
            except Broken as error:
                broken = Broken(error.fault, error.reason)
            if broken.fault is Fault.DETOUR and not self._cancelled:
                continue
            now, onward = time.monotonic(), self.moved > max(0, moved) or self.sent > max(0, sent)
            # Each counts by itself, since what one try left in buffers may be more than the next few deliver.
            if broken.fault is Fault.CROWDED or self.moved > moved or self.sent > sent:
                moved, sent, stalled_since = self.moved, max(sent, self.sent), now
                if broken.fault is Fault.SILENT:  # it has been patient already, so one more try is enough
                    stalled_since -= self._patience * 0.75
            patience = min(self._patience, _REFUSED_PATIENCE) if broken.fault is Fault.REFUSED else self._patience
            if self._cancelled or now - stalled_since >= patience:
                raise Broken(broken.fault, broken.reason)  # not a local's, whose cycle would keep the tensor alive
            if not onward:
                time.sleep(_PAUSE)


def _take_offer(call: Call) -> pb.Ring:
    """The ring with which a worker begins its answer to a `Get`, or an empty one if it does not."""
    first = decode_chunk(call.peek() or b"")
    if isinstance(first, pb.Chunk) and first.HasField("ring"):
        call.receive()
        return first.ring
    return pb.Ring()
