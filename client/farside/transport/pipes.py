"""The two interfaces that a transport implements: one for messages, and one for the bytes of a large tensor.

A pipe is one end of one connection, and is the same thing at both ends. It knows nothing of what it carries, and it
never reconnects. When it breaks, the session or the transfer that was using it goes on in another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError

Count: TypeAlias = Callable[[int], None]  # is told the size of each piece that moves

_BLOCK_BYTES = 1 << 20  # an array that is not contiguous is copied this much at a time


class MessagePipe(Protocol):
    """Carries whole messages, in order. Any thread may send or stop, and one thread receives."""

    def send(self, message: bytes) -> None:
        """Never raises. A message that cannot be sent ends the pipe."""

    def receive(self) -> bytes | None:
        """Wait for the next message. Once the pipe has ended it gives None, or raises if it knows the reason."""

    def stop(self) -> None:
        """End the pipe, and wake the threads that are waiting on it."""


class BulkPipe(Protocol):
    """Carries the bytes of a tensor, in row-major order. If the pipe breaks, each method may end early in silence."""

    @property
    def name(self) -> str:
        """For the log."""

    def send_tensor(self, array: Array, offset: int, count: Count) -> None:
        """Send the bytes from `offset` on. The array may be read until the receiver has them all."""

    def receive_tensor(self, sink: Sink, count: Count) -> None:
        """Fill the rest of the sink."""


class Call(MessagePipe, BulkPipe, Protocol):
    """One exchange with a worker. Its messages agree on a transfer, whose bytes it can also carry."""

    def peek(self) -> bytes | None:
        """Wait for the next message, and leave it to be received."""

    def when_over(self, callback: Callable[[], None]) -> None:
        """Have a function called once the call has ended for any reason, which may be at once."""


class Sink:
    """A contiguous array that is being filled from the front, by one thread at a time."""

    def __init__(self, array: Array, held: int = 0) -> None:
        self._array = array
        self.nbytes = array.nbytes
        self.held = held

    @property
    def full(self) -> bool:
        return self.held == self.nbytes

    def room(self) -> Array:
        """The bytes that are still to be filled. Whoever writes to them adds to `held`."""
        return self._array.reshape(-1).view(np.uint8)[self.held :]

    def write(self, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        if offset != self.held or end > self.nbytes:
            raise InvalidArgumentError(
                f"a chunk covers bytes {offset} to {end}, but the next of {self.nbytes} is {self.held}"
            )
        np.copyto(self.room()[: len(data)], np.frombuffer(data, np.uint8))  # which lets other threads run
        self.held = end

    def close(self) -> None:
        """Let go of the array, so that it does not seem shared while someone still has the sink."""
        del self._array


def _blocks(array: Array) -> Iterator[Array]:
    """Consecutive parts of an array in row-major order, each contiguous or else small enough to copy."""
    if array.flags.c_contiguous or array.nbytes <= _BLOCK_BYTES:
        yield array
    elif (row := array.nbytes // len(array)) > _BLOCK_BYTES:
        for part in array:
            yield from _blocks(part)
    else:
        step = _BLOCK_BYTES // row
        for start in range(0, len(array), step):
            yield array[start : start + step]


def pieces(array: Array, offset: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """The bytes of an array from an offset on, as pieces of at most `size` with their offsets."""
    position = 0
    for block in _blocks(np.asarray(array)):
        if position + block.nbytes > offset:
            data = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
            for start in range(max(0, offset - position), len(data), size):
                yield position + start, data[start : start + size]
        position += block.nbytes
