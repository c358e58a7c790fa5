"""A data directory on the machine's own file system.

A path's links are resolved first, and it is refused if it then lies outside. It is opened from the root, one folder at
a time and following no link, so a link that appears in between leads nowhere.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import IO

from farside.core.errors import InvalidArgumentError
from farside.ops.files.stores import OpenFile, Parts, Remains, failure, outside

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class FolderStore:
    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)

    def resolve(self, parts: Parts) -> Parts:
        real = os.path.realpath(os.path.join(self._root, *parts))
        if os.path.commonpath([real, self._root]) != self._root:
            raise outside("leads out through a link")
        return () if real == self._root else tuple(os.path.relpath(real, self._root).split(os.sep))

    @contextlib.contextmanager
    def _folder(self, resolved: Parts, *, create: bool = False) -> Iterator[int]:
        folder = os.open(self._root, _FOLDER)
        try:
            for name in resolved:
                if create:
                    _make_folder(folder, name)
                parent, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def _entry(self, parts: Parts, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """The open folder that holds what a path leads to, and its name there."""
        resolved = self.resolve(parts)
        with self._folder(resolved[:-1], create=create) as folder:
            yield folder, resolved[-1] if resolved else "."

    @contextlib.contextmanager
    def read(self, parts: Parts) -> Iterator[OpenFile]:
        with self._entry(parts) as (folder, name):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise InvalidArgumentError(f"it is {'a folder' if stat.S_ISDIR(status.st_mode) else 'no plain file'}")
            with open(descriptor, "rb", closefd=False) as stream:
                yield OpenFile(stream, status.st_size, f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}")
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def replace(self, parts: Parts) -> Iterator[IO[bytes]]:
        with self._entry(parts, create=True) as (folder, name):
            old = _status(folder, name)
            if old is not None and stat.S_ISDIR(old.st_mode):
                raise failure(errno.EISDIR, "a folder has that name")
            temporary = f".farside-{os.urandom(8).hex()}.tmp"
            try:
                descriptor, named = _create(folder, temporary)
                with open(descriptor, "wb") as stream:
                    if old is not None:
                        with contextlib.suppress(OSError):  # some file systems have no modes
                            os.fchmod(descriptor, old.st_mode & 0o777)
                    yield stream
                    stream.flush()
                    os.fsync(descriptor)
                    if not named:
                        os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(temporary, dir_fd=folder)
                raise
            _sync(folder)

    def exists(self, parts: Parts) -> bool:
        try:
            with self._entry(parts) as (folder, name):
                return _status(folder, name) is not None
        except (FileNotFoundError, NotADirectoryError):
            return False

    def modified(self, parts: Parts) -> float:
        with self._entry(parts) as (folder, name):
            return os.lstat(name, dir_fd=folder).st_mtime

    def listdir(self, parts: Parts) -> list[str]:
        with self._folder(self.resolve(parts)) as folder:
            return os.listdir(folder)

    def makedirs(self, parts: Parts) -> None:
        with self._folder(self.resolve(parts), create=True):
            pass

    def remove(self, parts: Parts) -> Remains:
        remains = Remains()
        with self._folder(self.resolve(parts[:-1])) as folder:  # a link is itself removed, not followed
            _remove(folder, parts, stat.S_ISDIR(os.lstat(parts[-1], dir_fd=folder).st_mode), remains)
        return remains

    def prune(self, parts: Parts) -> None:
        with contextlib.suppress(OSError), self._folder(self.resolve(parts[:-1])) as folder:
            os.rmdir(parts[-1], dir_fd=folder)


def _status(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def _sync(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise


def _make_folder(parent: int, name: str) -> None:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            raise failure(errno.EEXIST, f"{name!r} exists, and is not a folder") from None
    else:
        _sync(parent)


def _create(folder: int, name: str) -> tuple[int, bool]:
    """A new file, and whether it has its name yet. One with no name leaves nothing behind if the process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder), False
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), True


def _remove(parent: int, parts: Parts, is_folder: bool, remains: Remains) -> None:
    try:
        if is_folder:
            with contextlib.suppress(OSError):  # a folder that cannot be read may yet be empty
                _empty(parent, parts, remains)
            os.rmdir(parts[-1], dir_fd=parent)
        else:
            os.unlink(parts[-1], dir_fd=parent)
    except FileNotFoundError:
        pass
    except OSError as error:
        remains.note(parts, error, folder=is_folder)


def _empty(parent: int, parts: Parts, remains: Remains) -> None:
    folder = os.open(parts[-1], _FOLDER, dir_fd=parent)
    try:
        for entry in list(os.scandir(folder)):
            _remove(folder, (*parts, entry.name), entry.is_dir(follow_symlinks=False), remains)
    finally:
        os.close(folder)
