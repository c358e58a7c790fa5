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

from farside.transport.sockets import SocketPipe

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _address(nonce: bytes) -> str:
    return f"\0farside-{nonce[:16].hex()}"  # abstract, so there is no file to leave behind


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def dial(nonce: bytes) -> SocketPipe | None:
    """The caller's end of an offer, if it can be had."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(_address(nonce))
        if _is_own_user(connection):
            return SocketPipe(connection.dup())
    return None


class Offer:
    """The worker's side. It listens only from its offer until the caller's answer, and admits only its own user."""

    def __init__(self) -> None:
        self.nonce = secrets.token_bytes(16)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(_address(self.nonce))
        self._listener.listen()
        self._spare = self._listener.dup()  # so that a worker with no descriptor left for `accept` makes no offer

    def accept(self) -> SocketPipe | None:
        self._spare.close()
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if _is_own_user(connection):
                    return SocketPipe(connection)
                connection.close()
        return None

    def close(self) -> None:
        self._spare.close()
        self._listener.close()
