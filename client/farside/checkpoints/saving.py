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
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any, Literal

from farside.checkpoints import zarr_saving
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, has_op, writers
from farside.checkpoints.gathering import Saved, gather
from farside.core.call_site import warn
from farside.core.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    FarsideError,
    InvalidArgumentError,
)
from farside.core.waiting import bounded
from farside.ops.files import kernels
from farside.ops.shapes import choice
from farside.runtime import Call, Device, Handle, RemoteDevice

__all__ = ["save"]

_ENDINGS = ("csv", "h5", "hdf5", "nc", "parquet", "safetensors", "zarr")  # that promise a format
_ATTEMPTS = 64  # each but the last loses to another save to the same path


@bounded
def save(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    format: Literal["safetensors", "zarr"] = "safetensors",
    timeout: float | None = None,
) -> None:
    """Write tensors, variables and random streams, each by the worker that holds it, and return once they are durable.

    If anything fails, one of the tensors included, this raises and what was at `path` stays whole.
    """
    target = encode_path(path)
    choice(format, "format", "safetensors", "zarr")
    ending = os.path.splitext(os.fsdecode(path).rstrip("/"))[1][1:].lower()
    if ending in ("npy", "npz"):
        raise InvalidArgumentError(f"save writes {format}, so {path!s:.200} would mislead; end it in .{format}")
    if ending != format and ending in _ENDINGS:
        warn(f"{path!s:.200} is being saved as {format}; save writes only format='safetensors' or format='zarr'")
    if format == "zarr":
        return zarr_saving.save(target, *gather(tensors))
    arrays, states = gather(tensors)
    handles, split = _keyed(arrays)
    extras = {key: value for key, value in {"split": split, "streams": states}.items() if value}
    writer = writers(handles.values())
    shares: dict[Device, dict[str, Handle]] = {writer(None): {}}
    for key, handle in handles.items():
        shares.setdefault(writer(handle), {})[key] = handle
    for device in shares:
        if extras and isinstance(device, RemoteDevice):  # Any of them may have to write the index, after the parts.
            device._check_able([kernels.write_extras], ())
    lost: list[dict[Device, bytes]] = []
    with FileOps(writer(None)) as file_ops:
        for _ in range(_ATTEMPTS):
            if len(shares) == 1 and not split:
                if _publish(file_ops, [_write(writer(None), target, handles, extras)]):
                    return
            elif parts := _save_in_parts(file_ops, target, tuple(arrays), shares, extras):
                lost.append(parts)
            else:
                for parts in lost:  # not sooner, since one of several copies of their index may have been written
                    _discard(file_ops, parts)
                return
    raise FailedPreconditionError(f"cannot save {path!s:.200}: other saves keep replacing it first; use another path")


def _keyed(arrays: dict[str, Saved]) -> tuple[dict[str, Handle], dict[str, Any]]:
    """Each piece by its name in its file, and what the index says of the arrays that have several."""
    handles: dict[str, Handle] = {}
    split, numbers = {}, itertools.count()
    for name, (pieces, axis, components) in arrays.items():
        keys = [name]
        if len(pieces) > 1:
            free = (key for number in numbers if (key := f"{name}#{number}") not in arrays)
            keys = list(itertools.islice(free, len(pieces)))
            split[name] = {"axis": axis, "parallel": components, "keys": keys}
        handles.update(zip(keys, pieces, strict=True))
    return handles, split


def _write(device: Device, path: bytes, handles: dict[str, Handle], extras: Any = None, **index: Any) -> Call:
    attrs = {"path": path, "names": tuple(handles), **index, **({"extras": json.dumps(extras)} if extras else {})}
    return Call(kernels.write_extras if extras else kernels.write, tuple(handles.values()), attrs, device)


def _publish(file_ops: FileOps, writes: list[Call]) -> bool:
    """Claim the path of each write, and then run them. False if another save came in between."""
    for write in writes:
        assert isinstance(write.device, Device)
        if not has_op(write.device, kernels.claim):
            continue  # a worker of the first release
        claim = file_ops.ask(kernels.claim, write.device, path=write.attrs["path"])
        write.attrs = {**write.attrs, "claim": tuple(claim)}
    return False not in file_ops.ask_all(writes)


def _save_in_parts(
    file_ops: FileOps, path: bytes, names: tuple[str, ...], shares: dict[Device, dict[str, Handle]], extras: Any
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
    writes = [_write(keeper, path, {}, extras, names=names, index=index) for keeper in keepers]
    try:
        return None if _publish(file_ops, writes) else paths
    except AlreadyExistsError:
        if len(keepers) == 1:  # after any other failure, an index that needs the parts may have been written
            _discard(file_ops, paths)
        raise


def _discard(file_ops: FileOps, parts: dict[Device, bytes]) -> None:
    for device, part in parts.items():
        with contextlib.suppress(FarsideError):
            file_ops.ask(kernels.rmtree, device, path=part)
