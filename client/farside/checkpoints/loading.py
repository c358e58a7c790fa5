"""`load`. A worker first describes the file, so that the op which reads it has known outputs like any other."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from farside.array_api.tensor import wrap
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, file_device
from farside.core.dtypes import named_dtype
from farside.core.errors import (
    DataLossError,
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
)
from farside.core.waiting import bounded
from farside.ops.files import kernels
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    DeviceLike,
    Handle,
    RemoteDevice,
    context_of,
    copy_to,
    executor_for,
    within,
)

__all__ = ["load"]

_ATTEMPTS = 20  # a save may replace the file between the description and the read


@bounded
def load(
    path: PathLike, *, device: DeviceLike | Mapping[str, DeviceLike] | None = None, timeout: float | None = None
) -> Any:
    """Read a safetensors or .npz file as a dict of tensors, or a .npy file as a tensor, on the device itself.

    `device` may be a dict, which says which tensors to load and where each goes.
    """
    encoded = encode_path(path)
    targets: dict[str, Device] | None = None
    if isinstance(device, Mapping):
        if not device:
            raise InvalidArgumentError("device={} names no tensor to load")
        targets = {name: file_device(place) for name, place in device.items()}
        reader = min(targets.values(), key=lambda place: place.is_local)
    else:
        reader = file_device(device)
    scope = SCOPE.get().bare()
    if isinstance(reader, RemoteDevice):
        executor_for(context_of(reader), scope).check_healthy()
    with FileOps(reader) as file_ops:
        loader = _Loader(file_ops, encoded, reader)
        loaded = loader.load(targets)
        # The copy within a worker passes a reference, and makes each tensor one of the caller's executor.
        with within(scope):
            tensors = {name: wrap(copy_to(handle, place)) for name, (handle, place) in loaded.items()}
    return tensors[""] if loader.found["bare"] else tensors


class _Loader:
    def __init__(self, file_ops: FileOps, path: bytes, reader: Device) -> None:
        self._file_ops, self._path, self._reader = file_ops, path, reader
        self._shown = repr(path.decode(errors="surrogateescape"))
        self.found = self._describe(reader, path)

    def _describe(self, device: Device, path: bytes) -> Any:
        return self._file_ops.ask(kernels.describe, device, path=path)

    def load(self, targets: dict[str, Device] | None) -> dict[str, tuple[Handle, Device]]:
        """Each tensor where it was read, and the device that it is for."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(_Replaced):
                return self._attempt(targets)
        raise FailedPreconditionError(f"cannot load {self._shown}: it keeps being replaced while it is read")

    def _attempt(self, targets: dict[str, Device] | None) -> dict[str, tuple[Handle, Device]]:
        found = self.found
        for name, reason in found["refused"].items():
            if targets is None or name in targets:
                raise DTypeError(f"cannot load {self._shown}: {reason}, or name only the others in device={{...}}")
        if targets is None:
            targets = dict.fromkeys(found["names"], self._reader)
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
        return {name: (handles[name], place) for name, place in targets.items()}

    def _read(self, targets: dict[str, Device]) -> dict[str, Handle]:
        calls = []
        if not self.found["parts"]:
            calls += self._reads(self._path, self.found, self._reader, targets)
        for part, task in self.found["parts"].items():
            if not kernels.is_part_name(part):
                raise DataLossError(f"cannot load {self._shown}: it is corrupt, since it names a part {part!r:.200}")
            path = encode_path(f"{self.found['folder']}/{part}")
            calls += self._reads(path, *self._find(path, task), targets)
        return {
            name: handle
            for call, outputs in zip(calls, self._file_ops.run(calls), strict=True)
            for (name, _, _), handle in zip(call.attrs["tensors"], outputs, strict=True)
        }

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
        for name, (shape, dtype) in found["tensors"].items():
            if (target := targets.get(name)) is not None:
                if target not in sources:
                    sources[target] = target if self._sees(target, path, found) else holder
                wanted.setdefault(sources[target], []).append((name, tuple(shape), named_dtype(dtype)))
        # One op reads one version of a file, but several must be held to the same.
        stamp = found["stamp"] if len(wanted) > 1 else None
        return [
            Call(kernels.read, (), {"path": path, "tensors": tuple(tensors), "stamp": stamp}, source)
            for source, tensors in wanted.items()
        ]

    def _sees(self, device: Device, path: bytes, found: Any) -> bool:
        try:
            return not device.is_local and bool(self._describe(device, path) == found)
        except (NotFoundError, PermissionDeniedError, DataLossError):
            return False


class _Replaced(Exception):
    """The file changed while it was being loaded."""
