"""Tensors that the workers keep under names, for any client.

No worker is in charge of a name. Each part carries a version, and a lookup takes the highest of which it finds all the
parts. A publication withdraws the earlier ones only when it is complete, so one that is cut short loses nothing.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, numpy_namespace, wrap
from farside.core.dtypes import as_dtype
from farside.core.errors import (
    DTypeError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline, bounded
from farside.core.wire.codec import decode_failure
from farside.core.wire.protocol import MAX_NAME_BYTES
from farside.mesh.copies import assemble
from farside.mesh.device import Mesh
from farside.runtime import (
    SCOPE,
    VIRTUAL,
    ContextState,
    Handle,
    RemoteDevice,
    RemoteHandle,
    RemoteWorker,
    adopt,
    ask_all,
    default_device,
)
from farside_protos import keeping_pb2 as kp
from farside_protos import worker_pb2 as pb

_Found: TypeAlias = list[tuple[RemoteWorker, kp.Part]]

_LATEST = (1 << 64) - 1
_RANDOM_BITS = 20  # of a version, after the milliseconds, for clients that publish at the same moment
_TIDY_SECONDS = 1.0
_MOST_SHOWN = 10


def _check(name: Any) -> None:
    if not isinstance(name, str):
        raise DTypeError(f"a published tensor's name is text, not {type(name).__name__}")
    try:
        size = len(name.encode())
    except UnicodeError:
        raise InvalidArgumentError(f"the name {name[:80]!r} is not valid Unicode") from None
    if not 0 < size <= MAX_NAME_BYTES:
        raise InvalidArgumentError(f"a name takes 1 to {MAX_NAME_BYTES} bytes in UTF-8, and this one takes {size}")


def _run(workers: Sequence[RemoteWorker], errand: kp.Errand, deadline: Deadline) -> _Found:
    found = []
    replies = ask_all(workers, pb.Query.PUBLISHED, deadline, [errand.SerializeToString()] * len(workers))
    for worker, reply in zip(workers, replies, strict=True):
        if reply.value.HasField("failure"):
            raise decode_failure(reply.value.failure)
        found += [(worker, part) for part in kp.Parts.FromString(reply.payload).parts]
    return found


def _everywhere(context: ContextState, errand: kp.Errand, deadline: Deadline) -> _Found:
    """On the workers that are up. One that is too old to know of names has none."""
    workers = [x for x in context.roster.workers if x.welcome.abilities.keeps_data and not x.status.outage]
    return _run(workers, errand, deadline)


def _withdrawal(name: str, oldest: int, newest: int) -> kp.Errand:
    return kp.Errand(kind=kp.Errand.WITHDRAW, part=kp.Part(name=name, version=newest), oldest=oldest)


def _parts_of(context: ContextState, t: Any) -> tuple[Handle, Sequence[RemoteHandle]]:
    if SCOPE.get().last_interceptor()._stream_token is not None:
        raise FailedPreconditionError("a traced function cannot publish; publish its result")
    if not isinstance(t, Tensor) or t.device.is_local:
        device = default_device()
        if device.is_local:
            raise InvalidArgumentError(
                f"only what is on a worker can be published, and this {type(t).__name__} is on the client; "
                "move it with farside.asarray(value, device=...)"
            )
        t = asarray(t, device=device)
    handle = t._handle()
    parts: Any = handle.parts or (handle,)
    if not (isinstance(t.device, RemoteDevice | Mesh) and all(isinstance(part, RemoteHandle) for part in parts)):
        raise InvalidArgumentError(f"a tensor on {t.device} cannot be published; publish one on a worker or a mesh")
    if parts[0].device.context is not context:
        raise InvalidArgumentError(
            "this tensor belongs to another context; publish it there, or move it with to_device"
        )
    for part in parts:
        part.device.worker.require_keeping("keep published tensors")
    handle.wait()
    handle.known_spec()
    return handle, parts


@bounded
def publish(context: ContextState, name: str, t: Any, *, timeout: float | None) -> None:
    _check(name)
    deadline = context.lifetime.deadline(None)
    handle, parts = _parts_of(context, t)
    earlier = [part.version for _, part in _everywhere(context, kp.Errand(part=kp.Part(name=name)), deadline)]
    tick = max([time.time_ns() // 10**6, *[(version >> _RANDOM_BITS) + 1 for version in earlier]])
    whole = kp.Part(name=name, version=tick << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS), count=len(parts))
    whole.ndarray = type(t).__name__ == "ndarray" and isinstance(t, Tensor)
    if isinstance(mesh := handle.device, Mesh):
        whole.gather = mesh._gather
        if handle.layout.axis is not None:
            whole.axis = handle.layout.axis
    try:
        for whole.index, part in enumerate(parts):
            errand = kp.Errand(kind=kp.Errand.KEEP, part=whole, queue=part.epoch.queue.id, tensor=part.id)
            part.check()
            _run([part.device.worker], errand, deadline)
    except BaseException:
        with contextlib.suppress(FarsideError):
            _everywhere(context, _withdrawal(name, whole.version, whole.version), Deadline(_TIDY_SECONDS))
        raise
    _everywhere(context, _withdrawal(name, 0, whole.version - 1), deadline)


def _newest_whole(found: _Found) -> _Found | None:
    """The parts of the highest version that can be had, in order. Any one replica will do."""
    versions: dict[int, _Found] = defaultdict(list)
    for worker, part in sorted(found, key=lambda pair: (-pair[1].version, pair[1].index)):
        versions[part.version].append((worker, part))
    whole = (x for x in versions.values() if len(x) == x[0][1].count or not x[0][1].HasField("axis"))
    return next(whole, None)


def _not_found(context: ContextState, name: str, deadline: Deadline) -> FarsideError:
    if outages := [reason for worker in context.roster.workers if (reason := worker.status.outage)]:
        return UnavailableError(f"no worker that is up has all of {name!r}, and {'; '.join(outages)}")
    names = published(context, timeout=deadline.left())
    shown = ", ".join([*map(repr, names[:_MOST_SHOWN]), *["..."] * (len(names) > _MOST_SHOWN)])
    return NotFoundError(f"nothing is published as {name!r}" + (f"; the names are {shown}" if names else ""))


def lookup(context: ContextState, name: str, *, timeout: float | None) -> Tensor:
    _check(name)
    deadline = context.lifetime.deadline(timeout)
    while True:
        found = _everywhere(context, kp.Errand(part=kp.Part(name=name)), deadline)
        if (parts := _newest_whole(found)) is None:
            if found != _everywhere(context, kp.Errand(part=kp.Part(name=name)), deadline):
                continue  # It was being replaced.
            if found and not any(worker.status.outage for worker in context.roster.workers):
                raise UnavailableError(
                    f"only {len({part.index for _, part in found})} of the {found[0][1].count} shards of {name!r} are "
                    "on this context's workers; the others were lost, or are on workers that it does not have"
                )
            raise _not_found(context, name, deadline)
        handles: list[Any] = [_borrow(context, worker, part, deadline) for worker, part in parts]
        if None not in handles:
            break
    first = parts[0][1]
    if first.gather:
        mesh = _mesh_of(tuple([handle.device for handle in handles]), first.gather)
        handles = [assemble(handles, mesh, first.axis if first.HasField("axis") else None)]
    return numpy_namespace().asarray(wrap(handles[0])) if first.ndarray else wrap(handles[0])


def _borrow(context: ContextState, worker: RemoteWorker, part: kp.Part, deadline: Deadline) -> Handle | None:
    """None if it has been withdrawn meanwhile."""
    device = next(x for x in context.devices if x.worker is worker and x.index == part.device)
    ticket = worker.next_upload()
    try:
        if not _run([worker], kp.Errand(kind=kp.Errand.BORROW, part=part, ticket=ticket), deadline):
            return None
        return adopt(device, TensorSpec(tuple(part.shape), as_dtype(part.dtype)), ticket)
    except BaseException:
        worker.session.controls.append(pb.Control(adopt=pb.Adopt(ticket=ticket)))  # which drops it
        worker.hurry()
        raise


def _mesh_of(devices: tuple[RemoteDevice, ...], gather: Any) -> Mesh:
    """The mesh in scope or another of these devices if there is one, so that the tensor goes with those on it."""
    meshes = [SCOPE.get().device, *list(VIRTUAL.values())[::-1]]
    return next((x for x in meshes if isinstance(x, Mesh) and x.devices == devices), None) or Mesh(
        devices, gather=gather
    )


def published(context: ContextState, *, timeout: float | None) -> list[str]:
    return sorted({part.name for _, part in _everywhere(context, kp.Errand(), context.lifetime.deadline(timeout))})


def unpublish(context: ContextState, name: str, *, timeout: float | None) -> None:
    _check(name)
    deadline = context.lifetime.deadline(timeout)
    if not _everywhere(context, _withdrawal(name, 0, _LATEST), deadline):
        raise _not_found(context, name, deadline)
