"""`restore`: taking a tensor back to the last value that was computed of it."""

from __future__ import annotations

import gc
from typing import Any, TypeVar

from farside.array_api.tensor import Tensor
from farside.core.errors import DTypeError, FailedPreconditionError
from farside.core.waiting import bounded, holding
from farside.ops.table import OPS
from farside.runtime import (
    SCOPE,
    Handle,
    Operand,
    RemoteHandle,
    Row,
    apply,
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
    new = _last_value(old, parts) if failed else old
    root._recall()  # A view may have failed by itself.
    root._h = new
    if failed and not _is_used(old, parts):
        for part in failed:
            drop_leftover(part)


def _settles_well(part: Any) -> bool:
    part.settle()
    return bool(part.debug_info().state == "ready")


def _last_value(old: Any, parts: Any) -> Handle:
    executor = executor_for(context_of(parts[0].device), SCOPE.get())
    sources, likeness = sources_of(old, executor.deadline(None))
    # Its next write is in place only in the queue that has it, so it goes to this executor's, if that takes ops.
    aside = executor.errors is not None
    values = []
    for own, (source, leftover) in zip(parts, sources, strict=True):
        home = own if own.epoch.queue.reachable else source  # Another replica stands in for one that is lost.
        whole = source is home and not leftover
        value = source if whole else hand_over(source, home.device, leftover=leftover, aside=aside)
        value.code, value.at = own.code, own.at
        values.append(value)
    new: Any = values[0]
    if isinstance(old, Row):
        new = object.__new__(type(old))
        Row.__init__(new, old.device, likeness[0], likeness[1], likeness[2], tuple(values))
    if new.spec.shape != old.spec.shape and new.spec.nbytes == old.spec.nbytes:  # A reshape did not run either.
        (new,) = apply(OPS["reshape"], (new,), {"shape": old.spec.shape}, new.device)
        new.wait()
    return new  # type: ignore[no-any-return]


def _is_used(old: Handle, parts: Any) -> bool:
    """Whether another tensor has the handle, or shares a part with it."""
    holders = gc.get_referrers(old, *parts)
    rows = gc.get_referrers(*[holder for holder in holders if type(holder) is tuple])
    return any(isinstance(x, Operand) for x in holders) or any(isinstance(x, Row) and x is not old for x in rows)
