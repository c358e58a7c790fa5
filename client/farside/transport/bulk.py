"""Moving tensors beside the session stream. A transfer that breaks goes on from the last byte that arrived."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from farside.core.codec import decode_failure
from farside.core.dtypes import Array
from farside.core.errors import InternalError
from farside.core.traffic import TrafficMeter
from farside.transport.channels import SERVICE, Broken, Dialer, Fault, diagnose
from farside.transport.chunks import decode_chunk, encode_chunks, flat_bytes
from farside_protos import worker_pb2 as pb

_PAUSE = 0.02
# Longer than a channel's pause between connection attempts, during which it repeats its last refusal.
_REFUSED_PATIENCE = 1.5


class TransferChannel:
    def __init__(self, dialer: Dialer, address: str) -> None:
        self.address = address
        self.metadata = dialer.metadata
        self._channel = dialer.channel(address)
        self.put: Any = self._channel.stream_stream(f"/{SERVICE}/Put")
        self.get: Any = self._channel.unary_stream(f"/{SERVICE}/Get")
        self.deliver: Any = self._channel.unary_unary(f"/{SERVICE}/Deliver")

    def close(self) -> None:
        self._channel.close()


class Transfer:
    """One transfer, tried again until it has made no progress for `patience` seconds.

    Each method blocks, and raises `Broken` when it gives up or the error with which the worker refused.
    """

    def __init__(self, open_channel: Callable[[], TransferChannel], traffic: TrafficMeter, patience: float) -> None:
        self._open_channel = open_channel
        self._traffic = traffic
        self._patience = patience
        self._call: Any = None
        self._cancelled = False
        self.moved = 0  # bytes known to have arrived
        self.sent = 0  # roughly, the bytes of a `put` that have left

    def cancel(self) -> None:
        self._cancelled = True
        call, self._call = self._call, None
        if call is not None:
            call.cancel()

    def deliver(self, parcel: pb.Parcel) -> None:
        data = parcel.SerializeToString()

        def attempt(channel: TransferChannel) -> None:
            self._traffic.sent(len(data))
            self._held(channel.deliver(data, metadata=channel.metadata))

        self._persist(attempt)

    def put(self, header: pb.PutHeader, array: Array) -> None:
        source = [array]  # emptied at the end, since gRPC may keep the iterator for a while

        def attempt(channel: TransferChannel) -> None:
            start: SimpleQueue[int] = SimpleQueue()

            def chunks() -> Iterator[bytes]:
                yield pb.Chunk(header=header).SerializeToString()
                offset = start.get()
                for whole in source[:]:
                    for chunk in encode_chunks(whole, offset):
                        self._traffic.sent(len(chunk))
                        yield chunk
                        self.sent = offset = offset + len(chunk)

            try:
                for receipt in self._begin(channel.put, chunks(), channel):
                    start.put(self._held(receipt))
            finally:
                start.put(nbytes)
            if self.moved < nbytes:
                raise Broken(Fault.OTHER, "the transfer ended early")

        nbytes = array.nbytes
        try:
            self._persist(attempt)
        finally:
            source.clear()

    def get(self, request: pb.GetRequest, array: Array) -> None:
        def attempt(channel: TransferChannel) -> None:
            target = flat_bytes(array)
            request.offset = self.moved
            for message in self._begin(channel.get, request.SerializeToString(), channel):
                self._traffic.received(len(message))
                chunk = decode_chunk(message)
                if isinstance(chunk, pb.Chunk):
                    raise decode_failure(chunk.refusal)
                offset, data = chunk
                if offset != self.moved or offset + len(data) > len(target):
                    raise InternalError(f"the worker sent bytes at offset {offset}, not {self.moved}")
                target[offset : offset + len(data)] = data
                self._advance(offset + len(data))
            if self.moved < len(target):
                raise Broken(Fault.OTHER, "the transfer ended early")

        self._persist(attempt)

    def _begin(self, method: Any, request: Any, channel: TransferChannel) -> Any:
        call = self._call = method(request, metadata=channel.metadata)
        if self._cancelled:
            call.cancel()
        return call

    def _held(self, data: bytes) -> int:
        receipt = pb.Receipt.FromString(data)
        if receipt.HasField("refusal"):
            raise decode_failure(receipt.refusal)
        self._advance(receipt.held)
        return receipt.held

    def _advance(self, moved: int) -> None:
        self.moved = max(self.moved, moved)

    def _persist(self, attempt: Callable[[TransferChannel], None]) -> None:
        stalled_at, stalled_since = -1, 0.0
        while True:
            channel, began = self._open_channel(), time.monotonic()
            try:
                return attempt(channel)
            except Broken as error:
                broken = Broken(error.fault, error.reason)
            except grpc.RpcError as error:
                verdict = diagnose(error)
                if not isinstance(verdict, Broken):
                    raise verdict from None
                broken = verdict
                if error.code() is grpc.StatusCode.ABORTED:  # the worker is alive, and has its fill of transfers
                    stalled_at, began = -1, time.monotonic()
            except ValueError as error:
                if type(error) is not ValueError:
                    raise
                broken = Broken(Fault.OTHER, "the connection was closed")
            finally:
                call, self._call = self._call, None
                if call is not None:
                    call.cancel()
            now = time.monotonic()
            if stalled_at != self.moved:
                stalled_at, stalled_since = self.moved, now
                if not self.moved:
                    stalled_since = began
            patience = min(self._patience, _REFUSED_PATIENCE) if broken.fault is Fault.REFUSED else self._patience
            if self._cancelled or now - stalled_since >= patience:
                raise broken
            time.sleep(_PAUSE)
