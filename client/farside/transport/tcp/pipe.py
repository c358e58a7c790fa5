"""One end of a connection to a data port, which sends from an array's own memory and receives into one's."""

from __future__ import annotations

import contextlib
import itertools
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.wire.codec import decode_failure
from farside.transport.pipes import Count, Sink, pieces
from farside.transport.sockets import LENGTH, SocketPipe
from farside_protos import worker_pb2 as pb

T = TypeVar("T")
Patience: TypeAlias = Callable[[int], bool]  # whether to go on waiting, after so many seconds in which nothing moved

DATA_PORT = "data port"
PULSE_SECONDS = 0.5
_PULSE, _TENSOR = 0xFFFFFFFF, 0xFFFFFFFE
_PULSE_FRAME = struct.Struct("<IQ")
_UNHEARD_SECONDS = 2.0  # for which pulses may say that the other end still waits for bytes that were sent
# A large array begins 16 bytes into a page, and the kernel puts its bytes after this head, in a page of its own. AMD's
# processors copy up to six times as slowly if the target's place in its page is under 32 bytes past the source's.
_TENSOR_HEAD = struct.Struct("<IQQ252x")
# Each system call has to win the GIL back, so it should move much. But a collective adds up a piece while it is cached.
_PIECE_BYTES = 4 << 20
# Waking the receiver for each packet costs the sender a tenth of its rate. It is woken only by this much, while twice
# as much is still to follow the piece: TLS reads ahead, and a smaller remainder would never wake it.
_WAKE_BYTES = 1 << 20
# Python's own timeouts would poll before each call and move only what the kernel has buffered. The kernel's do neither.
_ONE_SECOND = struct.pack("ll", 1, 0)


