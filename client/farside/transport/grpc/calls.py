"""The two ends of a gRPC stream, as pipes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from queue import SimpleQueue
from typing import Any

import grpc

from farside.core.dtypes import Array
from farside.core.wire.codec import decode_failure
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.channels import SERVICE, Dialer, diagnose
from farside.transport.grpc.chunks import decode_chunk, encode_chunks
from farside.transport.pipes import Count, Sink
from farside_protos import worker_pb2 as pb

GRPC = "gRPC"


class _End:
    name = GRPC

    def __init__(self, incoming: Iterator[bytes], context: Any) -> None:
        self._incoming = incoming
        self._context = context
        self._peeked: list[bytes | None] = []
        self.is_outrun: Callable[[], bool] = bool  # if it says so between two chunks, the tensor is left unfinished

    def _next(self) -> bytes | None:
        raise NotImplementedError

    def feed(self, messages: Iterable[bytes]) -> None:
        """Send messages that are made only as fast as they leave."""
        raise NotImplementedError

    def send(self, message: bytes) -> None:
        self.feed([message])

    def receive(self) -> bytes | None:
        return self._peeked.pop() if self._peeked else self._next()

    def peek(self) -> bytes | None:
        self._peeked.append(self.receive())
        return self._peeked[0]

    def stop(self) -> None:
        self._context.cancel()

    def when_over(self, callback: Callable[[], None]) -> None:
        if not self._context.add_callback(callback):
            callback()

    def send_tensor(self, array: Array, offset: int, count: Count) -> None:
        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                count(len(chunk))
                yield chunk
                if self.is_outrun():
                    return self._send_no_more()

        self.feed(counted(encode_chunks(array, offset)))

    def _send_no_more(self) -> None:
        """Let the other end take all that was sent, and then find that the call is over."""

    def receive_tensor(self, sink: Sink, count: Count) -> None:
        while not sink.full and (message := self.receive()) is not None:
            chunk = decode_chunk(message)
            if isinstance(chunk, pb.Chunk):
                if chunk.HasField("refusal"):
                    raise decode_failure(chunk.refusal)
                return
            sink.write(*chunk)
            count(len(chunk[1]))
            if self.is_outrun():
                return


class IncomingCall(_End):
    """The worker's end. `respond` sends a message from any thread, and waits until it is written."""

    def __init__(self, requests: Iterator[bytes], context: grpc.ServicerContext, respond: Any) -> None:
        super().__init__(requests, context)
        self._respond = respond

    def _next(self) -> bytes | None:
        with contextlib.suppress(grpc.RpcError):
            return next(self._incoming, None)
        return None

    def feed(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            self._respond(message)
            if not self._context.is_active():
                return


class OutgoingCall(_End):
    """The caller's end. Nothing that sends waits: gRPC takes what was fed, in order, on a thread of its own."""

    def __init__(self, start: Callable[[Iterator[bytes]], Any]) -> None:
        self._batches: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()
        call = start(chain.from_iterable(iter(self._batches.get, None)))
        super().__init__(call, call)

    def _next(self) -> bytes | None:
        try:
            return next(self._incoming, None)
        except grpc.RpcError as error:
            raise diagnose(error) from None

    def feed(self, messages: Iterable[bytes]) -> None:
        self._batches.put(messages)

    def written(self) -> threading.Event:
        """Is set when all that was fed so far has been written to a connection, or the call is over."""
        event = threading.Event()
        self.feed(iter(event.set, None))  # gRPC asks for more only once the last message is written
        self.when_over(event.set)
        return event

    def _send_no_more(self) -> None:
        self._batches.put(None)

    def stop(self) -> None:
        super().stop()
        self._send_no_more()


class Channel:
    """A connection to one worker, made when it is first used. Calls raise `Broken`, or the worker's refusal."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._metadata = dialer.metadata
        self._channel = dialer.channel(address)

    def _invoke(self, kind: Any, method: str, request: Any) -> Any:
        try:
            return kind(f"/{SERVICE}/{method}")(request, metadata=self._metadata)
        except ValueError:  # how gRPC says that another thread has closed the channel
            raise Broken(Fault.OTHER, "the connection was closed") from None
        except grpc.RpcError as error:
            raise diagnose(error) from None

    def ask(self, method: str, request: bytes) -> bytes:
        return bytes(self._invoke(self._channel.unary_unary, method, request))

    def call(self, method: str) -> OutgoingCall:
        """The caller must `stop` it in the end."""
        return OutgoingCall(lambda requests: self._invoke(self._channel.stream_stream, method, requests))

    def close(self) -> None:
        self._channel.close()
