"""`restore`: taking a tensor back to the last value that was computed of it."""

from __future__ import annotations

import gc
from typing import Any, TypeVar

from farside.array_api.tensor import Tensor
from farside.core.errors import DTypeError, FailedPreconditionError
from farside.core.waiting import bounded, holding
from farside.runtime import (
    SCOPE,
    Handle,
    Operand,
    RemoteHandle,
    Row,
    context_of,
    drop_leftover,
    executor_for,
    hand_over,
    sources_of,
)

__all__ = ["restore"]

T = TypeVar("T", bound=Tensor)


@bounded
def restore(t: T, /, *, timeout: float | None = None) -> T:
    """Bind a tensor whose writes have failed or been discarded to the last value that was computed, and return it.

    For a view, that goes for its base and all the other views too. A tensor that is whole is left as it is.
    """
    if not isinstance(t, Tensor):
        raise DTypeError(f"restore takes a tensor, not {type(t).__name__}")
    root = t._root()
    if root._h.trace is not None:
        raise FailedPreconditionError("a traced tensor has no value to restore; call restore outside the function")
    holding([root._lock()], lambda: _restore(root))
    return t


def _restore(root: Any) -> None:
    old = root._h
    parts = old.parts or (old,)
    if not all(isinstance(part, RemoteHandle) for part in parts):
        return
    failed = [part for part in parts if not _settles_well(part)]
    if not failed:
        return
    # Its next write is in place only in the queue that has it, so it goes to this executor's, if that takes ops.
    executor = executor_for(context_of(parts[0].device), SCOPE.get())
    aside, sources = executor.errors is not None, sources_of(old, executor.deadline(None))
    values = [
        own if source is own and not leftover else hand_over(source, own.device, leftover=leftover, aside=aside)
        for own, (source, leftover) in zip(parts, sources, strict=True)
    ]
    for own, value in zip(parts, values, strict=True):
        value.code, value.at = own.code, own.at
    new: Handle = values[0]
    if isinstance(old, Row):
        new = object.__new__(type(old))
        Row.__init__(new, old.device, old.spec, old.key, old.form, tuple(values))
    root._recall()
    root._h = new
    if not any(isinstance(holder, Operand) for holder in gc.get_referrers(old, *failed)):
        for part in failed:
            drop_leftover(part)


def _settles_well(part: Any) -> bool:
    part.settle()
    return bool(part.debug_info().state == "ready")
