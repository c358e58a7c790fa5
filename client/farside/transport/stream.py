"""One attempt at the session stream, from the client's side."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self

from farside.core.addresses import split_address
from farside.core.traffic import TrafficMeter
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.calls import GRPC, Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local import shortcut
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST, locality
from farside.transport.sockets import SocketPipe
from farside.transport.tcp.dial import TOO_OLD, Backoff, Obstacle, Vigil, enter, get_ticket
from farside.transport.tcp.pipe import DATA_PORT, DataPipe
from farside_protos import worker_pb2 as pb

_log = logging.getLogger("farside.transport")

MOVED = pb.WorkerMessage(move=pb.Move()).SerializeToString()  # a client's is the same bytes


class SessionStream:
    """It begins as a gRPC call, and its messages may move to a faster pipe. When either ends, so does the other.

    It has a channel of its own, so that an error always describes this attempt and not an earlier one.
    """

    def __init__(
        self, dialer: Dialer, address: str, hello: pb.Hello, outgoing: Iterable[bytes], traffic: TrafficMeter
    ) -> None:
        hello.locality = locality(split_address(address)[1])
        self._address, self._terms, self._traffic = address, dialer.terms, traffic
        self._shortcut: SocketPipe | None = None
        self._data: tuple[DataPipe, Vigil, Backoff] | None = None
        self._lock = threading.Lock()  # for setting that, which is too late once the stream is over
        self._over = threading.Event()
        self._notes: deque[tuple[bytes, SocketPipe | None]] = deque()  # for gRPC to send, and the pipe for what follows
        self._channel = Channel(dialer, address)
        self._call = self._channel.call("Session")
        self._call.when_over(self._over.set)
        greeting = pb.ClientMessage(hello=hello).SerializeToString()
        traffic.sent(len(greeting))
        self._call.send(greeting)
        self._connected = self._call.written()
        self._call.feed(self._send(outgoing))

    def _send(self, outgoing: Iterable[bytes]) -> Iterator[bytes]:
        """Runs on gRPC's thread, and yields what is for gRPC to send."""
        faster = None
        for data in outgoing:
            while self._notes:
                note, faster = self._notes.popleft()
                yield note
            if not data:
                continue
            self._traffic.sent(len(data))
            if faster is None:
                yield data
            else:
                faster.send(data)

    def await_connection(self, timeout: float) -> None:
        """Wait for the transport alone. From then on pings judge the worker, which may be too busy to answer yet."""
        if not self._connected.wait(min(timeout, threading.TIMEOUT_MAX)):
            raise Broken(Fault.OTHER, "no answer")

    def choose_transport(self, welcome: pb.Welcome, backoff: Backoff) -> None:
        """Take the shortcut that a Welcome offers, or else try the data port in the background.

        The worker hears of the choice when `outgoing` next yields. `backoff` lasts from one stream to the next.
        """
        if welcome.shortcut:
            pipe = self._shortcut = shortcut.dial(welcome.shortcut)
            self._notes.append((pb.ClientMessage(shortcut=pipe is not None).SerializeToString(), pipe))
            if pipe is not None:
                self._call.when_over(pipe.stop)
                return self._log_path(ONE_HOST)
        if not welcome.stream_key:
            return self._log_path(GRPC, TOO_OLD)
        if self._terms.obstacle:
            return self._stay(self._terms.obstacle)
        dial = threading.Thread(target=self._dial, args=(welcome.stream_key, backoff), name="farside dial", daemon=True)
        with contextlib.suppress(RuntimeError):
            dial.start()

    def _log_path(self, path: str, reason: str = "") -> None:
        _log.debug("the path of messages to %s is: %s%s", self._address, path, reason and f" ({reason})")

    def _stay(self, obstacle: str) -> None:
        self._log_path(GRPC, obstacle)
        self._notes.append((pb.ClientMessage(move=pb.Move(obstacle=obstacle)).SerializeToString(), None))

    def _dial(self, key: bytes, backoff: Backoff) -> None:
        said = ""
        while not self._over.is_set():
            if pause := backoff.left():
                if backoff.reason != said:
                    self._stay(said := backoff.reason)
                self._over.wait(pause)
                continue
            try:
                ticket = get_ticket(self._channel.call, self._address, self._terms)
                return self._move(enter(ticket, self._address, self._terms), key, backoff)
            except Obstacle as obstacle:
                if not self._over.is_set():
                    backoff.note(obstacle)

    def _move(self, pipe: DataPipe, key: bytes, backoff: Backoff) -> None:
        vigil = pipe.patience = Vigil(pipe, self._channel.call)
        self._call.when_over(pipe.stop)
        pipe.begin("Session")
        pipe.send(key)
        if pipe.receive() is not None:
            with self._lock:
                if not self._over.is_set():
                    self._data = pipe, vigil, backoff
                    self._notes.append((MOVED, pipe))
        if self._data is None:
            pipe.close()
            raise Obstacle.ending(pipe)
        self._log_path(DATA_PORT, NOT_LOCAL)

    def _receive(self) -> Iterator[bytes]:
        for data in iter(self._call.receive, None):
            if data == MOVED and self._data is not None:
                yield from self._receive_on_data_port(*self._data)
                continue
            yield data
            if self._shortcut is not None:
                yield from iter(self._shortcut.receive, None)  # and then the call says why it ended

    def _receive_on_data_port(self, pipe: DataPipe, vigil: Vigil, backoff: Backoff) -> Iterator[bytes]:
        yield from iter(pipe.receive, None)
        if vigil.verdict is not None:
            raise vigil.verdict
        if pipe.cut or not self._over.is_set():  # the worker may not know, so the call might never end
            obstacle = Obstacle.ending(pipe)
            backoff.note(obstacle)
            raise Broken(Fault.OTHER, obstacle.reason)

    def __iter__(self) -> Iterator[bytes]:
        for data in self._receive():
            self._traffic.received(len(data))
            yield data

    def cancel(self) -> None:
        self._call.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._over.set()
        self._call.stop()
        for pipe in (self._shortcut, self._data and self._data[0]):
            if pipe:
                pipe.close()
        self._channel.close()
