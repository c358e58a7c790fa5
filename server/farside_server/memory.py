"""The worker's memory limit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from farside.core.errors import ResourceExhaustedError
from farside.core.units import format_bytes

TENSOR_OVERHEAD = 200  # an array object and its entry in a store, so that empty tensors are not free
_DEFAULT_SHARE = 0.75  # the rest is for kernels' temporaries, buffers and the system


def _cgroup_limits() -> Iterator[int]:
    root = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for group in (Path(path), *Path(path).parents):
                    with contextlib.suppress(OSError, ValueError):
                        yield int((root / controllers / group.relative_to("/") / name).read_text())


def default_limit() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([physical, *_cgroup_limits()]) * _DEFAULT_SHARE)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_free_memory() -> None:
    """Give the system what glibc has kept of freed tensors."""
    if trim := _malloc_trim():
        trim(0)


class MemoryBudget:
    """Refuses an allocation that would take the worker past its limit.

    Frees are not tracked, which would cost every op something. The budget adds up allocations until they seem to pass
    the limit, and only then counts what is really held.
    """

    def __init__(self, limit: int, held: Callable[[], int], make_room: Callable[[object], bool]) -> None:
        self.limit = limit
        self._held = held
        self._make_room = make_room  # frees what it can of other sessions, and says whether to look again
        self._lock = threading.Lock()
        self._at_most = 0
        self._promised = 0  # reserved, and not yet where `held` would find it

    def offers(self, nbytes: int) -> bool:
        """Reserve memory if it is free. Call `settle` with the same number once it is in a store, or is not needed."""
        with self._lock:
            if self._at_most + nbytes > self.limit:
                self._at_most = self._held() + self._promised
            if self._at_most + nbytes > self.limit:
                return False
            self._at_most += nbytes
            self._promised += nbytes
            return True

    def reserve(self, nbytes: int, session: object) -> None:
        """As `offers`, but make room if need be, and raise if that is not enough."""
        while not self.offers(nbytes):
            if nbytes > self.limit or not self._make_room(session):
                what = format_bytes(nbytes) if nbytes else "the result"
                raise ResourceExhaustedError(
                    f"cannot allocate {what}: the worker holds {format_bytes(self._at_most)} and its memory limit is "
                    f"{format_bytes(self.limit)}; drop some tensors, or raise --memory-limit"
                )

    def settle(self, nbytes: int) -> None:
        with self._lock:
            self._promised -= nbytes

    def note(self, nbytes: int) -> None:
        """Count memory that may have been allocated without asking."""
        with self._lock:
            self._at_most += nbytes
