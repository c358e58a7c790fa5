"""One attempt at the session stream."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import grpc

from farside.core.addresses import split_address
from farside.core.traffic import TrafficMeter
from farside.transport.channels import SERVICE, Dialer, diagnose
from farside.transport.faults import Broken, Fault
from farside.transport.locality import locality
from farside.transport.shortcut import Shortcut
from farside_protos import worker_pb2 as pb


class SessionStream:
    """Has a channel of its own, so that an error always describes this attempt and not an earlier one."""

    def __init__(
        self, dialer: Dialer, address: str, hello: pb.Hello, outgoing: Iterable[bytes], traffic: TrafficMeter
    ) -> None:
        hello.locality = locality(split_address(address)[1])
        outgoing = itertools.chain([pb.ClientMessage(hello=hello).SerializeToString()], outgoing)
        self._traffic = traffic
        self._decided = threading.Event()
        self._shortcut: Shortcut | None = None
        self._answer: bytes | None = None
        self._channel = dialer.channel(address)
        method: Any = self._channel.stream_stream(f"/{SERVICE}/Session")
        self._call = method(self._send(outgoing), metadata=dialer.metadata)
        if not self._call.add_callback(self._decided.set):
            self._decided.set()

    def _send(self, outgoing: Iterable[bytes]) -> Iterator[bytes]:
        for data in outgoing:
            if self._answer is not None:
                yield self._answer
                self._answer = None
            if not data:
                continue
            self._traffic.sent(len(data))
            if self._shortcut is not None:
                self._shortcut.send(data)
                continue
            yield data
            if not self._decided.is_set():
                self._decided.set()  # gRPC asks for more only once the last message is written

    def await_connection(self, timeout: float) -> None:
        """Wait for the transport alone. From then on pings judge the worker, which may be too busy to answer yet."""
        if not self._decided.wait(min(timeout, threading.TIMEOUT_MAX)):
            raise Broken(Fault.OTHER, "no answer")

    def choose_transport(self, welcome: pb.Welcome) -> None:
        """Take the shortcut that a Welcome offers, if it can be had. The answer leaves when `outgoing` next yields."""
        if not (nonce := welcome.shortcut):
            return
        shortcut = self._shortcut = Shortcut.dial(nonce)
        self._answer = pb.ClientMessage(shortcut=shortcut is not None).SerializeToString()
        if shortcut is not None and not self._call.add_callback(shortcut.stop):
            shortcut.stop()

    def _receive(self) -> Iterator[bytes]:
        for data in self._call:
            yield data
            if self._shortcut is not None:
                yield from self._shortcut  # when it ends, the call says why

    def __iter__(self) -> Iterator[bytes]:
        try:
            for data in self._receive():
                self._traffic.received(len(data))
                yield data
        except grpc.RpcError as error:
            raise diagnose(error) from None

    def cancel(self) -> None:
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._call.cancel()
        if self._shortcut is not None:
            self._shortcut.close()
        self._channel.close()
