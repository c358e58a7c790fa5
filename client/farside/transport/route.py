"""The connections on which this process makes transfers with one worker, and the choice between them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

from farside.core.addresses import split_address
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.calls import GRPC, Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST, locality
from farside.transport.local.ring import MIN_SHARED_BYTES
from farside.transport.pipes import Call
from farside.transport.tcp.dial import Vigil
from farside.transport.tcp.pipe import DATA_PORT, DataPipe
from farside.transport.tcp.pool import Pool

# A ring is twice as fast as TCP, but is set up over gRPC, which takes about as long as TCP does to move this much.
_RING_BEATS_TCP_BYTES = 8 << 20


class Route:
    """They are apart from any session's stream, so that small ops do not wait behind a large tensor."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self.address = address
        self._dialer = dialer
        self._locality = locality(split_address(address)[1])
        self._pool = Pool(address, dialer.terms, self._locality)
        self._channels: dict[bool, Channel] = {}  # one for large tensors, and one for parcels
        self._closed = False
        self._lock = threading.Lock()

    def path(self) -> tuple[str, str]:
        """Its name, and why it is not a faster one."""
        if self._pool.local:
            return ONE_HOST, ""
        return (GRPC, self._pool.obstacle) if self._pool.obstacle else (DATA_PORT, NOT_LOCAL)

    def locality(self, call: Call, nbytes: int) -> bytes:
        """What asks the worker for shared memory, if that is worth it. Only gRPC can watch over a ring."""
        return self._locality if nbytes >= MIN_SHARED_BYTES and call.name == GRPC else b""

    def deliver(self, parcel: bytes) -> bytes | None:
        channel = self._channel(large=False)
        if (pipe := self._pool.take(channel.call)) is None:
            return channel.ask("Deliver", parcel)
        with self._on_data_port(pipe, channel, "Deliver"):
            pipe.send(parcel)
            if (receipt := pipe.receive()) is None:
                raise Broken(Fault.OTHER, "the call ended early")
            return receipt

    @contextlib.contextmanager
    def call(self, method: str, nbytes: int) -> Iterator[Call]:
        """A call over gRPC breaks off once a data connection is ready, so that the transfer can go on there."""
        channel, pool = self._channel(large=True), self._pool
        for_ring = pool.local and nbytes >= _RING_BEATS_TCP_BYTES
        if not for_ring and (pipe := pool.take(channel.call)):
            with self._on_data_port(pipe, channel, method):
                yield pipe
            return
        call = channel.call(method)
        if not for_ring:
            call.is_outrun = functools.partial(pool.has_spare, channel.call)
        try:
            yield call
        finally:
            call.stop()

    @contextlib.contextmanager
    def _on_data_port(self, pipe: DataPipe, channel: Channel, method: str) -> Iterator[None]:
        vigil = pipe.patience = Vigil(pipe, channel.call)
        try:
            pipe.begin(method)
            yield
        except Broken as broken:
            pipe.stop()
            verdict = vigil.verdict or Broken(Fault.DETOUR, broken.reason)
            raise Broken(verdict.fault, verdict.reason) from None  # not a local's, whose cycle would hold the tensor
        except BaseException:
            pipe.stop()
            raise
        finally:
            self._pool.give_back(pipe)

    def _channel(self, *, large: bool) -> Channel:
        with self._lock:
            if self._closed:
                raise Broken(Fault.OTHER, "the connection was closed")
            if large not in self._channels:
                self._channels[large] = Channel(self._dialer, self.address)
            return self._channels[large]

    def close(self) -> None:
        """End the calls in progress too."""
        with self._lock:
            self._closed = True
        self._pool.close()
        for channel in self._channels.values():
            channel.close()
