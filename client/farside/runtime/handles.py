"""Handles. Each stands for one immutable value on one device; a tensor is a name bound to a handle."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from farside.core.dtypes import Array
from farside.core.errors import FailedPreconditionError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.codec import cached_spec
from farside.ops.binding import is_exclusive
from farside.runtime.devices import LOCAL, Device


@dataclass(frozen=True)
class DebugInfo:
    state: str  # "pending", "ready", "failed", "discarded" or "lost"
    nbytes: int | None  # None while the shape depends on values that are not computed yet
    device: str


class Handle:
    __slots__ = ("copies", "spec")

    spec: TensorSpec
    # They die with this handle. The client's copy is a handle under LOCAL, and a worker's is a `Kept` under its queue.
    copies: dict[Any, Any] | None
    epoch: Any = None  # a `RemoteHandle` has one, and the fast path takes no other kind of handle
    epochs: Any = None  # and a `Row` may have one for each part
    # A Python scalar or NumPy array given as an operand. It has no say in placement, and no policy applies to it.
    literal = False
    lasting = False  # A literal that workers keep a copy of, as they do of a tensor.
    # The memory is the caller's too, so the value can change: it is never cached, and nothing else may view it.
    shared = False
    stands_in = False  # It is ABSENT or `Known`, so an op cannot take it as it is.
    identity: Hashable = None  # what `identity_of` gives in place of the handle itself
    trace: object = None  # the trace in which it stands for a value that is not computed yet
    layout: Any = None  # on a device that lays tensors out: how this one is
    parts: tuple[Handle, ...] = ()  # on a virtual device: the separate values that it is made of

    @property
    def device(self) -> Device:
        raise NotImplementedError

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        """The spec, after waiting for any dimension that depends on values."""
        return self.spec

    def read(self, timeout: float | None = None) -> Array:
        """The value, as a writable array that is the caller's own."""
        raise NotImplementedError

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the value is computed, and raise if it never will be."""

    def share(self) -> Array:
        """The very memory of the value, for export without a copy."""
        raise FailedPreconditionError(f"a tensor on {self.device} has no memory in this process")

    def debug_info(self) -> DebugInfo:
        return DebugInfo("ready", self.spec.nbytes, self.device.name)


class LocalHandle(Handle):
    __slots__ = ("array", "literal", "shared")

    def __init__(self, array: Array, *, literal: bool = False, shared: bool = False) -> None:
        self.spec = cached_spec(array.shape, array.dtype)
        self.copies = None
        self.array = array
        self.literal = literal
        self.shared = shared

    @property
    def device(self) -> Device:
        return LOCAL

    def read(self, timeout: float | None = None) -> Array:
        return self.array.copy()

    def share(self) -> Array:
        if not self.shared:
            if not is_exclusive([self.array]):
                self.array = self.array.copy()
            self.shared = True
            self.copies = None
        return self.array


def identity_of(handle: Handle) -> Hashable:
    """What a tape knows a value by. It keeps alive only a value on the client's own device."""
    epoch = handle.epoch
    return (handle.identity or handle) if epoch is None else (epoch.queue, handle.id)  # type: ignore[attr-defined]


class _Absent(Handle):
    __slots__ = ()

    stands_in = True


ABSENT: Handle = _Absent()  # what an operand holds while it has to work out its value


class Operand:
    """The base of tensors and variables: something that has a handle."""

    __slots__ = ("_h",)

    _h: Handle
    _origin: Any = None  # of a view. If that has a `cut`, the fast path takes that of its `root`, with its `words`.

    def _handle(self) -> Handle:
        return self._h
