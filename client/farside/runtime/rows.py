"""The handle of a value that has a part on each of several devices."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.runtime.handles import DebugInfo, Handle
from farside.runtime.interceptors import VirtualDevice

_WORST_FIRST = ("failed", "lost", "discarded", "pending", "ready")
_ALONE = max(map(sys.getrefcount, (object(),)))  # measured, because it differs between Python versions


class Row(Handle):
    __slots__ = ("device", "epochs", "identity", "parts", "words")

    device: VirtualDevice
    # For `Joint`, so that it need not look at each part: their epochs when it last did, and their ids as words.
    epochs: tuple[Any, ...] | None
    words: Iterable[bytes]

    def __init__(self, device: VirtualDevice, spec: TensorSpec, parts: tuple[Handle, ...] = ()) -> None:
        self.device = device
        self.spec = spec
        self.parts = parts
        self.copies = self.epochs = None
        self.identity = object()

    def alone(self) -> bool:
        """Whether nothing else holds any of the parts."""
        return max(map(sys.getrefcount, self.parts)) == _ALONE

    def wait(self, timeout: float | None = None) -> None:
        wait_for(self.parts, timeout=timeout)

    def debug_info(self) -> DebugInfo:
        return self._summary(self.parts)

    def _summary(self, parts: Iterable[Handle]) -> DebugInfo:
        infos = [part.debug_info() for part in parts]
        sizes = [info.nbytes for info in infos if info.nbytes is not None]
        state = min((info.state for info in infos), key=_WORST_FIRST.index)
        return DebugInfo(state, sum(sizes) if len(sizes) == len(infos) else None, self.device.name)


@bounded
def wait_for(handles: Iterable[Handle], *, timeout: float | None) -> None:
    for handle in handles:
        handle.wait()
