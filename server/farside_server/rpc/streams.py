"""The worker's side of `Session`: the greeting, the choice of a pipe, and the two threads that serve it."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading

from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError
from farside.core.traffic import TrafficMeter
from farside.core.wire.codec import encode_failure
from farside.transport.pipes import Call, MessagePipe
from farside.transport.sockets import SocketPipe
from farside_protos import worker_pb2 as pb
from farside_server.rpc.transports import Transports
from farside_server.sessions.stream import Stream
from farside_server.sessions.worker import Worker

_log = logging.getLogger("farside.worker")


def serve(worker: Worker, transports: Transports, call: Call, caller: str) -> None:
    """Returns when the stream is over."""
    greeting = call.receive() or b""
    worker.served_traffic.received(len(greeting))
    try:
        hello = pb.ClientMessage.FromString(greeting).hello
        welcome, stream = worker.attach(hello)
    except (FarsideError, DecodeError) as cause:
        error = cause if isinstance(cause, FarsideError) else InvalidArgumentError("the greeting is malformed")
        _log.warning("refused a client at %s: %s", caller, error.message)
        return call.send(pb.WorkerMessage(farewell=encode_failure(error)).SerializeToString())
    if stream is None:
        return call.send(pb.WorkerMessage(welcome=welcome).SerializeToString())
    call.when_over(functools.partial(worker.detach, stream))
    faster = _greet(transports, call, hello, welcome, worker.served_traffic)
    if faster is not None:
        call.when_over(faster.stop)
    _converse(stream, faster or call, worker.served_traffic)


def _greet(
    transports: Transports, call: Call, hello: pb.Hello, welcome: pb.Welcome, traffic: TrafficMeter
) -> SocketPipe | None:
    offer = transports.offer_shortcut(hello.locality)
    welcome.shortcut = offer.nonce if offer else b""
    data = pb.WorkerMessage(welcome=welcome).SerializeToString()
    traffic.sent(len(data))
    call.send(data)
    if offer is None:
        return None
    with contextlib.closing(offer):
        if not pb.ClientMessage.FromString(call.receive() or b"").shortcut:
            return None
        if pipe := offer.accept():
            return pipe
    raise ConnectionError("the client took the shortcut, but is not on it")


def _converse(stream: Stream, pipe: MessagePipe, traffic: TrafficMeter) -> None:
    def send(data: bytes) -> None:
        traffic.sent(len(data))
        pipe.send(data)

    def received(data: bytes) -> bytes:
        traffic.received(len(data))
        return data

    def read() -> None:
        try:
            stream.read(map(received, iter(pipe.receive, None)), send)
        finally:
            stream.stop()
            if isinstance(pipe, SocketPipe):
                pipe.close()

    threading.Thread(target=read, name=f"farside reader of {stream.session.label}", daemon=True).start()
    stream.report(send)
