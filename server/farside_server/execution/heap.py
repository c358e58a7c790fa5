"""Keeping the process's resident size near what its tensors take, though glibc holds on to memory that was freed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

from farside.core.wire.protocol import MIB

_SLACK = 32 * MIB  # freed memory is worth keeping, since fresh pages cost more than most kernels
_M_ARENA_MAX = -8
_LIMIT_PER_ARENA = 2048 * MIB


@functools.cache
def _glibc(name: str) -> Callable[..., int]:
    """Elsewhere, a function that does nothing."""
    library = ctypes.CDLL(None)
    return getattr(library, name) if hasattr(library, "gnu_get_libc_version") else lambda *arguments: 0


def resident() -> int:
    """The bytes of memory that this process has written to, or 0 if the system does not say."""
    with contextlib.suppress(OSError):
        pages, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        return (pages - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0


def return_free_memory() -> None:
    """Give the system what glibc has kept of freed tensors."""
    _glibc("malloc_trim")(0)


def limit_arenas(limit: int) -> None:
    """glibc gives threads up to eight heaps for each core, and each may keep 64 MiB that not even trimming returns."""
    if "MALLOC_ARENA_MAX" not in os.environ:
        _glibc("mallopt")(_M_ARENA_MAX, min(max(1, limit // _LIMIT_PER_ARENA), 8 * (os.cpu_count() or 1)))


class Heap:
    """Returns freed memory when keeping it would take the process past the limit. Not for two threads at once."""

    def __init__(self, limit: int) -> None:
        self._usual = self._ceiling = resident() + limit + _SLACK
        self._step = max(limit // 32, _SLACK // 4)
        self._unchecked = 0

    def expect(self, nbytes: int) -> None:
        self._unchecked += nbytes
        if self._unchecked < self._step:
            return
        self._unchecked, size = 0, resident() + nbytes
        if size > self._ceiling:
            return_free_memory()
            size = resident() + nbytes
            self._ceiling = size + _SLACK  # what trimming did not return, it will not return next time either
        self._ceiling = max(self._usual, min(self._ceiling, size + _SLACK))
