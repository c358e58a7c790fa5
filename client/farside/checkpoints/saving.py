"""`save`.

The tensors of one worker go into one file, which replaces the old one at a stroke. With several workers, each first
writes a part under a name never used before. Then an index that names the parts replaces the file, which is the one
step that changes what a reader sees, and only after it are the old parts deleted.

That step takes two ops. The first claims the path, and the second, which replaces the file unless a later claim has
been used, is issued only when the first has answered. So whatever a save that raised has left under way, its claim is
older than that of any save that follows. Only a caller who is still waiting claims again.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from farside.array_api.tensor import TensorLike
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, file_device
from farside.core.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    DTypeError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
)
from farside.core.waiting import bounded
from farside.ops.files import kernels
from farside.ops.files.safetensors_format import METADATA
from farside.ops.state import TO_DEVICE
from farside.runtime import Call, Device, Handle, LocalHandle, RemoteDevice, RemoteHandle, context_of_inputs, to_handles

__all__ = ["save"]

_ATTEMPTS = 64  # each but the last loses to another save to the same path


@bounded
def save(path: PathLike, tensors: Mapping[str, TensorLike], *, timeout: float | None = None) -> None:
    """Write tensors and variables as safetensors, each on the worker that holds it, and return once they are durable.

    If anything fails, one of the tensors included, this raises and what was at `path` stays whole.
    """
    target = encode_path(path)
    if target.lower().endswith((b".npy", b".npz")):
        raise InvalidArgumentError(f"save writes safetensors, so {path!s:.200} would mislead; end it in .safetensors")
    handles = _handles(tensors)
    for handle in handles.values():
        handle.wait()
        handle.known_spec()
    shares = _shares(handles)
    first = next(iter(shares))
    lost: list[dict[Device, bytes]] = []
    with FileOps(first) as file_ops:
        for _ in range(_ATTEMPTS):
            if len(shares) == 1:
                if _publish(file_ops, [_write(first, target, handles)]):
                    return
            elif parts := _save_in_parts(file_ops, target, tuple(handles), shares):
                lost.append(parts)
            else:
                for parts in lost:  # not sooner, since one of several copies of their index may have been written
                    _discard(file_ops, parts)
                return
    raise FailedPreconditionError(f"cannot save {path!s:.200}: other saves keep replacing it first; use another path")


def _handles(tensors: Mapping[str, Any]) -> dict[str, Handle]:
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"save takes a dict of tensors by name, such as {{'x': x}}, not {type(tensors).__name__}")
    handles: dict[str, Handle] = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise DTypeError(f"the name of a tensor is a string, not {name!r:.80}")
        if name == METADATA or name.encode(errors="replace").decode() != name:
            raise InvalidArgumentError(f"safetensors cannot hold a tensor named {name!r:.80}; choose another name")
        if isinstance(tensor, Mapping):
            raise DTypeError(f"cannot save {name!r}, which is a dict; flatten it, with names such as '{name}/weights'")
        try:
            # A variable's value is taken here, in order with the caller's updates.
            (handle,) = to_handles(TO_DEVICE, (tensor,), keep=False)
        except DTypeError as error:
            if error.op is not None:
                raise
            raise DTypeError(f"cannot save {name!r}: {error.message}") from None
        if handle.layout is not None and handle.layout.axis is None:  # replicated on a mesh
            handle = min(handle.parts, key=lambda part: part.debug_info().state == "lost")
        if not isinstance(handle, LocalHandle | RemoteHandle):
            raise InvalidArgumentError(
                f"cannot save {name!r}, which has no one value on a real device; "
                "unpack a parallel tensor, take the shards of a split one, and call save outside a traced function"
            )
        handles[name] = handle
    return handles


def _shares(handles: dict[str, Handle]) -> dict[Device, dict[str, Handle]]:
    """What each worker writes, by one of its devices. Tensors of the client's go with the first worker's."""
    context_of_inputs(list(handles.values()))
    devices = {handle.device.worker: handle.device for handle in handles.values() if isinstance(handle, RemoteHandle)}
    if not devices:
        return {file_device(None): handles}
    first = next(iter(devices.values()))
    shares: dict[Device, dict[str, Handle]] = {}
    for name, handle in handles.items():
        device = devices[handle.device.worker] if isinstance(handle, RemoteHandle) else first
        shares.setdefault(device, {})[name] = handle
    return shares


def _write(device: Device, path: bytes, handles: dict[str, Handle]) -> Call:
    return Call(kernels.write, tuple(handles.values()), {"path": path, "names": tuple(handles)}, device)


def _publish(file_ops: FileOps, writes: list[Call]) -> bool:
    """Claim the path of each write, and then run them. False if another save came in between."""
    for write in writes:
        assert isinstance(write.device, Device)
        if isinstance(write.device, RemoteDevice) and write.device.worker.abilities.lack([kernels.claim]):
            continue  # a worker of the first release
        claim = file_ops.ask(kernels.claim, write.device, path=write.attrs["path"])
        write.attrs = {**write.attrs, "claim": tuple(claim)}
    return False not in file_ops.ask_all(writes)


def _save_in_parts(
    file_ops: FileOps, path: bytes, names: tuple[str, ...], shares: dict[Device, dict[str, Handle]]
) -> dict[Device, bytes] | None:
    """Gives the parts if another save kept their index out. They are not used again, as that may have deleted them."""
    token = os.urandom(8).hex()
    files = {device: f"{token}-{number}.safetensors" for number, device in enumerate(shares)}
    folder = file_ops.ask(kernels.parts_folder, next(iter(shares)), path=path)
    paths = {device: encode_path(f"{folder}/{file}") for device, file in files.items()}
    try:
        file_ops.run([_write(device, paths[device], share) for device, share in shares.items()])
        # One worker for each distinct data directory. Were two to write the index to one, the second might bring it
        # back after a later save had replaced it and deleted its parts.
        keepers: list[Device] = []
        for device in shares:
            if not any(file_ops.ask(kernels.exists, device, path=paths[keeper]) for keeper in keepers):
                keepers.append(device)
    except FarsideError as error:
        if not isinstance(error, DeadlineExceededError):
            _discard(file_ops, paths)
        raise
    index = tuple([(file, device.worker.task) for device, file in files.items() if isinstance(device, RemoteDevice)])
    attrs = {"path": path, "names": names, "index": index}
    try:
        return None if _publish(file_ops, [Call(kernels.write, (), attrs, keeper) for keeper in keepers]) else paths
    except AlreadyExistsError:
        if len(keepers) == 1:  # after any other failure, an index that needs the parts may have been written
            _discard(file_ops, paths)
        raise


def _discard(file_ops: FileOps, parts: dict[Device, bytes]) -> None:
    for device, part in parts.items():
        with contextlib.suppress(FarsideError):
            file_ops.ask(kernels.rmtree, device, path=part)
