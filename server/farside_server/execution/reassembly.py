"""Putting together the instructions that a client has cut across segments."""

from __future__ import annotations

from collections.abc import Callable

from farside.core.errors import InvalidArgumentError
from farside.core.wire import protocol
from farside.core.wire.protocol import WORD


def directive_width(words: memoryview, position: int) -> int:
    """In words. While a DEFINE's own header is cut short, that of the header."""
    word = words[position]
    if word == protocol.FORGET:
        return 1
    if word == protocol.RESUME:
        return 2
    if word == protocol.INHERIT:
        return 3
    if word != protocol.DEFINE:
        raise InvalidArgumentError(f"there is no instruction {word}")
    size = words[position + 2] if position + 2 < len(words) else 0
    if not 0 <= size <= protocol.MAX_SIGNATURE_BYTES:
        raise InvalidArgumentError(f"a signature cannot have {size} bytes")
    return 3 + protocol.padded(size) // WORD


class Reassembly:
    """Runs each instruction as soon as all of it is here, and copies a long one only once."""

    def __init__(self) -> None:
        self.held = 0
        self._pieces: list[bytes] = []
        self._needed = 0

    def feed(self, code: bytes, more: bool, run: Callable[[bytes], tuple[int, int]]) -> None:
        if self._pieces:
            self._pieces.append(code)
            self.held += len(code)
            if more and self.held < self._needed:
                return
            code = b"".join(self._pieces)
            self._pieces, self.held = [], 0
        stopped, width = run(code)
        if width:
            if not more:
                raise InvalidArgumentError("an instruction is cut short")
            self._pieces = [code[stopped * WORD :]]
            self.held, self._needed = len(self._pieces[0]), width * WORD
