"""A data directory on the machine's own file system.

A path's links are resolved first, and it is refused if it then lies outside. It is opened from the root, one folder at
a time and following no link, so a link that appears in between leads nowhere.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import IO

from farside.core.errors import InvalidArgumentError, PermissionDeniedError
from farside.ops.files import claims
from farside.ops.files.open_folder import OpenFolder, flags
from farside.ops.files.stores import Claim, OpenFile, Parts, Remains, failure, outside


class FolderStore:
    versions_repeat = False

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)

    def resolve(self, parts: Parts) -> Parts:
        if any(os.path.splitdrive(part)[0] for part in parts):
            raise outside("names a drive")
        real = PurePath(os.path.realpath(os.path.join(self._root, *parts)))
        if not real.is_relative_to(self._root):
            if "blobs" in real.parts[-4:-1] and "snapshots" in (*PurePath(self._root).parts, *parts):
                raise PermissionDeniedError(
                    "the path leads out through a link, as those of a snapshot in a Hugging Face cache do; serve the "
                    "cache's root, such as ~/.cache/huggingface/hub, as --data-dir, and give the path from there"
                )
            raise outside("leads out through a link")
        return real.relative_to(self._root).parts

    @contextlib.contextmanager
    def _folder(self, resolved: Parts, *, create: bool = False) -> Iterator[OpenFolder]:
        with contextlib.ExitStack() as opened:
            folder = opened.enter_context(OpenFolder().enter(self._root))
            for name in resolved:
                if create:
                    _make_folder(folder, name)
                folder = opened.enter_context(folder.enter(name))
            yield folder

    @contextlib.contextmanager
    def _entry(self, parts: Parts) -> Iterator[tuple[OpenFolder, str]]:
        """The open folder that holds what a path leads to, and its name there."""
        resolved = self.resolve(parts)
        with self._folder(resolved[:-1]) as folder:
            yield folder, resolved[-1] if resolved else "."

    def _status(self, parts: Parts) -> os.stat_result | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._entry(parts) as (folder, name):
            return folder.status(name)
        return None

    @contextlib.contextmanager
    def read(self, parts: Parts) -> Iterator[OpenFile]:
        with self._entry(parts) as (folder, name):
            if folder.has_folder(name):
                raise InvalidArgumentError("it is a folder")
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            how = os.O_RDONLY | flags("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY")
            descriptor = os.open(folder.at(name), how, dir_fd=folder.fd)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise InvalidArgumentError("it is no plain file")
            with open(descriptor, "rb", closefd=False) as stream:
                yield OpenFile(stream, status.st_size, f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}")
        finally:
            os.close(descriptor)

    def fetch(self, parts: Parts, start: int = 0, stop: int | None = None) -> bytes:
        with self.read(parts) as file:
            start, stop, _ = slice(start, stop).indices(file.size)
            file.stream.seek(start)
            return file.stream.read(max(0, stop - start))

    def put(self, parts: Parts, data: bytes) -> None:
        resolved = self.resolve(parts)
        with self._folder(resolved[:-1], create=True) as folder:
            with self.create(resolved, resolved) as stream:
                stream.write(data)
            folder.sync()

    def move_folder(self, source: Parts, target: Parts, keystones: Collection[str]) -> None:
        source, target = self.resolve(source), self.resolve(target)
        if not self.exists(target):
            return self.move(source, target)
        self.move(target, old := (*target[:-1], f"{target[-1][:100]}.replaced-{os.urandom(4).hex()}"))
        try:
            self.move(source, target)
        except OSError:
            self.move(old, target)
            raise
        for name in keystones:
            with contextlib.suppress(OSError):
                self.remove((*old, name))
        self.remove(old)

    def claim(self, parts: Parts) -> Claim:
        if self.is_folder(parts):
            raise failure(errno.EISDIR, "a folder has that name")
        return claims.stake(self, self.resolve(parts))

    def replace(self, parts: Parts, claim: Claim) -> contextlib.AbstractContextManager[IO[bytes]]:
        return claims.replace(self, self.resolve(parts), claim)

    @contextlib.contextmanager
    def create(self, parts: Parts, like: Parts) -> Iterator[IO[bytes]]:
        old = self._status(like)
        with self._folder(parts[:-1]) as folder:
            descriptor, named = _create(folder, parts[-1])
            with open(descriptor, "wb") as stream:
                if old is not None and hasattr(os, "fchmod"):
                    with contextlib.suppress(OSError):  # some file systems have no modes
                        os.fchmod(descriptor, old.st_mode & 0o777)
                yield stream
                stream.flush()
                os.fsync(descriptor)
                if not named:
                    os.link(f"/proc/self/fd/{descriptor}", parts[-1], dst_dir_fd=folder.fd)

    def move(self, source: Parts, target: Parts) -> None:
        with self._folder(source[:-1]) as old, self._folder(target[:-1]) as new:
            os.replace(old.at(source[-1]), new.at(target[-1]), src_dir_fd=old.fd, dst_dir_fd=new.fd)
            if not any(map(claims.is_claim, target)):
                new.sync()

    def exists(self, parts: Parts) -> bool:
        return self._status(parts) is not None

    def is_folder(self, parts: Parts) -> bool:
        return (status := self._status(parts)) is not None and stat.S_ISDIR(status.st_mode)

    def modified(self, parts: Parts) -> float:
        with self._entry(parts) as (folder, name):
            return folder.status(name).st_mtime

    def listdir(self, parts: Parts) -> list[str]:
        with self._folder(self.resolve(parts)) as folder:
            return folder.names()

    def makedirs(self, parts: Parts) -> None:
        with self._folder(self.resolve(parts), create=True):
            pass

    def remove(self, parts: Parts) -> Remains:
        remains = Remains()
        with self._folder(self.resolve(parts[:-1])) as folder:  # a link is itself removed, not followed
            folder.status(parts[-1])
            _remove(folder, parts, remains)
        return remains

    def prune(self, parts: Parts) -> None:
        with contextlib.suppress(OSError), self._folder(self.resolve(parts[:-1])) as folder:
            os.rmdir(folder.at(parts[-1]), dir_fd=folder.fd)


def _make_folder(parent: OpenFolder, name: str) -> None:
    try:
        os.mkdir(parent.at(name), dir_fd=parent.fd)
    except FileExistsError:
        if not parent.has_folder(name):
            raise failure(errno.EEXIST, f"{name!r} exists, and is not a folder") from None
    else:
        if not claims.is_claim(name):  # one that a crash loses is only void
            parent.sync()


def _create(folder: OpenFolder, name: str) -> tuple[int, bool]:
    """A new file, and whether it has its name yet. One with no name leaves nothing behind if the process is killed."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder.fd), False
    how = os.O_WRONLY | os.O_CREAT | os.O_EXCL | flags("O_BINARY")
    return os.open(folder.at(name), how, 0o666, dir_fd=folder.fd), True


def _remove(parent: OpenFolder, parts: Parts, remains: Remains) -> None:
    name, is_folder = parts[-1], False
    try:
        if is_folder := parent.has_folder(name):
            with contextlib.suppress(OSError), parent.enter(name) as folder:  # one that cannot be read may be empty
                for entry in folder.names():
                    _remove(folder, (*parts, entry), remains)
        (os.rmdir if is_folder else os.unlink)(parent.at(name), dir_fd=parent.fd)
    except FileNotFoundError:
        pass
    except OSError as error:
        remains.note(parts, error, folder=is_folder)
