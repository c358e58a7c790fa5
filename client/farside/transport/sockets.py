"""Messages on a stream socket, each after its length."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading

from farside.core.wire.protocol import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16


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
        try:
            with self._sending:
                self._socket.sendall(_LENGTH.pack(len(message)) + message, socket.MSG_NOSIGNAL)
        except OSError:
            self.stop()

    def receive(self) -> bytes | None:
        if not self._buffer(_LENGTH.size) or (size := _LENGTH.unpack_from(self._unread)[0]) > MAX_MESSAGE_BYTES:
            return None
        if not self._buffer(end := _LENGTH.size + size):
            return None
        message, self._unread = self._unread[_LENGTH.size : end], self._unread[end:]
        return message

    def _buffer(self, size: int) -> bool:
        """Have at least this many bytes unread, unless the connection ends. Each read has to win the GIL back."""
        while (missing := size - len(self._unread)) > 0:
            try:
                more = (
                    self._socket.recv(missing, socket.MSG_WAITALL) if self._unread else self._socket.recv(_READ_BYTES)
                )
            except OSError:
                return False
            if not more:
                return False
            self._unread += more
        return True

    def stop(self) -> None:
        """What has arrived can still be received."""
        with self._stopping, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        with self._sending, self._stopping:
            self._socket.close()
