"""Large buffers that are kept when their tensors are freed, since fresh pages cost more than the copy into them."""

from __future__ import annotations

import math
import time
from collections import deque

import numpy as np

from farside.core.dtypes import Array, DType
from farside.core.wire.protocol import MIB
from farside.ops.environment import Borrowed

_LEAST_BYTES = MIB  # the allocator keeps smaller ones by itself
_GRAIN = 64 << 10  # so that the shares of one tensor, which differ by a row, are of one size
_LINGER_SECONDS = 5.0


class Buffers:
    """The idle ones take at most `most` bytes. Not for two threads at once, though a tensor may be freed on any."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._idle: deque[tuple[float, Array]] = deque()  # oldest first
        self._idle_bytes = 0  # changed only by lines with no call in them, which no other thread can interrupt

    def idle_bytes(self) -> int:
        return self._idle_bytes

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = -(-math.prod(shape) * dtype.itemsize // _GRAIN) * _GRAIN
        if not _LEAST_BYTES <= nbytes <= self._most:
            return np.empty(shape, dtype)
        array = np.asarray(Borrowed(self._take(nbytes), shape, dtype, self._keep))
        return array if array.dtype == dtype else array.view(dtype)  # The array interface has no code for bfloat16.

    def _take(self, nbytes: int) -> Array:
        for position, (_, memory) in reversed(list(enumerate(list(self._idle)))):  # the latest is likeliest cached
            if memory.nbytes == nbytes:
                del self._idle[position]
                self._idle_bytes -= nbytes
                return memory
        return np.empty(nbytes, np.uint8)

    def _keep(self, memory: Array) -> None:
        """Runs wherever a tensor dies, so it takes no lock and only appends."""
        if self._idle_bytes + memory.nbytes <= self._most:
            self._idle_bytes += memory.nbytes
            self._idle.append((time.monotonic(), memory))

    def shrink_to(self, nbytes: int) -> None:
        while self._idle and self._idle_bytes > nbytes:
            self._drop_oldest()

    def tidy(self) -> None:
        while self._idle and time.monotonic() - self._idle[0][0] > _LINGER_SECONDS:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        _, memory = self._idle.popleft()
        self._idle_bytes -= memory.nbytes
