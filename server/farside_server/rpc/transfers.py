"""The worker's side of `Deliver`, `Put` and `Get`, as functions from bytes to bytes."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError, translate
from farside.core.wire.codec import decode_layout, encode_failure
from farside.ops.environment import Resource
from farside.transport.chunks import decode_chunk, encode_chunks
from farside_protos import worker_pb2 as pb
from farside_server.sessions.worker import Worker

WhenOver: TypeAlias = Callable[[Callable[[], None]], None]  # has a function called when the gRPC call ends
# How long a tensor waits for memory. Its sender's later tensors wait behind it, and the op that would make room may
# need one of those, so this is what breaks such a deadlock.
_ROOM_SECONDS = 10.0


def _refusal(error: Exception) -> pb.Failure:
    return encode_failure(InvalidArgumentError(str(error)) if isinstance(error, DecodeError) else translate(error))


def deliver(worker: Worker, data: bytes) -> bytes:
    try:
        parcel = pb.Parcel.FromString(data)
        session = worker.session(parcel.session, parcel.task)
        until = time.monotonic() + _ROOM_SECONDS
        for delivery in parcel.deliveries:
            session.deliver(delivery, until)
    except (FarsideError, DecodeError) as error:
        return pb.Receipt(refusal=_refusal(error)).SerializeToString()
    return b""


def put(worker: Worker, messages: Iterator[bytes], when_over: WhenOver) -> Iterator[bytes]:
    try:
        for receipt in _fill(worker, messages, when_over):
            yield receipt.SerializeToString()
    except (FarsideError, DecodeError) as error:
        yield pb.Receipt(refusal=_refusal(error)).SerializeToString()


def _fill(worker: Worker, messages: Iterator[bytes], when_over: WhenOver) -> Iterator[pb.Receipt]:
    first = decode_chunk(next(messages, b""))
    if not isinstance(first, pb.Chunk) or not first.HasField("header"):
        raise InvalidArgumentError("a transfer starts with a header")
    header, writer = first.header, object()
    session = worker.session(header.session, header.task)
    nbytes = decode_layout(header.spec)[2]
    if nbytes >> 63:
        raise InvalidArgumentError("the tensor is too large to exist")
    arrival = session.expect(header)
    allocate = functools.partial(session.allocate, header, time.monotonic() + _ROOM_SECONDS)
    held = nbytes if arrival is None else arrival.open(header.spec, writer, allocate)

    def store(offset: int, data: memoryview) -> bool:
        nonlocal held
        written = arrival.write(writer, offset, data) if arrival else None  # None if resumed in another call
        held = held if written is None else written
        return written is not None and held < nbytes

    def store_shared(offset: int, data: memoryview) -> bool:
        worker.served_traffic.received(len(data))
        return store(offset, data)

    if held < nbytes:
        with worker.rings.lend(header.locality, lambda: held == nbytes) as loan:
            yield pb.Receipt(held=held, ring=loan.offer if loan else None)
            chunk = decode_chunk(next(messages, b""))
            while not isinstance(chunk, pb.Chunk) and store(*chunk):
                chunk = decode_chunk(next(messages, b""))
            if loan and isinstance(chunk, pb.Chunk) and chunk.shared and (passage := loan.accept()):
                when_over(passage.line.stop)
                passage.receive(store_shared)
        if held < nbytes:
            return
    if not header.ticket:
        session.runner(header.queue).queue.wake()
    yield pb.Receipt(held=held)


def get(worker: Worker, messages: Iterator[bytes], when_over: WhenOver) -> Iterator[bytes]:
    try:
        yield from _pour(worker, messages, when_over)
    except (FarsideError, DecodeError) as error:
        yield pb.Chunk(refusal=_refusal(error)).SerializeToString()


def _pour(worker: Worker, messages: Iterator[bytes], when_over: WhenOver) -> Iterator[bytes]:
    request = pb.GetRequest.FromString(next(messages, b""))
    session = worker.session(request.session)
    with contextlib.suppress(IndexError):
        session.announced.popleft()
    array = session.runner(request.queue).queue.store.get(request.tensor)
    if array is None or isinstance(array, Resource):
        raise InvalidArgumentError(f"there is no tensor with id {request.tensor}")
    worker.budget.hold(array)  # a client that gives up may release it before this call has ended
    passage = None
    with worker.rings.lend(request.locality, lambda: passage is None or not passage.unread) as loan:
        if loan is not None:
            yield pb.Chunk(ring=loan.offer).SerializeToString()
            if pb.GetRequest.FromString(next(messages, b"")).shared:
                if passage := loan.accept():
                    when_over(passage.line.stop)
                    passage.send(array, request.offset, worker.served_traffic.sent)
                return
    yield from encode_chunks(array, request.offset)
