"""What a worker can offer a caller beside gRPC."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from farside.transport.local import shortcut
from farside.transport.local.locality import locality
from farside.transport.local.ring import Loan, RingPool


class Transports:
    def __init__(self) -> None:
        self.port = 0  # gRPC's, once it is bound
        self._rings = RingPool()

    def _is_local(self, theirs: bytes) -> bool:
        return bool(theirs) and theirs == locality(self.port)

    def offer_shortcut(self, theirs: bytes) -> shortcut.Offer | None:
        """A socket for a session's messages, if the caller's locality is this worker's."""
        with contextlib.suppress(OSError):
            return shortcut.Offer() if self._is_local(theirs) else None
        return None

    def lend_ring(self, theirs: bytes, finished: Callable[[], bool]) -> AbstractContextManager[Loan | None]:
        """Shared memory for one transfer, if the caller's locality is this worker's."""
        return self._rings.lend(finished) if self._is_local(theirs) else contextlib.nullcontext()

    def tidy(self) -> None:
        self._rings.trim()

    def close(self) -> None:
        self._rings.trim(0)
