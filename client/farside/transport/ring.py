"""Shared memory for large tensors between processes of one user on one Linux host.

The worker makes a ring of slots and offers it on the transfer's gRPC stream, which then carries only "slot filled" and
"slot free". The memory is an anonymous file that the caller opens through the worker's /proc entry. So it has no name
to leave behind however either process ends, and the kernel shows it to no other user.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import mmap
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.transport.chunks import pieces
from farside_protos import worker_pb2 as pb

SLOTS = 4
SLOT_BYTES = 4 << 20
MIN_SHARED_BYTES = 1 << 20  # below this the extra round trip costs more than it saves
_RING_BYTES = SLOTS * SLOT_BYTES
_MAX_RINGS = 8
_IDLE_SECONDS = 2.0


@functools.cache
def _place() -> bytes:
    try:
        parts = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid()]
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        return b""
    return repr(parts).encode() if hasattr(os, "memfd_create") else b""


def locality(port: int) -> bytes:
    """Equal in a worker on this port and a caller that dials it directly, if the two can share memory. Else empty.

    A caller that goes through a proxy or a tunnel dials another port, and its tensors take the route that it chose.
    """
    if os.environ.get("FARSIDE_SHARED_MEMORY", "1").strip().lower() in ("0", "false", "no", "off") or not _place():
        return b""
    return hashlib.blake2b(_place() + str(port).encode(), digest_size=16).digest()


class Ring:
    """Unmapped when the last reference goes, so that no thread can be left with a dangling view."""

    def __init__(self, descriptor: int, offer: pb.Ring) -> None:
        self.offer = offer
        self._slots = np.frombuffer(mmap.mmap(descriptor, _RING_BYTES), np.uint8).reshape(SLOTS, SLOT_BYTES)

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

    def fill(self, array: Array, offset: int, await_slot: Callable[[], bool]) -> Iterator[pb.Chunk]:
        """Copy an array in, giving the notice for each slot. `await_slot` blocks until one is free, or says to stop."""
        size = min(SLOT_BYTES, max(MIN_SHARED_BYTES // 2, -(-array.nbytes // SLOTS)))
        for count, (position, data) in enumerate(pieces(np.asarray(array), offset, size)):
            if count >= SLOTS and not await_slot():
                return
            np.copyto(self._slots[count % SLOTS, : len(data)], np.frombuffer(data, np.uint8))  # frees the GIL
            yield pb.Chunk(filled=pb.Filled(offset=position, slot=count % SLOTS, size=len(data)))

    def view(self, filled: pb.Filled) -> memoryview:
        if filled.slot >= SLOTS or filled.size > SLOT_BYTES:
            raise InvalidArgumentError(f"there is no slot {filled.slot} of {filled.size} bytes")
        return self._slots[filled.slot, : filled.size].data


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
        self.port = 0
        self._lock = threading.Lock()
        self._free: list[tuple[float, _OwnRing]] = []
        self._lent = 0

    @contextlib.contextmanager
    def lend(self, theirs: bytes, finished: Callable[[], bool]) -> Iterator[Ring | None]:
        """A ring for one transfer, if the caller can share one and there is one to spare.

        It is kept for another only if the transfer `finished`. After a break, the caller may still be using it.
        """
        ring = self._take() if theirs and theirs == locality(self.port) else None
        try:
            yield ring
        finally:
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
