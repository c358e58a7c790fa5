"""`load`. A worker first describes the file, so that the op which reads it has known outputs like any other."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from farside.array_api.tensor import wrap
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, file_device
from farside.core.dtypes import BFLOAT16, named_dtype
from farside.core.errors import (
    DataLossError,
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.ops.files import kernels, safetensors_format
from farside.ops.mesh.layouts import JOIN
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    DeviceLike,
    Handle,
    RemoteDevice,
    VirtualDevice,
    apply,
    context_of,
    copy_to,
    executor_for,
    within,
)

__all__ = ["load"]

_ATTEMPTS = 20  # a save may replace the file between the description and the read


class _Read(NamedTuple):
    """One tensor, where it was read."""

    pieces: list[Handle]
    axis: int | None  # along which they follow each other, if each device of a mesh has read its own
    device: Device  # that it is for


@bounded
def load(
    path: PathLike, *, device: DeviceLike | Mapping[str, DeviceLike] | None = None, timeout: float | None = None
) -> Any:
    """Read a safetensors or .npz file as a dict of tensors, or a .npy file as a tensor, on the device itself.

    `device` may be a dict, which says which tensors to load and where each goes. On a mesh, each device reads its part.
    """
    encoded = encode_path(path)
    targets: dict[str, Device] | None = None
    if isinstance(device, Mapping):
        if not device:
            raise InvalidArgumentError("device={} names no tensor to load")
        targets = {name: file_device(place, mesh=True) for name, place in device.items()}
        home = min(targets.values(), key=lambda place: place.is_local)
    else:
        home = file_device(device, mesh=True)
    reader = file_device(home)
    scope = SCOPE.get().bare()
    if isinstance(reader, RemoteDevice):
        executor_for(context_of(reader), scope).check_healthy()
    with FileOps(reader) as file_ops:
        loader = _Loader(file_ops, encoded, home)
        loaded = loader.load(targets)
        # The copy within a worker passes a reference, and makes each tensor one of the caller's executor.
        with within(scope):
            tensors = {
                name: wrap(copy_to(pieces[0], place) if axis is None else apply(JOIN, pieces, {"axis": axis}, place)[0])
                for name, (pieces, axis, place) in loaded.items()
            }
    return tensors[""] if loader.found["bare"] else tensors


class _Loader:
    def __init__(self, file_ops: FileOps, path: bytes, home: Device) -> None:
        self._file_ops, self._path, self._home, self._reader = file_ops, path, home, file_device(home)
        self._shown = repr(path.decode(errors="surrogateescape"))
        self.found = self._describe(self._reader, path)

    def _describe(self, device: Device, path: bytes) -> Any:
        return self._file_ops.ask(kernels.describe, device, path=path)

    def load(self, targets: dict[str, Device] | None) -> dict[str, _Read]:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(_Replaced):
                return self._attempt(targets)
        raise FailedPreconditionError(f"cannot load {self._shown}: it keeps being replaced while it is read")

    def _attempt(self, targets: dict[str, Device] | None) -> dict[str, _Read]:
        found = self.found
        self._check_dtypes(found, self._reader, targets)
        if targets is None:
            targets = dict.fromkeys(found["names"], self._home)
        elif absent := targets.keys() - set(found["names"]):
            names = ", ".join(sorted(map(repr, absent)))
            raise NotFoundError(f"{self._shown} has no tensor named {names:.500}; it has {found['names']!s:.500}")
        try:
            handles = self._read(targets)
        except (NotFoundError, FailedPreconditionError):
            self.found = self._describe(self._reader, self._path)
            if self.found != found:
                raise _Replaced from None
            raise
        if lost := targets.keys() - handles.keys():
            raise DataLossError(f"cannot load {self._shown}: it is corrupt, since no part holds {min(lost)!r}")
        return {name: handles[name] for name in targets}

    def _check_dtypes(self, found: Any, holder: Device, targets: dict[str, Device] | None) -> None:
        for name, reason in found["refused"].items():
            if name not in found["tensors"] and (targets is None or name in targets):
                if reason == safetensors_format.refusal(name, "BF16") and isinstance(holder, RemoteDevice):
                    holder._check_able((), [named_dtype(BFLOAT16)])
                raise DTypeError(f"cannot load {self._shown}: {reason}, or name only the others in device={{...}}")

    def _read(self, targets: dict[str, Device]) -> dict[str, _Read]:
        calls = []
        if not self.found["parts"]:
            calls += self._reads(self._path, self.found, self._reader, targets)
        for part, task in self.found["parts"].items():
            if not kernels.is_part_name(part):
                raise DataLossError(f"cannot load {self._shown}: it is corrupt, since it names a part {part!r:.200}")
            path = encode_path(f"{self.found['folder']}/{part}")
            description, holder = self._find(path, task)
            self._check_dtypes(description, holder, targets)
            calls += self._reads(path, description, holder, targets)
        found: dict[str, _Read] = {}
        for call, outputs in zip(calls, self._file_ops.run(calls), strict=True):
            for n, ((name, _, _), handle) in enumerate(zip(call.attrs["tensors"], outputs, strict=True)):
                axis = call.attrs["runs"][n][0] if call.op is kernels.read_runs else None
                found.setdefault(name, _Read([], axis, targets[name])).pieces.append(handle)
        return found

    def _find(self, part: bytes, writer: str) -> tuple[Any, Device]:
        """Describe a part, on a worker that has it. Where workers share no storage, only one does."""
        try:
            return self._describe(self._reader, part), self._reader
        except NotFoundError as error:
            missing = error
        context = self._file_ops.context
        workers = {device.worker.task: device for device in context.devices} if context else {}
        for task in sorted(workers, key=lambda task: task != writer):
            with contextlib.suppress(NotFoundError, PermissionDeniedError, UnavailableError):
                return self._describe(workers[task], part), workers[task]
        raise NotFoundError(
            f"{missing.message}. That is the part of {self._shown} that {writer} wrote; "
            "put it in the data directory of a worker that is up"
        )

    def _reads(self, path: bytes, found: Any, holder: Device, targets: dict[str, Device]) -> list[Call]:
        """The ops that read one file: each tensor on its own device if that sees the file, and else on `holder`."""
        sources = {holder: holder}
        wanted: dict[Device, list[Any]] = {}
        split: dict[Device, list[Any]] = {}  # by mesh: each tensor, with a run for each of its devices
        for name, (shape, dtype) in found["tensors"].items():
            if (target := targets.get(name)) is not None:
                tensor = (name, tuple(shape), named_dtype(dtype))
                if isinstance(target, VirtualDevice) and (runs := target._runs_for(TensorSpec(*tensor[1:]))):
                    split.setdefault(target, []).append((tensor, runs))
                    continue
                if (target := file_device(target)) not in sources:
                    sources[target] = target if self._sees(target, path, found) else holder
                wanted.setdefault(sources[target], []).append(tensor)
        # One op reads one version of a file, but several must be held to the same.
        attrs = {"path": path, "stamp": found["stamp"] if len(wanted) > 1 or split else None}
        calls = [Call(kernels.read, (), {**attrs, "tensors": tuple(own)}, source) for source, own in wanted.items()]
        for mesh, items in split.items():
            tensors, table = zip(*items, strict=True)
            for member, own in zip(mesh._member_devices(), zip(*table, strict=True), strict=True):
                if member is not holder and not self._sees(member, path, found):
                    raise NotFoundError(
                        f"cannot load {self._shown} onto a mesh: each device reads its own part, and {member} does not "
                        f"see the file that {holder} does; share a data directory, or load it there and use shard"
                    )
                calls.append(Call(kernels.read_runs, (), {**attrs, "tensors": tensors, "runs": own}, member))
        return calls

    def _sees(self, device: Device, path: bytes, found: Any) -> bool:
        try:
            return not device.is_local and bool(self._describe(device, path) == found)
        except (NotFoundError, PermissionDeniedError, DataLossError):
            return False


class _Replaced(Exception):
    """The file changed while it was being loaded."""
