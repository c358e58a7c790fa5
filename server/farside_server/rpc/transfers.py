"""The worker's side of `Deliver`, `Put` and `Get`, on any transport."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError, translate
from farside.core.wire.codec import decode_layout, encode_failure
from farside.core.wire.protocol import ROOM_SECONDS
from farside.ops.environment import Resource
from farside.transport.grpc.chunks import decode_chunk
from farside.transport.local.ring import Loan, Passage
from farside.transport.pipes import Call, Sink
from farside_protos import worker_pb2 as pb
from farside_server.rpc.transports import Transports
from farside_server.sessions.worker import Worker


def _refusal(error: Exception) -> pb.Failure:
    return encode_failure(InvalidArgumentError(str(error)) if isinstance(error, DecodeError) else translate(error))


def _enter(loan: Loan, call: Call) -> Passage | None:
    """The worker's end of a ring that the caller has taken. The end of the call ends it too."""
    if passage := loan.accept():
        call.when_over(passage.line.stop)
    return passage


class Transfers:
    def __init__(self, worker: Worker, transports: Transports) -> None:
        self._worker = worker
        self._transports = transports
        self._traffic = worker.served_traffic

    def _receive(self, call: Call) -> bytes:
        data = call.receive() or b""
        self._traffic.received(len(data))
        return data

    def _send(self, call: Call, message: pb.Receipt | pb.Chunk) -> None:
        data = message.SerializeToString()
        self._traffic.sent(len(data))
        call.send(data)

    def deliver(self, data: bytes) -> bytes:
        """Take in a parcel, and give its receipt."""
        self._traffic.received(len(data))
        try:
            parcel = pb.Parcel.FromString(data)
            session = self._worker.session(parcel.session, parcel.task)
            until = time.monotonic() + ROOM_SECONDS
            for delivery in parcel.deliveries:
                session.arrivals.deliver(delivery, until)
        except (FarsideError, DecodeError) as error:
            return pb.Receipt(refusal=_refusal(error)).SerializeToString()
        return b""

    def put(self, call: Call) -> None:
        try:
            self._put(call)
        except (FarsideError, DecodeError) as error:
            self._send(call, pb.Receipt(refusal=_refusal(error)))

    def _put(self, call: Call) -> None:
        first = pb.Chunk.FromString(self._receive(call))
        if not first.HasField("header"):
            raise InvalidArgumentError("a transfer starts with a header")
        header = first.header
        session = self._worker.session(header.session, header.task)
        nbytes = decode_layout(header.spec)[2]
        if nbytes >> 63:
            raise InvalidArgumentError("the tensor is too large to exist")
        wake = bool if header.ticket else session.runners.queue(header.queue).wake
        if arrival := session.arrivals.expect(header):
            allocate = functools.partial(session.arrivals.allocate, header, time.monotonic() + ROOM_SECONDS)
            with arrival.filling(header.spec, call.stop, allocate) as sink:
                if sink is not None and not sink.full:
                    self._fill(call, header, sink, wake)
            if not arrival.complete:
                return
        wake()
        self._send(call, pb.Receipt(held=nbytes))

    def _fill(self, call: Call, header: pb.PutHeader, sink: Sink, wake: Callable[[], object]) -> None:
        def count(nbytes: int) -> None:
            self._traffic.received(nbytes)
            wake()  # an op may work on the part that is here

        with self._transports.lend_ring(header.locality, lambda: sink.full) as loan:
            self._send(call, pb.Receipt(held=sink.held, ring=loan.offer if loan else None))
            answer = decode_chunk(call.peek() or b"") if loan else None
            if not (loan and isinstance(answer, pb.Chunk) and answer.shared):
                call.receive_tensor(sink, count)
            elif passage := _enter(loan, call):
                passage.receive_tensor(sink, count)

    def get(self, call: Call) -> None:
        try:
            return self._get(call)
        except (FarsideError, DecodeError) as error:
            refusal = _refusal(error)
        self._send(call, pb.Chunk(refusal=refusal))  # once the error's frames have let go of the tensor

    def _get(self, call: Call) -> None:
        request = pb.GetRequest.FromString(self._receive(call))
        session = self._worker.session(request.session)
        with contextlib.suppress(IndexError):
            session.announced.popleft()
        array = session.runners.queue(request.queue).store.get(request.tensor)
        if array is None or isinstance(array, Resource):
            raise InvalidArgumentError(f"there is no tensor with id {request.tensor}")
        self._worker.budget.hold(array)  # a client that gives up may release it before this call has ended
        array = self._worker.budget.to_host(array, session.id)  # now, while a failure can still be told
        passage, declined = None, False
        with self._transports.lend_ring(request.locality, lambda: not passage.unread if passage else declined) as loan:
            if loan is not None:
                self._send(call, pb.Chunk(ring=loan.offer))
                if (answer := call.receive()) is None:
                    return
                if pb.GetRequest.FromString(answer).shared:
                    if passage := _enter(loan, call):
                        passage.send_tensor(array, request.offset, self._traffic.sent)
                    return
                declined = True
        call.send_tensor(array, request.offset, self._traffic.sent)