class DataPipe(SocketPipe):
    """A `Call`, or several in turn."""

    name = DATA_PORT

    def __init__(self, connection: socket.socket, patience: Patience) -> None:
        super().__init__(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, _ONE_SECOND)
        self.patience = patience
        self.over = False
        self.cut = False  # the other end or the network ended it
        self.silent = False  # its patience ran out, or what it sends does not arrive
        self._opening = b""
        self._peeked: list[bytes | None] = []
        self._callbacks: list[Callable[[], None]] = []
        self._sent = self._received = 0  # bytes on the socket
        self._starved_at = 0  # what had been received when a read last waited for a second in vain
        self._unheard = 0, 0.0  # that number of the other end's, and since when its pulses have been short of ours
        self._low_water = 1

    def begin(self, method: str) -> None:
        """Make the next message the first of a call."""
        self._opening = LENGTH.pack(len(method)) + method.encode()

    def send(self, message: bytes) -> None:
        with self._sending:
            opening, self._opening = self._opening, b""
            self._write(b"".join((opening, LENGTH.pack(len(message)), message)))

    def receive(self) -> bytes | None:
        return self._peeked.pop() if self._peeked else super().receive()

    def peek(self) -> bytes | None:
        """If a tensor comes next, it gives an empty message."""
        if not self._peeked and self._next_length() == _TENSOR:
            return b""
        self._peeked.append(self.receive())
        return self._peeked[0]

    def pulse(self) -> None:
        """Show that the connection works, unless something else is being sent. This never waits."""
        if self._sending.acquire(blocking=False):
            try:
                if not self.over and self._is_writable():
                    self._write(_PULSE_FRAME.pack(_PULSE, self._starved_at * (self._starved_at == self._received)))
            finally:
                self._sending.release()

    def send_tensor(self, array: Array, offset: int, count: Count) -> None:
        with self._sending, self._whole_or_last():
            self._write(_TENSOR_HEAD.pack(_TENSOR, offset, max(0, array.nbytes - offset)))
            for _, data in pieces(array, offset, _PIECE_BYTES):
                if not self._write(data):
                    return
                count(len(data))

    def receive_tensor(self, sink: Sink, count: Count) -> None:
        if self._peeked or self._next_length() != _TENSOR:
            chunk = pb.Chunk.FromString(self.receive() or b"")
            if chunk.HasField("refusal"):
                raise decode_failure(chunk.refusal)
            return self.stop()
        with self._whole_or_last():
            if self._buffer(_TENSOR_HEAD.size):
                self._fill(sink, count)

    def _fill(self, sink: Sink, count: Count) -> None:
        (_, offset, size), start = _TENSOR_HEAD.unpack_from(self._unread), _TENSOR_HEAD.size
        if (offset, offset + size) != (sink.held, sink.nbytes):
            raise InvalidArgumentError(
                f"a frame covers bytes {offset} to {offset + size}, but {sink.held} to {sink.nbytes} are missing"
            )
        early, self._unread = self._unread[start : start + size], self._unread[start + size :]
        if early:
            sink.write(offset, memoryview(early))
            count(len(early))
        while not sink.full and (arrived := self._read_piece(sink.room())):
            sink.held += arrived
            count(arrived)

    def _read_piece(self, room: Array) -> int | None:
        low_water = _WAKE_BYTES if len(room) >= _PIECE_BYTES + 2 * _WAKE_BYTES else 1
        if low_water != self._low_water:
            self._low_water = low_water
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, low_water)
        return self._read_into(room[:_PIECE_BYTES])

    @contextlib.contextmanager
    def _whole_or_last(self) -> Iterator[None]:
        """After part of a frame, neither end could find the next."""
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def when_over(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.over:
            self.finish()

    @contextlib.contextmanager
    def interrupting(self, callback: Callable[[], None]) -> Iterator[None]:
        """As `when_over`, for the length of a block."""
        self.when_over(callback)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                self._callbacks.remove(callback)

    def finish(self) -> None:
        """End the call, but not the connection."""
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()

    def stop(self) -> None:
        self.over = True
        super().stop()
        self.finish()

    def _is_writable(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def _next_length(self) -> int | None:
        while (length := super()._next_length()) == _PULSE:
            if not (self._buffer(_PULSE_FRAME.size) and self._is_heard(_PULSE_FRAME.unpack_from(self._unread)[1])):
                return None
            self._unread = self._unread[_PULSE_FRAME.size :]
        return length

    def _is_heard(self, starved_at: int) -> bool:
        """Pulses show only that one direction works. This ends a connection on which the other does not."""
        if not 0 < starved_at < self._sent:
            self._unheard = 0, 0.0
        elif starved_at != self._unheard[0]:
            self._unheard = starved_at, time.monotonic()
        elif time.monotonic() > self._unheard[1] + _UNHEARD_SECONDS:
            self.silent = True
            self._break()
            return False
        return True

    def _write(self, data: bytes | memoryview) -> bool:
        self._sent += len(data)
        return super()._write(data)

    def _read(self, size: int, flags: int) -> bytes | None:
        data = self._attempt(self._socket.recv, size, flags)
        self._received += len(data or b"")
        return data

    def _read_into(self, room: np.ndarray[Any, Any]) -> int | None:
        arrived = self._attempt(self._socket.recv_into, room, 0, socket.MSG_WAITALL)
        self._received += arrived or 0
        return arrived

    def _attempt(self, move: Callable[..., T], *arguments: Any) -> T | None:
        received, seconds = self._received, itertools.count(1)
        while True:
            try:
                if result := move(*arguments):
                    return result
            except BlockingIOError:
                if move != self._socket.send:
                    self._starved_at = self._received
                elif self._received != received:  # another thread hears from the other end, which is only slow to read
                    received, seconds = self._received, itertools.count(1)
                if not self.over and self.patience(next(seconds)):
                    continue
                self.silent = self.silent or not self.over
            except OSError:
                pass
            self._break()
            return None

    def _break(self) -> None:
        self.cut = self.cut or not self.over
        self.stop()
