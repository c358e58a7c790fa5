"""The worker's side of `Session`: the greeting, the choice of a pipe, and the two threads that serve it."""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError
from farside.core.traffic import TrafficMeter
from farside.core.wire.codec import encode_failure
from farside.transport.grpc.calls import GRPC
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST
from farside.transport.pipes import Call, MessagePipe
from farside.transport.sockets import SocketPipe
from farside.transport.stream import MOVED
from farside.transport.tcp.pipe import DATA_PORT, DataPipe
from farside_protos import worker_pb2 as pb
from farside_server.rpc.transports import Transports
from farside_server.sessions.stream import Stream
from farside_server.sessions.worker import Worker

_log = logging.getLogger("farside.worker")

_SPIN_SECONDS = 0.0005
_FAREWELL_SECONDS = 0.4  # for the client to hang up, since the end of the call could overtake the farewell
_MAX_REASON = 300


class Streams:
    def __init__(self, worker: Worker, transports: Transports) -> None:
        self._worker = worker
        self._transports = transports
        self._traffic = worker.served_traffic
        self._movable: dict[bytes, _Conversation] = {}  # by key

    def serve(self, call: Call, caller: str) -> None:
        """Returns when the stream is over."""
        greeting = call.receive() or b""
        self._traffic.received(len(greeting))
        try:
            hello = pb.ClientMessage.FromString(greeting).hello
            welcome, stream = self._worker.attach(hello)
        except (FarsideError, DecodeError) as cause:
            error = cause if isinstance(cause, FarsideError) else InvalidArgumentError("the greeting is malformed")
            _log.warning("refused a client at %s: %s", caller, error.message)
            return call.send(pb.WorkerMessage(farewell=encode_failure(error)).SerializeToString())
        if stream is None:
            return call.send(pb.WorkerMessage(welcome=welcome).SerializeToString())
        call.when_over(functools.partial(self._worker.detach, stream))
        key = welcome.stream_key = secrets.token_bytes(16)
        welcome.abilities.transports.extend(self._transports.names())
        conversation = self._movable[key] = _Conversation(stream, call, self._traffic)
        try:
            conversation.run(self._greet(call, hello, welcome))
        finally:
            del self._movable[key]

    def move(self, pipe: DataPipe) -> None:
        """Serve a data connection that names a stream."""
        if conversation := self._movable.get(pipe.receive() or b""):
            conversation.take_over(pipe)
        pipe.stop()

    def _greet(self, call: Call, hello: pb.Hello, welcome: pb.Welcome) -> SocketPipe | None:
        offer = self._transports.offer_shortcut(hello.locality)
        welcome.shortcut = offer.nonce if offer else b""
        data = pb.WorkerMessage(welcome=welcome).SerializeToString()
        self._traffic.sent(len(data))
        call.send(data)
        if offer is None:
            return None
        with contextlib.closing(offer):
            if not pb.ClientMessage.FromString(call.receive() or b"").shortcut:
                return None
            if pipe := offer.accept():
                return pipe
        raise ConnectionError("the client took the shortcut, but is not on it")


class _Conversation:
    """A stream and the pipe that it is on. If it moves to a data connection, that one's thread becomes the reader."""

    def __init__(self, stream: Stream, call: Call, traffic: TrafficMeter) -> None:
        self._stream, self._call, self._traffic = stream, call, traffic
        self._pipe: MessagePipe = call
        self._offered: tuple[DataPipe, threading.Event] | None = None  # with what wakes its thread
        self._turn = threading.Lock()  # held while a message is sent, so that none follows the Move on gRPC

    def run(self, shortcut: SocketPipe | None) -> None:
        stream = self._stream
        if shortcut is not None:
            self._pipe = shortcut
            self._call.when_over(shortcut.stop)
        self._set_path(ONE_HOST if shortcut else GRPC)
        name = f"farside reader of {stream.session.label}"
        threading.Thread(target=self._read_first, args=(shortcut,), name=name, daemon=True).start()
        stream.report(self._send)
        if stream.session.farewell is not None and isinstance(self._pipe, DataPipe):
            stream.finished.wait(_FAREWELL_SECONDS)

    def take_over(self, pipe: DataPipe) -> None:
        woken = threading.Event()
        pipe.patience = bool  # for ever: the client may be busy, and gRPC's pings judge it
        pipe.when_over(woken.set)
        self._call.when_over(pipe.stop)
        earlier, self._offered = self._offered, (pipe, woken)
        if earlier is not None:
            earlier[0].stop()
        pipe.send(b"")
        woken.wait()
        with self._turn:
            if self._pipe is not pipe:
                return
        try:
            self._read(iter(self._eagerly(pipe), None))
        finally:
            self._stream.stop()

    def _set_path(self, name: str, reason: str = "") -> None:
        self._stream.path = name, reason
        _log.debug("the path of %s is: %s%s", self._stream.session.label, name, reason and f" ({reason!r})")

    def _send(self, data: bytes) -> None:
        self._traffic.sent(len(data))
        with self._turn:
            self._pipe.send(data)

    def _read(self, messages: Iterator[bytes]) -> None:
        def counted(data: bytes) -> bytes:
            self._traffic.received(len(data))
            return data

        self._stream.read(map(counted, messages), self._send)

    def _eagerly(self, pipe: SocketPipe) -> Callable[[], bytes | None]:
        """While a client asks again as soon as it is answered, do not sleep. Waking would take longer than the work."""
        quick = False

        def receive() -> bytes | None:
            nonlocal quick
            until = time.perf_counter() + _SPIN_SECONDS
            if quick and self._stream.answered:
                pipe.spin(until)
            data = pipe.receive()
            quick = time.perf_counter() < until + _SPIN_SECONDS
            return data

        return receive

    def _read_first(self, shortcut: SocketPipe | None) -> None:
        moved = False
        try:
            self._read(iter(self._eagerly(shortcut) if shortcut else self._receive_until_moved, None))
            moved = shortcut is None and self._move()
        finally:
            if not moved:
                self._stream.stop()
            if shortcut is not None:
                shortcut.close()

    def _receive_until_moved(self) -> bytes | None:
        data = self._call.receive()
        if data is None:
            self._offered = None
        elif data == MOVED:
            return None
        elif data[:1] == MOVED[:1]:  # no other message begins with that field
            with contextlib.suppress(DecodeError):
                self._set_path(GRPC, pb.ClientMessage.FromString(data).move.obstacle[:_MAX_REASON])
        return data

    def _move(self) -> bool:
        with self._turn:
            if self._offered is None or self._offered[0].over:
                return False
            self._pipe, woken = self._offered
            self._call.send(MOVED)
        self._set_path(DATA_PORT, NOT_LOCAL)
        woken.set()
        return True
