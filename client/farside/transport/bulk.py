"""Moving tensors beside the session stream. A transfer that breaks goes on from the last byte that arrived."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import grpc

from farside.core.addresses import split_address
from farside.core.codec import decode_failure
from farside.core.dtypes import Array
from farside.core.errors import InternalError
from farside.core.traffic import TrafficMeter
from farside.transport.channels import SERVICE, Broken, Dialer, Fault, diagnose
from farside.transport.chunks import decode_chunk, encode_chunks, write_at
from farside.transport.ring import MIN_SHARED_BYTES, Ring, locality
from farside_protos import worker_pb2 as pb

_PAUSE = 0.02
# Longer than a channel's pause between connection attempts, during which it repeats its last refusal.
_REFUSED_PATIENCE = 1.5


class TransferChannel:
    def __init__(self, dialer: Dialer, address: str) -> None:
        self.address = address
        self.metadata = dialer.metadata
        self._channel = dialer.channel(address)
        self._ring: Ring | None = None
        self.put: Any = self._channel.stream_stream(f"/{SERVICE}/Put")
        self.get: Any = self._channel.stream_stream(f"/{SERVICE}/Get")
        self.deliver: Any = self._channel.unary_unary(f"/{SERVICE}/Deliver")

    def locality(self, nbytes: int) -> bytes:
        return locality(split_address(self.address)[1]) if nbytes >= MIN_SHARED_BYTES else b""

    def attach(self, offer: pb.Ring) -> Ring | None:
        """The last ring stays mapped, since the worker will most likely offer it again."""
        ring = self._ring
        if offer.nonce and (ring is None or ring.offer.nonce != offer.nonce):
            ring = self._ring = Ring.attach(offer)
        return ring if offer.nonce else None

    def close(self) -> None:
        self._channel.close()
        self._ring = None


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

    @property
    def furthest(self) -> int:
        return max(self.moved, self.sent)

    def cancel(self) -> None:
        self._cancelled = True
        call, self._call = self._call, None
        if call is not None:
            call.cancel()

    def deliver(self, parcel: pb.Parcel) -> None:
        data = parcel.SerializeToString()

        def attempt(channel: TransferChannel) -> None:
            self._traffic.sent(len(data))
            self._receipt(channel.deliver(data, metadata=channel.metadata))

        self._persist(attempt)

    def put(self, header: pb.PutHeader, array: Array) -> None:
        source = [array]  # emptied at the end, since gRPC may keep the iterator for a while
        nbytes = array.nbytes

        def attempt(channel: TransferChannel) -> None:
            receipts: SimpleQueue[pb.Receipt | None] = SimpleQueue()
            header.locality = channel.locality(nbytes)
            try:
                for data in self._begin(channel.put, self._chunks(header, source, receipts, channel), channel):
                    receipts.put(self._receipt(data))
            finally:
                receipts.put(None)
            if self.moved < nbytes:
                raise Broken(Fault.OTHER, "the transfer ended early")

        try:
            self._persist(attempt)
        finally:
            source.clear()

    def _chunks(
        self,
        header: pb.PutHeader,
        source: list[Array],
        receipts: SimpleQueue[pb.Receipt | None],
        channel: TransferChannel,
    ) -> Iterator[bytes]:
        yield pb.Chunk(header=header).SerializeToString()
        first = receipts.get()
        if first is None:
            return
        for array in source[:]:
            self.sent = first.held
            if ring := channel.attach(first.ring):
                for notice in ring.fill(array, first.held, lambda: receipts.get() is not None):
                    self._count(notice.filled.size)
                    yield notice.SerializeToString()
            else:
                for chunk in encode_chunks(array, first.held):
                    self._count(len(chunk))
                    yield chunk

    def _count(self, nbytes: int) -> None:
        self._traffic.sent(nbytes)
        self.sent += nbytes

    def get(self, request: pb.GetRequest, array: Array) -> Array:
        def attempt(channel: TransferChannel) -> None:
            request.offset, request.locality = self.moved, channel.locality(array.nbytes)
            requests: SimpleQueue[bytes | None] = SimpleQueue()
            requests.put(request.SerializeToString())
            ring = None
            try:
                for message in self._begin(channel.get, iter(requests.get, None), channel):
                    chunk = decode_chunk(message)
                    if not isinstance(chunk, pb.Chunk):
                        self._store(array, *chunk)
                    elif ring is not None and chunk.HasField("filled"):
                        self._store(array, chunk.filled.offset, ring.view(chunk.filled))
                        requests.put(b"")
                    elif chunk.HasField("ring"):
                        ring = channel.attach(chunk.ring)
                        requests.put(pb.GetRequest(shared=ring is not None).SerializeToString())
                    else:
                        raise decode_failure(chunk.refusal)
            finally:
                requests.put(None)
            if self.moved < array.nbytes:
                raise Broken(Fault.OTHER, "the transfer ended early")

        self._persist(attempt)
        return array

    def _store(self, array: Array, offset: int, data: memoryview) -> None:
        if offset != self.moved or offset + len(data) > array.nbytes:
            raise InternalError(f"the worker sent bytes at offset {offset}, not {self.moved}")
        write_at(array, offset, data)
        self._traffic.received(len(data))
        self.moved += len(data)

    def _begin(self, method: Any, request: Any, channel: TransferChannel) -> Any:
        call = self._call = method(request, metadata=channel.metadata)
        if self._cancelled:
            call.cancel()
        return call

    def _receipt(self, data: bytes) -> pb.Receipt:
        receipt = pb.Receipt.FromString(data)
        if receipt.HasField("refusal"):
            raise decode_failure(receipt.refusal)
        self.moved = max(self.moved, receipt.held)
        return receipt

    def _persist(self, attempt: Callable[[TransferChannel], None]) -> None:
        furthest, stalled_since = -1, 0.0
        while True:
            channel, crowded = self._open_channel(), False
            try:
                return attempt(channel)
            except Broken as error:
                broken = Broken(error.fault, error.reason)
            except grpc.RpcError as error:
                verdict = diagnose(error)
                if not isinstance(verdict, Broken):
                    raise verdict from None
                broken = verdict
                crowded = error.code() is grpc.StatusCode.ABORTED  # the worker is alive, and has its fill of transfers
            except ValueError as error:
                if type(error) is not ValueError:
                    raise
                broken = Broken(Fault.OTHER, "the connection was closed")
            finally:
                call, self._call = self._call, None
                if call is not None:
                    call.cancel()
            now = time.monotonic()
            if crowded or self.furthest > furthest:
                furthest, stalled_since = max(furthest, self.furthest), now
                if broken.fault is Fault.SILENT:  # it has been patient already, so one more try is enough
                    stalled_since -= self._patience * 0.75
            patience = min(self._patience, _REFUSED_PATIENCE) if broken.fault is Fault.REFUSED else self._patience
            if self._cancelled or now - stalled_since >= patience:
                raise broken
            time.sleep(_PAUSE)
