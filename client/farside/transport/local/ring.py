"""Shared memory for large tensors between processes of one user on one Linux host.

The worker makes a ring of cells and offers it on the transfer's gRPC stream, together with a Unix socket, the line, for
"cell filled" and "cell free". On the stream itself those would cost half as much as the copying. The stream still
judges liveness, and its end stops the line.

The memory is an anonymous file that the caller opens through the worker's /proc entry. So it has no name to leave
behind however either process ends, and the kernel shows it to no other user.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.transport.local import shortcut
from farside.transport.pipes import Count, Sink, pieces
from farside.transport.sockets import SocketPipe
from farside_protos import worker_pb2 as pb

CELLS = 4
CELL_BYTES = 2 << 20
MIN_SHARED_BYTES = 1 << 20  # below this the extra round trip costs more than it saves
_RING_BYTES = CELLS * CELL_BYTES
_MAX_RINGS = 8
_IDLE_SECONDS = 2.0


class Ring:
    """Unmapped when the last reference goes, so that no thread can be left with a dangling view."""

    def __init__(self, descriptor: int, offer: pb.Ring) -> None:
        self.offer = offer
        memory = mmap.mmap(descriptor, _RING_BYTES, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.cells = np.frombuffer(memory, np.uint8).reshape(CELLS, CELL_BYTES)

    @classmethod
    def attach(cls, offer: pb.Ring) -> Ring | None:
        """None if it cannot be opened, or is anything but the ring that was offered."""
        expected = f"/memfd:farside-{offer.nonce.hex()} (deleted)"
        path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(path) == expected:
                with open(path, "r+b", buffering=0) as file:
                    if os.readlink(f"/proc/self/fd/{file.fileno()}") == expected:
                        return cls(file.fileno(), pb.Ring(nonce=offer.nonce))
        return None


class Passage:
    """One transfer through a ring: a `BulkPipe`."""

    name = "shared memory"

    def __init__(self, ring: Ring, line: SocketPipe) -> None:
        self._cells = ring.cells
        self.line = line
        self.unread = 0  # cells that the receiver has not said that it is done with

    @classmethod
    def enter(cls, offer: pb.Ring) -> Passage | None:
        """The caller's end, if it can be had."""
        ring = Ring.attach(offer) if offer.nonce else None
        line = shortcut.dial(offer.line) if ring else None
        return cls(ring, line) if ring and line else None

    def send_tensor(self, array: Array, offset: int, count: Count) -> None:
        freed = iter(self.line.receive, None)
        size = min(CELL_BYTES, max(MIN_SHARED_BYTES // 4, -(-array.nbytes // CELLS)))
        for number, (position, data) in enumerate(pieces(array, offset, size)):
            if self.unread == CELLS:
                if next(freed, None) is None:
                    return
                self.unread -= 1
            self.unread += 1
            np.copyto(self._cells[number % CELLS, : len(data)], np.frombuffer(data, np.uint8))  # frees the GIL
            count(len(data))
            self.line.send(pb.Filled(offset=position, slot=number % CELLS, size=len(data)).SerializeToString())
        while self.unread and next(freed, None) is not None:
            self.unread -= 1

    def receive_tensor(self, sink: Sink, count: Count) -> None:
        while not sink.full and (notice := self.line.receive()) is not None:
            filled = pb.Filled.FromString(notice)
            if filled.slot >= CELLS or filled.size > CELL_BYTES:
                raise InvalidArgumentError(f"there is no cell {filled.slot} of {filled.size} bytes")
            sink.write(filled.offset, self._cells[filled.slot, : filled.size].data)
            count(filled.size)
            self.line.send(b"")


class Loan:
    """The worker's end: a ring that it has offered, until the caller has answered."""

    def __init__(self, ring: Ring, listener: shortcut.Offer) -> None:
        self._ring, self._listener = ring, listener
        self.offer = pb.Ring(line=listener.nonce)
        self.offer.MergeFrom(ring.offer)
        self.passage: Passage | None = None

    def accept(self) -> Passage | None:
        if line := self._listener.accept():
            self.passage = Passage(self._ring, line)
        self._listener.close()
        return self.passage

    def close(self) -> None:
        self._listener.close()
        if self.passage is not None:
            self.passage.line.close()


class _OwnRing(Ring):
    def __init__(self) -> None:
        import fcntl

        nonce = secrets.token_bytes(16)
        descriptor = os.memfd_create(f"farside-{nonce.hex()}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self.file = os.fdopen(descriptor, "r+b", buffering=0)
        try:
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, _RING_BYTES)
            # Unsealed, the other side could shrink the file and so crash this process.
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            super().__init__(descriptor, pb.Ring(pid=os.getpid(), descriptor=descriptor, nonce=nonce))
        except OSError:
            self.file.close()
            raise


class RingPool:
    """A worker's rings. They are reused, since touching fresh shared pages costs more than copying through them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[tuple[float, _OwnRing]] = []
        self._lent = 0

    @contextlib.contextmanager
    def lend(self, finished: Callable[[], bool]) -> Iterator[Loan | None]:
        """A ring for one transfer, if there is one to spare.

        It is kept for another only if the transfer `finished`. After a break, the caller may still be using it.
        """
        ring = self._take()
        loan = None
        try:
            with contextlib.suppress(OSError):
                loan = Loan(ring, shortcut.Offer()) if ring else None
            yield loan
        finally:
            if loan is not None:
                loan.close()
            if ring is not None:
                with self._lock:
                    self._lent -= 1
                    if finished():
                        self._free.append((time.monotonic(), ring))
                    else:
                        ring.file.close()

    def _take(self) -> _OwnRing | None:
        with self._lock:
            try:
                if not self._free and self._lent >= _MAX_RINGS:
                    return None
                ring = self._free.pop()[1] if self._free else _OwnRing()
            except OSError:
                return None
            self._lent += 1
            return ring

    def trim(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        with self._lock:
            while self._free and time.monotonic() - self._free[0][0] >= idle_seconds:
                self._free.pop(0)[1].file.close()
