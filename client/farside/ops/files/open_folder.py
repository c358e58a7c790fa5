"""A folder that is held open, so that what is done in it cannot be led elsewhere by a link that appears above it.

Windows cannot open a folder. There it is only a path.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

_BY_DESCRIPTOR = hasattr(os, "O_DIRECTORY")
_JUNCTION = 0xA0000003  # the tag of a Windows link that passes for a folder


def flags(*names: str) -> int:
    """Those of these flags of `os.open` that the system has."""
    return sum(getattr(os, name, 0) for name in names)


class OpenFolder(NamedTuple):
    """By default the current one. To the functions of `os`, an entry is `folder.at(name), dir_fd=folder.fd`."""

    fd: int | None = None
    path: str = ""

    def at(self, name: str) -> str:
        return os.path.join(self.path, name)

    @contextlib.contextmanager
    def enter(self, name: str) -> Iterator[OpenFolder]:
        if not _BY_DESCRIPTOR:
            if not self.has_folder(name):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            yield OpenFolder(None, self.at(name))
            return
        fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self.fd)
        try:
            yield OpenFolder(fd)
        finally:
            os.close(fd)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(self.at(name), dir_fd=self.fd)

    def has_folder(self, name: str) -> bool:
        """Whether an entry is a folder, and no link to one. Raises if there is no such entry."""
        status = self.status(name)
        return stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION

    def names(self) -> list[str]:
        return os.listdir(self.path if self.fd is None else self.fd)

    def sync(self) -> None:
        try:
            if self.fd is not None:
                os.fsync(self.fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
                raise
