"""The handle of a value that has a part on each of several devices."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from types import CodeType, MethodType
from typing import Any

from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.core.wire.protocol import pack_word
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import DebugInfo, Handle
from farside.runtime.interceptors import VirtualDevice

_WORST_FIRST = ("failed", "lost", "discarded", "pending", "ready")
_ALONE = max(map(sys.getrefcount, (object(),)))  # measured, because it differs between Python versions


class Row(Handle):
    """Most rows die before anything looks at a part. So the fast path makes no parts, and the row releases them all."""

    __slots__ = (
        "__del__",
        "_parts",
        "at",
        "code",
        "device",
        "epochs",
        "form",
        "id",
        "identity",
        "ids",
        "key",
        "past",
        "spared",
        "specs",
    )

    __del__: Callable[[], object]  # a C callable; see `RemoteHandle`
    device: VirtualDevice
    key: str | None  # equal for two rows of one device only if an op treats them alike; None while sizes are open
    form: Any  # for the device's own use
    # For `Joint`, so that it need not look at each part: their epochs when it last did, and their ids.
    epochs: Any
    ids: Iterable[int]
    # Only of the result of a write: a bit for each part that it left alone, if any, and the tensor's `Past`.
    spared: int
    past: Any
    # Until the parts are made: the id that they all have, where they were made, and their specs.
    id: int
    code: CodeType
    at: int
    specs: Sequence[TensorSpec] | None

    def __init__(
        self, device: VirtualDevice, spec: TensorSpec, key: str | None, form: Any, parts: tuple[Handle, ...]
    ) -> None:
        self.__del__ = int
        self.device, self.spec, self.key, self.form, self._parts = device, spec, key, form, parts
        self.copies = self.epochs = self.specs = None
        self.identity = object()

    @property
    def parts(self) -> tuple[Handle, ...]:
        if self.specs is not None:
            with self.epochs[0].sequencer.lock:
                self._make_parts()
        return self._parts

    @parts.setter
    def parts(self, parts: tuple[Handle, ...]) -> None:
        self._parts = parts

    def _make_parts(self) -> None:
        if self.specs is None:
            return
        parts, changes = [], []
        for epoch, spec in zip(self.epochs, self.specs, strict=True):
            part = RemoteHandle()
            part.__del__ = int  # type: ignore[assignment]
            part.spec, part.copies, part.id, part.epoch = spec, None, self.id, epoch
            part.code, part.at = self.code, self.at
            parts.append(part)
            changes.append((part, "__del__", MethodType(epoch.append, pack_word(-self.id))))
        own: Any = [(self, "_parts", tuple(parts)), (self, "specs", None), (self, "__del__", int)]
        deque(starmap(setattr, changes + own), 0)  # one C call, so that each part has exactly one release

    def alone(self) -> bool:
        """Whether nothing else holds any of the parts."""
        return self.specs is not None or max(map(sys.getrefcount, self._parts)) == _ALONE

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
