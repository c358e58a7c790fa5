"""The worker's side of `Deliver`, `Put` and `Get`, as functions from bytes to bytes."""

from __future__ import annotations

import time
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
        for held in _fill(worker, messages):
            yield pb.Receipt(held=held).SerializeToString()
    except (FarsideError, DecodeError) as error:
        yield pb.Receipt(refusal=_refusal(error)).SerializeToString()


def _fill(worker: Worker, messages: Iterator[bytes]) -> Iterator[int]:
    first = decode_chunk(next(messages, b""))
    if not isinstance(first, pb.Chunk) or not first.HasField("header"):
        raise InvalidArgumentError("a transfer starts with a header")
    header, writer, began = first.header, object(), time.perf_counter()
    session = worker.session(header.session)
    nbytes = decode_layout(header.spec)[2]
    if nbytes >> 63:
        raise InvalidArgumentError("the tensor is too large to exist")
    arrival = session.expect(header)
    held = nbytes if arrival is None else arrival.open(header.spec, writer, worker.budget, session)
    if arrival is not None and held < nbytes:
        yield held
        while held < nbytes:
            chunk = decode_chunk(next(messages, b""))
            if isinstance(chunk, pb.Chunk):
                return  # the sender stopped short, and may resume
            written = arrival.write(writer, *chunk)
            if written is None:
                return
            held = written
    if not header.ticket:
        session.runner(header.queue).queue.wake()
    elif arrival is not None and arrival.value is not None:
        session.record("upload", "", 0, 0, began, arrival.value)
    yield held


def get(worker: Worker, data: bytes) -> Iterator[bytes]:
    try:
        request = pb.GetRequest.FromString(data)
        session, began = worker.session(request.session), time.perf_counter()
        array = session.runner(request.queue).queue.store.get(request.tensor)
        if array is None or isinstance(array, Resource):
            raise InvalidArgumentError(f"there is no tensor with id {request.tensor}")
    except (FarsideError, DecodeError) as error:
        yield pb.Chunk(refusal=_refusal(error)).SerializeToString()
    else:
        yield from encode_chunks(array, request.offset)
        session.record("download", "", request.queue, request.tensor, began, array)
