"""A data connection under TLS.

It works on buffers, because an `SSLSocket` must not be read by one thread while another writes to it.
"""

from __future__ import annotations

import socket
import ssl
import threading
from typing import Any

import numpy as np

from farside.transport.tcp.pipe import DataPipe, Patience

_BATCH_BYTES = 256 << 10  # of records for each system call


class SecurePipe(DataPipe):
    """`server_name` is the name to expect of a worker. Without one, this is the worker's end."""

    def __init__(
        self, connection: socket.socket, patience: Patience, context: ssl.SSLContext, server_name: str | None = None
    ) -> None:
        super().__init__(connection, patience)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._ciphering = threading.Lock()

    def shake_hands(self) -> None:
        """Raises OSError if that fails."""
        done = False
        while not done:
            try:
                self._tls.do_handshake()
                done = True
            except ssl.SSLWantReadError:
                pass
            if self._outgoing.pending:
                super()._write(self._outgoing.read())
            if not (done or self._take_records()):
                raise ConnectionError("the connection ended during the TLS handshake")

    def _take_records(self) -> bool:
        if records := super()._read(_BATCH_BYTES, 0):
            with self._ciphering:
                self._incoming.write(records)
        return bool(records)

    def _write(self, data: bytes | memoryview) -> bool:
        for start in range(0, len(data), _BATCH_BYTES):
            try:
                with self._ciphering:
                    self._tls.write(memoryview(data)[start : start + _BATCH_BYTES])
                    records = self._outgoing.read()
            except ssl.SSLError:
                self._break()
                return False
            if not super()._write(records):
                return False
        return True

    def _decipher(self, *arguments: Any) -> Any:
        """Read from the next record."""
        while self._incoming.pending or self._tls.pending() or self._take_records():
            try:
                with self._ciphering:
                    if result := self._tls.read(*arguments):
                        return result
                break
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError:
                break
        return self._break()

    def _read(self, size: int, flags: int) -> bytes | None:
        first: bytes | None = self._decipher(min(size, _BATCH_BYTES))
        if first is None or not flags or len(first) == size:
            return first
        rest = np.empty(size - len(first), np.uint8)
        return first + rest[: self._read_into(rest)].tobytes()

    def _read_into(self, room: np.ndarray[Any, Any]) -> int:
        view, filled = room.data, 0
        while filled < len(view) and (arrived := self._decipher(len(view) - filled, view[filled:])):
            filled += arrived
        return filled
