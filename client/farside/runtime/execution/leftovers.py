"""What a worker keeps of a tensor when a write to it does not run, and whether the tensor can go back to that."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from farside.core.call_site import format_site, user_frame
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.core.waiting import Deadline
from farside.core.wire.protocol import INHERIT, pack_triple
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.execution.row import Row
from farside.runtime.execution.sequencer import Sequencer
from farside.runtime.handles import Handle, Operand
from farside_protos import worker_pb2 as pb

_REMEMBERED_WRITES = 256


def bequeath(old: Any, new: Any) -> None:
    """Say that `new`, which has just been issued, replaces `old` as a tensor's value."""
    if isinstance(new, Row) and type(old) is type(new) and old.device is new.device and old is not new:
        if history := getattr(old, "spared", ()):
            new.spared = (*getattr(new, "spared", (0,)), *history[:_REMEMBERED_WRITES])
        for pair in zip(old.parts, new.parts, strict=True):
            bequeath(*pair)
    elif type(old) is type(new) is RemoteHandle and old is not new and new.epoch.queue.inherits:
        queue = new.epoch.queue
        source: Any
        if old.epoch.queue is queue:
            source, since = old, getattr(old, "since", old.id)
        else:
            kept = (old.copies or {}).get(queue)
            source, since = kept and kept.get(), 0
        if source is not None and old.spec == new.spec:
            new.since, new.epoch.last_write = since, new.id
            new.code, new.at = old.code, old.at
            new.epoch.append(pack_triple(INHERIT, new.id, source.id))


def _missed(part: Any, deadline: Deadline) -> int:
    """How many writes the value that can be had of a part lacks."""
    if part.id <= part.epoch.good:
        part.check()
        return 0
    epoch, queue = part.epoch, part.epoch.queue
    queue.check_reachable()
    queue.worker.require_keeping("keep the last value of a tensor")
    if hasattr(part, "since"):
        fetch = pb.Fetch(queue=queue.id, tensor=part.id, spec_only=True, leftover=True)
        if missed := queue.worker.fetch(queue.session, fetch, deadline).missed:
            return int(missed)
    raise FailedPreconditionError(
        f"this tensor cannot be restored, because no value of it was ever computed: {epoch.explain(part.id)}"
    )


def sources_of(handle: Handle, deadline: Deadline) -> list[tuple[Any, bool]]:
    """For each part of a settled tensor: the part to take its value from, and whether that is a leftover."""
    parts = handle.parts or (handle,)
    missed = [_missed(part, deadline) for part in parts]
    sources = [(part, bool(count)) for part, count in zip(parts, missed, strict=True)]
    if handle.device._lays_out and handle.layout.axis is None:
        least = min(missed)
        return [own if n == least else sources[missed.index(least)] for own, n in zip(sources, missed, strict=True)]
    spared = getattr(handle, "spared", ())

    def stands_at(goal: int) -> bool:
        """Whether the writes that lie between each part's state and this one left that part alone."""
        return all(
            write < len(spared) and spared[write] >> n & 1
            for n, count in enumerate(missed)
            for write in range(min(count, goal), max(count, goal))
        )

    if not any(map(stands_at, range(min(missed), max(missed) + 1))):
        counts = ", ".join(f"{count} on {part.device}" for part, count in zip(parts, missed, strict=True))
        raise FailedPreconditionError(
            f"this tensor cannot be restored, because its shards have missed different numbers of writes ({counts}), "
            "and together are no value that it ever had. To keep a value through any error, keep a copy or publish it"
        )
    return sources


def restorable(sequencer: Sequencer, deadline: Deadline) -> list[tuple[weakref.ref[Any], str]]:
    """The tensors that a write of this executor has left unreadable and that can be restored, with words for each."""
    found = []
    names = {id(value): name for name, value in list(user_frame().f_globals.items()) if not name.startswith("_")}
    for tensor in [
        x for x in gc.get_objects() if issubclass(type(x), Operand) and type(x) is not Operand and not x._origin
    ]:
        handle = getattr(tensor, "_h", None)
        if isinstance(handle, RemoteHandle) or (isinstance(handle, Row) and handle.specs is None):
            parts = [part for part in handle.parts or (handle,) if isinstance(part, RemoteHandle)]
            if any(part.epoch.sequencer is sequencer and part.has_leftover() for part in parts) and _can(
                handle, deadline
            ):
                name = f"{names[id(tensor)]}, " if id(tensor) in names else ""
                spec, site = handle.spec, format_site(parts[0].code, parts[0].at)
                found.append((weakref.ref(tensor), f"{name}{spec.dtype} of shape {spec.shape}, made at {site}"))
    return found


def _can(handle: Any, deadline: Deadline) -> bool:
    try:
        return bool(getattr(handle, "since", 0) or sources_of(handle, deadline))
    except FarsideError:
        return False
