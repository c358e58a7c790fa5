"""Moving tensors beside the session stream. A transfer that breaks goes on from the last byte that arrived."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from queue import SimpleQueue
from typing import Any

import grpc

from farside.core.addresses import split_address
from farside.core.dtypes import Array
from farside.core.errors import InternalError
from farside.core.traffic import TrafficMeter
from farside.core.wire.codec import decode_failure
from farside.transport.channels import SERVICE, Dialer, diagnose
from farside.transport.chunks import decode_chunk, encode_chunks, write_at
from farside.transport.faults import Broken, Fault
from farside.transport.locality import locality
from farside.transport.ring import MIN_SHARED_BYTES, Passage
from farside_protos import worker_pb2 as pb

_log = logging.getLogger("farside.transfer")
_PAUSE = 0.02
# Longer than a channel's pause between connection attempts, during which it repeats its last refusal.
_REFUSED_PATIENCE = 1.5


class TransferChannel:
    def __init__(self, dialer: Dialer, address: str) -> None:
        self.address = address
        self._metadata = dialer.metadata
        self._channel = dialer.channel(address)
        self.put: Any = self._channel.stream_stream(f"/{SERVICE}/Put")
        self.get: Any = self._channel.stream_stream(f"/{SERVICE}/Get")
        self.deliver: Any = self._channel.unary_unary(f"/{SERVICE}/Deliver")

    def locality(self, nbytes: int) -> bytes:
        return locality(split_address(self.address)[1]) if nbytes >= MIN_SHARED_BYTES else b""

    def invoke(self, method: Any, request: Any) -> Any:
        try:
            return method(request, metadata=self._metadata)
        except ValueError:  # how gRPC says that another thread has closed the channel
            raise Broken(Fault.OTHER, "the connection was closed") from None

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
        self._route = "gRPC"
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
            self._receipt(channel.invoke(channel.deliver, data))

        self._persist(attempt)

    def put(self, header: pb.PutHeader, array: Array) -> None:
        source = [array]  # emptied at the end, since gRPC may keep the iterator for a while
        nbytes = array.nbytes

        def attempt(channel: TransferChannel) -> None:
            header.locality = channel.locality(nbytes)
            with self._call_with(channel.put, pb.Chunk(header=header), channel) as (replies, say):
                for reply in replies:
                    receipt = self._receipt(reply)
                    if receipt.held < nbytes:
                        self.sent = receipt.held
                        with self._passage(receipt.ring) as passage:
                            if passage is None:
                                say(self._chunks(source, receipt.held))
                            else:
                                say([pb.Chunk(shared=True).SerializeToString()])
                                passage.send(source[0], receipt.held, self._count)
            if self.moved < nbytes:
                raise Broken(Fault.OTHER, "the transfer ended early")

        try:
            self._persist(attempt, nbytes)
        finally:
            source.clear()

    def _chunks(self, source: list[Array], offset: int) -> Iterator[bytes]:
        for chunks in [encode_chunks(array, offset) for array in source[:]]:
            for chunk in chunks:
                self._count(len(chunk))
                yield chunk

    def _count(self, nbytes: int) -> None:
        self._traffic.sent(nbytes)
        self.sent += nbytes

    def get(self, request: pb.GetRequest, array: Array) -> Array:
        def store(offset: int, data: memoryview) -> bool:
            if offset != self.moved or offset + len(data) > array.nbytes:
                raise InternalError(f"the worker sent bytes at offset {offset}, not {self.moved}")
            write_at(array, offset, data)
            self._traffic.received(len(data))
            self.moved += len(data)
            return self.moved < array.nbytes

        def attempt(channel: TransferChannel) -> None:
            request.offset, request.locality = self.moved, channel.locality(array.nbytes)
            with self._call_with(channel.get, request, channel) as (replies, say):
                for reply in replies:
                    chunk = decode_chunk(reply)
                    if not isinstance(chunk, pb.Chunk):
                        store(*chunk)
                    elif chunk.HasField("ring"):
                        with self._passage(chunk.ring) as passage:
                            say([pb.GetRequest(shared=passage is not None).SerializeToString()])
                            if passage is not None:
                                passage.receive(store)
                    else:
                        raise decode_failure(chunk.refusal)
            if self.moved < array.nbytes:
                raise Broken(Fault.OTHER, "the transfer ended early")

        self._persist(attempt, array.nbytes)
        return array

    @contextlib.contextmanager
    def _call_with(
        self, method: Any, first: pb.Chunk | pb.GetRequest, channel: TransferChannel
    ) -> Iterator[tuple[Iterator[bytes], Callable[[Iterable[bytes]], None]]]:
        """Begin a stream. Gives its replies, and a function that queues more requests."""
        batches: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()
        batches.put([first.SerializeToString()])
        try:
            call = self._call = channel.invoke(method, chain.from_iterable(iter(batches.get, None)))
            if self._cancelled:
                call.cancel()
            yield call, batches.put
        finally:
            batches.put(None)

    @contextlib.contextmanager
    def _passage(self, offer: pb.Ring) -> Iterator[Passage | None]:
        call, passage = self._call, Passage.enter(offer)
        if passage is None:
            yield None
            return
        self._route = "shared memory"
        with contextlib.closing(passage.line):
            if call is None or not call.add_callback(passage.line.stop):
                passage.line.stop()
            yield passage

    def _receipt(self, data: bytes) -> pb.Receipt:
        receipt = pb.Receipt.FromString(data)
        if receipt.HasField("refusal"):
            raise decode_failure(receipt.refusal)
        self.moved = max(self.moved, receipt.held)
        return receipt

    def _persist(self, attempt: Callable[[TransferChannel], None], nbytes: int = 0) -> None:
        moved, sent, stalled_since = -1, -1, 0.0
        while True:
            channel, crowded = self._open_channel(), False
            try:
                attempt(channel)
                if nbytes:
                    _log.debug("moved %d bytes with %s, through %s", nbytes, channel.address, self._route)
                return
            except Broken as error:
                broken = Broken(error.fault, error.reason)
            except grpc.RpcError as error:
                verdict = diagnose(error)
                if not isinstance(verdict, Broken):
                    raise verdict from None
                broken = verdict
                crowded = error.code() is grpc.StatusCode.ABORTED  # the worker is alive, and has its fill of transfers
            finally:
                call, self._call = self._call, None
                if call is not None:
                    call.cancel()
            now = time.monotonic()
            # Each counts by itself, since what one try left in buffers may be more than the next few deliver.
            if crowded or self.moved > moved or self.sent > sent:
                moved, sent, stalled_since = self.moved, max(sent, self.sent), now
                if broken.fault is Fault.SILENT:  # it has been patient already, so one more try is enough
                    stalled_since -= self._patience * 0.75
            patience = min(self._patience, _REFUSED_PATIENCE) if broken.fault is Fault.REFUSED else self._patience
            if self._cancelled or now - stalled_since >= patience:
                raise Broken(broken.fault, broken.reason)  # not a local's, whose cycle would keep the tensor alive
            time.sleep(_PAUSE)
