"""The worker's side of `Deliver`, `Put` and `Get`, as functions from bytes to bytes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from farside.core.codec import decode_layout, encode_failure
from farside.core.errors import FarsideError, InvalidArgumentError, translate
from farside.ops.environment import Resource
from farside.transport.chunks import decode_chunk, encode_chunks
from farside_protos import worker_pb2 as pb
from farside_server.worker import Worker


def _refusal(error: Exception) -> pb.Failure:
    return encode_failure(InvalidArgumentError(str(error)) if isinstance(error, DecodeError) else translate(error))


def deliver(worker: Worker, data: bytes) -> bytes:
    try:
        parcel = pb.Parcel.FromString(data)
        session = worker.session(parcel.session)
        for delivery in parcel.deliveries:
            session.deliver(delivery)
    except (FarsideError, DecodeError) as error:
        return pb.Receipt(refusal=_refusal(error)).SerializeToString()
    return b""


def put(worker: Worker, messages: Iterator[bytes]) -> Iterator[bytes]:
    try:
        for receipt in _fill(worker, messages):
            yield receipt.SerializeToString()
    except (FarsideError, DecodeError) as error:
        yield pb.Receipt(refusal=_refusal(error)).SerializeToString()


def _fill(worker: Worker, messages: Iterator[bytes]) -> Iterator[pb.Receipt]:
    first = decode_chunk(next(messages, b""))
    if not isinstance(first, pb.Chunk) or not first.HasField("header"):
        raise InvalidArgumentError("a transfer starts with a header")
    header, writer = first.header, object()
    session = worker.session(header.session)
    nbytes = decode_layout(header.spec)[2]
    if nbytes >> 63:
        raise InvalidArgumentError("the tensor is too large to exist")
    arrival = session.expect(header)
    held = nbytes if arrival is None else arrival.open(header.spec, writer, worker.budget, session)
    if arrival is not None and held < nbytes:
        with worker.rings.lend(header.locality, lambda: held == nbytes) as ring:
            yield pb.Receipt(held=held, ring=ring.offer if ring else None)
            while held < nbytes:
                chunk = decode_chunk(next(messages, b""))
                if not isinstance(chunk, pb.Chunk):
                    written = arrival.write(writer, *chunk)
                elif ring is not None and chunk.HasField("filled"):
                    written = arrival.write(writer, chunk.filled.offset, ring.view(chunk.filled))
                    worker.served_traffic.received(chunk.filled.size)
                else:
                    written = None
                if written is None:
                    return  # the sender stopped short, or has resumed in another call
                held = written
                if isinstance(chunk, pb.Chunk) and held < nbytes:
                    yield pb.Receipt(held=held)
    if not header.ticket:
        session.runner(header.queue).queue.wake()
    yield pb.Receipt(held=held)


def get(worker: Worker, messages: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from _pour(worker, messages)
    except (FarsideError, DecodeError) as error:
        yield pb.Chunk(refusal=_refusal(error)).SerializeToString()


def _pour(worker: Worker, messages: Iterator[bytes]) -> Iterator[bytes]:
    request = pb.GetRequest.FromString(next(messages, b""))
    session = worker.session(request.session)
    with contextlib.suppress(IndexError):
        session.announced.popleft()
    array = session.runner(request.queue).queue.store.get(request.tensor)
    if array is None or isinstance(array, Resource):
        raise InvalidArgumentError(f"there is no tensor with id {request.tensor}")
    unread = 0  # slots that the caller has not said that it is done with

    def await_slot() -> bool:
        nonlocal unread
        freed = next(messages, None) is not None
        unread -= freed
        return freed

    with worker.rings.lend(request.locality, lambda: unread == 0) as ring:
        if ring is not None:
            yield pb.Chunk(ring=ring.offer).SerializeToString()
            if pb.GetRequest.FromString(next(messages, b"")).shared:
                for notice in ring.fill(array, request.offset, await_slot):
                    unread += 1
                    worker.served_traffic.sent(notice.filled.size)
                    yield notice.SerializeToString()
                while unread and await_slot():
                    pass
                return
    yield from encode_chunks(array, request.offset)
