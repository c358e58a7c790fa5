"""What a worker keeps of a tensor when a write to it does not run, and whether the tensor can go back to that."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from farside.core.call_site import format_site, user_frame
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline
from farside.core.wire.codec import decode_spec
from farside.core.wire.protocol import INHERIT, pack_triple
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.execution.row import Row
from farside.runtime.execution.sequencer import Sequencer
from farside.runtime.handles import Operand
from farside_protos import worker_pb2 as pb

_REMEMBERED_WRITES = 256
_LOOKS = 4


class Past(NamedTuple):
    """The writes that have made a row, counting changes of shape."""

    writes: int = 0
    spared: tuple[int, ...] = ()  # for each of the latest, last first: a bit for each part that it left alone
    shapes: tuple[tuple[int, Any], ...] = ()  # for each change of shape: the writes before it, and the row's likeness


class Source(NamedTuple):
    """Where a part gets its value back from."""

    part: Any
    leftover: TensorSpec | None  # the spec of that part's leftover, or None if it is whole


def bequeath(old: Any, new: Any) -> None:
    """Say that `new`, which has been issued, replaces `old` as a tensor's value. Saying it twice does no harm."""
    if old is new or type(old) is not type(new):
        return
    if isinstance(new, Row) and old.device is new.device:
        writes, spared, shapes = getattr(old, "past", Past())
        if old.spec.shape != new.spec.shape:
            shapes = (*shapes[-_REMEMBERED_WRITES:], (writes, (old.spec, old.key, old.form)))
        latest = getattr(new, "spared", 0)
        new.past = Past(writes + 1, (latest, *spared[:_REMEMBERED_WRITES]) if latest or spared else (), shapes)
        for pair in zip(old.parts, new.parts, strict=True):
            bequeath(*pair)
        if isinstance(first := new.parts[0], RemoteHandle):
            first.epoch.sequencer.joint_writes.append(first.id)
    elif type(new) is RemoteHandle and new.epoch.queue.inherits:
        queue = new.epoch.queue
        if old.epoch.queue is queue:
            source, since = old, getattr(old, "since", old.id)
        else:
            kept = (old.copies or {}).get(queue)
            source, since = kept and kept.get(), 0
        if source is not None:
            new.since, new.epoch.last_write = since, max(new.id, new.epoch.last_write)
            new.code, new.at = old.code, old.at
            new.epoch.append(pack_triple(INHERIT, new.id, source.id))


def _look_at(part: Any, deadline: Deadline) -> tuple[int, Source]:
    """How many writes the value that can be had of a part lacks, and where that is."""
    if part.id <= part.epoch.good:
        part.check()
        return 0, Source(part, None)
    epoch, queue = part.epoch, part.epoch.queue
    queue.check_reachable()
    queue.worker.require_keeping("keep the last value of a tensor")
    for _ in range(_LOOKS * hasattr(part, "since")):
        fetch = pb.Fetch(queue=queue.id, tensor=part.id, spec_only=True, leftover=True)
        if (value := queue.worker.fetch(queue.session, fetch, deadline)).missed:
            return value.missed, Source(part, decode_spec(value.spec))
        queue.worker.query(pb.Query.STATUS, deadline)  # whose answer follows an INHERIT that was still on its way
    raise FailedPreconditionError(
        f"this tensor cannot be restored, because no value of it was ever computed: {epoch.explain(part.id)}"
    )


def sources_of(handle: Any, deadline: Deadline) -> tuple[list[Source], Any]:
    """A source for each part of a settled tensor. For a row, also the spec, key and form that those make up."""
    if not isinstance(handle, Row):
        return [_look_at(handle, deadline)[1]], None
    parts: Any = handle.parts
    writes, spared, shapes = getattr(handle, "past", Past())
    likeness = handle.spec, handle.key, handle.form
    replicated = handle.device._lays_out and handle.layout.axis is None
    at_hand: Any = [part for part in parts if not replicated or part.epoch.queue.reachable] or parts
    found = {part: _look_at(part, deadline) for part in at_hand}
    missed = [count for count, _ in found.values()]
    undone = [earlier for before, earlier in shapes if before >= writes - max(missed)]
    if replicated and not undone:
        best = min(found.values(), key=lambda pair: pair[0])
        own = [found.get(part, best) for part in parts]
        return [source if count == best[0] else best[1] for count, source in own], likeness

    def stands_at(goal: int) -> bool:
        """Whether the writes that lie between each part's state and this one left that part alone."""
        return all(
            write < len(spared) and spared[write] >> n & 1
            for n, count in enumerate(missed)
            for write in range(min(count, goal), max(count, goal))
        )

    if len(at_hand) < len(parts) or not any(map(stands_at, range(min(missed), max(missed) + 1))):
        counts = ", ".join(f"{count} on {part.device}" for part, count in zip(at_hand, missed, strict=True))
        raise FailedPreconditionError(
            f"this tensor cannot be restored, because its shards have missed different numbers of writes ({counts}), "
            "and together are no value that it ever had. To keep a value through any error, keep a copy or publish it"
        )
    return [source for _, source in found.values()], undone[0] if undone else likeness


def restorable(sequencer: Sequencer, deadline: Deadline) -> list[tuple[weakref.ref[Any], str]]:
    """The tensors that a write of this executor has left unreadable and that can be restored, with words for each."""
    found = []
    named = [(name, x) for name, x in list(user_frame().f_globals.items()) if issubclass(type(x), Operand)]
    names = {id(x._origin.root): f"the base of {name}" for name, x in named if x._origin and name[0] != "_"}
    names |= {id(x): name for name, x in named if name[0] != "_"}
    kinds = list(_kinds_of(Operand))
    # A list of all objects would hold the handles too, and a write on another thread would then have to copy.
    for tensor in [x for x in gc.get_referrers(*kinds) if type(x) in kinds and not x._origin]:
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


def _kinds_of(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds_of(kind)


def _can(handle: Any, deadline: Deadline) -> bool:
    try:
        return bool(getattr(handle, "since", 0) or sources_of(handle, deadline))
    except FarsideError:
        return False
