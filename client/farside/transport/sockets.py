"""Messages on a stream socket, each after its length."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from farside.core.wire.protocol import MAX_MESSAGE_BYTES

T = TypeVar("T")

LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class SocketPipe:
    """A `MessagePipe`. The thread that receives must `close` it in the end."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._unread = b""
        # These keep `close` from freeing the descriptor under a thread that is about to use it.
        self._sending = threading.Lock()
        self._stopping = threading.Lock()

    def send(self, message: bytes) -> None:
        with self._sending:
            self._write(LENGTH.pack(len(message)) + message)

    def receive(self) -> bytes | None:
        size = self._next_length()
        if size is None or size > MAX_MESSAGE_BYTES or not self._buffer(end := LENGTH.size + size):
            self.stop()
            return None
        message, self._unread = self._unread[LENGTH.size : end], self._unread[end:]
        return message

    def spin(self, until: float) -> None:
        """Keep the core awake until there is something to receive, or until a time on `perf_counter`. For POSIX."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not (self._unread or poller.poll(0)) and time.perf_counter() < until:
            os.sched_yield()

    def stop(self) -> None:
        """What has arrived can still be received."""
        with self._stopping, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        with self._sending, self._stopping:
            self._socket.close()

    def _next_length(self) -> int | None:
        """That of the next frame, which stays unread."""
        return int(LENGTH.unpack_from(self._unread)[0]) if self._buffer(LENGTH.size) else None

    def _buffer(self, size: int) -> bool:
        """Have at least this many bytes unread, unless the connection ends. Each read has to win the GIL back."""
        while (missing := size - len(self._unread)) > 0:
            more = self._read(missing, socket.MSG_WAITALL) if self._unread else self._read(_READ_BYTES, 0)
            if not more:
                return False
            self._unread += more
        return True

    def _read(self, size: int, flags: int) -> bytes | None:
        return self._attempt(self._socket.recv, size, flags)

    def _write(self, data: bytes | memoryview) -> bool:
        while (sent := self._attempt(self._socket.send, data, _NO_SIGNAL)) != len(data):
            if not sent:
                return False
            data = memoryview(data)[sent:]
        return True

    def _attempt(self, move: Callable[..., T], *arguments: Any) -> T | None:
        """Call one of the socket's methods. It gives nothing once the connection has ended."""
        try:
            return move(*arguments)
        except OSError:
            self.stop()
            return None
