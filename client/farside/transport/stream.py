"""One attempt at the session stream, from the client's side."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Self

from farside.core.addresses import split_address
from farside.core.traffic import TrafficMeter
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.calls import Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local import shortcut
from farside.transport.local.locality import locality
from farside.transport.sockets import SocketPipe
from farside_protos import worker_pb2 as pb


class SessionStream:
    """It begins as a gRPC call, and its messages may move to a faster pipe. When either ends, so does the other.

    It has a channel of its own, so that an error always describes this attempt and not an earlier one.
    """

    def __init__(
        self, dialer: Dialer, address: str, hello: pb.Hello, outgoing: Iterable[bytes], traffic: TrafficMeter
    ) -> None:
        hello.locality = locality(split_address(address)[1])
        self._traffic = traffic
        self._faster: SocketPipe | None = None
        self._answer: bytes | None = None
        self._channel = Channel(dialer, address)
        self._call = self._channel.call("Session")
        greeting = pb.ClientMessage(hello=hello).SerializeToString()
        traffic.sent(len(greeting))
        self._call.send(greeting)
        self._connected = self._call.written()
        self._call.feed(self._send(outgoing))

    def _send(self, outgoing: Iterable[bytes]) -> Iterator[bytes]:
        """Runs on gRPC's thread, and yields what is for gRPC to send."""
        for data in outgoing:
            if self._answer is not None:
                yield self._answer
                self._answer = None
            if not data:
                continue
            self._traffic.sent(len(data))
            if self._faster is None:
                yield data
            else:
                self._faster.send(data)

    def await_connection(self, timeout: float) -> None:
        """Wait for the transport alone. From then on pings judge the worker, which may be too busy to answer yet."""
        if not self._connected.wait(min(timeout, threading.TIMEOUT_MAX)):
            raise Broken(Fault.OTHER, "no answer")

    def choose_transport(self, welcome: pb.Welcome) -> None:
        """Take the shortcut that a Welcome offers, if it can be had. The answer leaves when `outgoing` next yields."""
        if not welcome.shortcut:
            return
        pipe = self._faster = shortcut.dial(welcome.shortcut)
        self._answer = pb.ClientMessage(shortcut=pipe is not None).SerializeToString()
        if pipe is not None:
            self._call.when_over(pipe.stop)

    def _receive(self) -> Iterator[bytes]:
        for data in iter(self._call.receive, None):
            yield data
            if self._faster is not None:
                yield from iter(self._faster.receive, None)
                self._faster.stop()  # and then the call says why it ended

    def __iter__(self) -> Iterator[bytes]:
        for data in self._receive():
            self._traffic.received(len(data))
            yield data

    def cancel(self) -> None:
        self._call.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._call.stop()
        if self._faster is not None:
            self._faster.close()
        self._channel.close()
