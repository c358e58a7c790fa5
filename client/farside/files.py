"""Folders and files in a device's data directory. Each call waits, and raises its own error."""

from __future__ import annotations

import os
from typing import Any

from farside.checkpoints import loading
from farside.checkpoints.file_ops import FileOps, PathLike, encode_path, file_device
from farside.core.call_site import current_site
from farside.core.errors import PermissionDeniedError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import bounded
from farside.ops.files import kernels
from farside.ops.table import Op
from farside.runtime import DeviceLike

__all__ = ["describe", "exists", "listdir", "makedirs", "rmtree"]


def _ask(op: Op, path: PathLike, device: DeviceLike | None, **attrs: Any) -> Any:
    place = file_device(device)
    with FileOps(place) as file_ops:
        return file_ops.ask(op, place, path=encode_path(path), **attrs)


@bounded
def describe(
    path: PathLike, *, device: DeviceLike | None = None, timeout: float | None = None
) -> dict[str, TensorSpec]:
    """The shape and dtype of each array that `load` can give, by name. A lone array's is "". No element is read."""
    return loading.describe(path, device)


@bounded
def exists(path: PathLike, *, device: DeviceLike | None = None, timeout: float | None = None) -> bool:
    """Whether there is a file or a folder at `path`."""
    return bool(_ask(kernels.exists, path, device))


@bounded
def listdir(path: PathLike = ".", *, device: DeviceLike | None = None, timeout: float | None = None) -> list[str]:
    """The names in a folder, sorted."""
    return list(_ask(kernels.listdir, path, device))


@bounded
def makedirs(
    path: PathLike, *, exist_ok: bool = True, device: DeviceLike | None = None, timeout: float | None = None
) -> None:
    """Make a folder, and any that are missing above it."""
    _ask(kernels.makedirs, path, device, exist_ok=bool(exist_ok))


@bounded
def rmtree(path: PathLike, *, device: DeviceLike | None = None, timeout: float | None = None) -> None:
    """Delete a folder with all that it holds, or one file. A link is deleted, and not followed.

    It goes on past what it cannot delete, and then raises a `PermissionDeniedError` whose `undeleted_files` and
    `undeleted_folders` say how much remains.
    """
    files, folders, reason = _ask(kernels.rmtree, path, device)
    if files or folders:
        error = PermissionDeniedError(
            f"cannot remove all of {os.fsdecode(path)!r}: {files} file{'s' * (files != 1)} and "
            f"{folders} folder{'s' * (folders != 1)} remain. The first was {reason}",
            op=kernels.rmtree.name,
            device=file_device(device).name,
            call_site=current_site(),
        )
        vars(error).update(undeleted_files=files, undeleted_folders=folders)
        raise error
