"""A Unix socket for a stream's messages, between processes of one user on one Linux host.

In Python a gRPC message wakes about twenty threads on its way, which is most of a small op's round trip. The gRPC
stream still authenticates the client, offers the socket and judges liveness. When either of the two ends, so does the
other, and the session or the transfer is resumed as after any break.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Iterator

from farside.core.wire.protocol import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_READ_BYTES = 1 << 16


def _address(nonce: bytes) -> str:
    return f"\0farside-{nonce[:16].hex()}"  # abstract, so there is no file to leave behind


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Shortcut:
    """Any thread may send or `stop`. One thread iterates, and must go on to the end or call `close`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        # These keep `close` from freeing the descriptor under a thread that is about to use it.
        self._sending = threading.Lock()
        self._stopping = threading.Lock()

    @classmethod
    def dial(cls, nonce: bytes) -> Shortcut | None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(_address(nonce))
            if _is_own_user(connection):
                return cls(connection.dup())
        return None

    def send(self, message: bytes) -> None:
        """A message that cannot be sent ends the connection, which the reader then reports."""
        try:
            with self._sending:
                self._socket.sendall(_LENGTH.pack(len(message)) + message, socket.MSG_NOSIGNAL)
        except OSError:
            self.stop()

    def __iter__(self) -> Iterator[bytes]:
        data = b""
        try:
            while (data := self._fill(data, _LENGTH.size)) and (
                size := _LENGTH.unpack_from(data)[0]
            ) <= MAX_MESSAGE_BYTES:
                end = _LENGTH.size + size
                if not (data := self._fill(data, end)):
                    return
                message, data = data[_LENGTH.size : end], data[end:]
                yield message
        finally:
            self.close()

    def _fill(self, data: bytes, size: int) -> bytes:
        """At least this many bytes, or none if the connection ends first. Each read has to win the GIL back."""
        while len(data) < size:
            try:
                more = (
                    self._socket.recv(size - len(data), socket.MSG_WAITALL) if data else self._socket.recv(_READ_BYTES)
                )
            except OSError:
                more = b""
            if not more:
                return b""
            data += more
        return data

    def stop(self) -> None:
        """Wake the threads that use the socket. What has arrived can still be read."""
        with self._stopping, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        with self._sending, self._stopping:
            self._socket.close()


class Offer:
    """The worker's side. It listens only from its offer until the caller's answer, and admits only its own user."""

    def __init__(self) -> None:
        self.nonce = secrets.token_bytes(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(_address(self.nonce))
        self._listener.listen()
        self._spare = self._listener.dup()  # so that a worker with no descriptor left for `accept` makes no offer

    def accept(self) -> Shortcut | None:
        self._spare.close()
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if _is_own_user(connection):
                    return Shortcut(connection)
                connection.close()
        return None

    def close(self) -> None:
        self._spare.close()
        self._listener.close()
