"""What a data directory can do, and which paths belong to it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Protocol, TypeAlias

from farside.core import errors

Parts: TypeAlias = tuple[str, ...]  # a path below the data directory, with no "", "." or ".." in it
Claim: TypeAlias = tuple[str, ...]  # what it says is up to the store that gave it

UNFINISHED = ".farside-unfinished"  # the file that marks a folder which is being filled

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+._:-]*://")
_MAX_DEPTH = 128
_CLASSES: dict[int | None, type[errors.FarsideError]] = {
    errno.ENOTDIR: errors.NotFoundError,
    errno.EISDIR: errors.AlreadyExistsError,
    errno.ELOOP: errors.PermissionDeniedError,
    errno.EROFS: errors.PermissionDeniedError,
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
    errno.EFBIG: errors.ResourceExhaustedError,
    errno.EMFILE: errors.ResourceExhaustedError,
}


class Changed(Exception):
    """Another save has replaced the file that was being read, or has made a claim void. To start again will do."""


@dataclass(frozen=True)
class OpenFile:
    stream: IO[bytes]
    size: int
    stamp: str  # differs once the file has been replaced


@dataclass
class Remains:
    """What a removal could not delete."""

    files: int = 0
    folders: int = 0
    reason: str = ""

    def note(self, parts: Parts, error: OSError, *, folder: bool) -> None:
        self.folders += folder
        self.files += not folder
        self.reason = self.reason or f"{'/'.join(parts)}: {error.strerror or error}"


class Store(Protocol):
    """The methods raise OSError, which `reporting` turns into Farside's errors."""

    versions_repeat: bool  # a file with the bytes of an earlier one would bring a void claim back to life

    def resolve(self, parts: Parts) -> Parts:
        """The same path without links."""

    def read(self, parts: Parts) -> contextlib.AbstractContextManager[OpenFile]:
        """One version of a file, or else `Changed`, at the latest when the block ends."""

    def fetch(self, parts: Parts, start: int = 0, stop: int | None = None) -> bytes:
        """Some of a file's bytes, as a slice would select them."""

    def put(self, parts: Parts, data: bytes) -> None:
        """Write a new file, durably, with any folders that are missing."""

    def move_folder(self, source: Parts, target: Parts, keystones: Collection[str]) -> None:
        """Put a folder in the place of any other. No file named in `keystones` is ever there without all the rest.

        If this raises, `source` is still whole.
        """

    def claim(self, parts: Parts) -> Claim:
        """The right to replace a file once. It is void once a claim that was made after it has been used."""

    def replace(self, parts: Parts, claim: Claim) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A stream whose bytes become the file, all at once and durably, if the block ends without an exception.

        Raises `Changed` if the claim is void. It may, too, if the file has been replaced under an earlier claim.
        """

    def exists(self, parts: Parts) -> bool: ...

    def is_folder(self, parts: Parts) -> bool: ...

    def modified(self, parts: Parts) -> float:
        """When a file was written, in seconds since the epoch."""

    def listdir(self, parts: Parts) -> list[str]: ...

    def makedirs(self, parts: Parts) -> None: ...

    def remove(self, parts: Parts) -> Remains:
        """Delete a file, or a folder and as much as can be of what it holds."""

    def prune(self, parts: Parts) -> None:
        """Delete a folder only if it is empty."""


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def outside(how: str) -> errors.PermissionDeniedError:
    return errors.PermissionDeniedError(
        f"the path {how}; give one that is relative to the data directory and stays inside it "
        "(a worker's --data-dir, or on the client the current folder)"
    )


def split(path: str) -> Parts:
    if "\0" in path:
        raise errors.InvalidArgumentError("a path cannot hold a NUL character")
    if path.startswith("/") or is_url(path):
        raise outside("is absolute" if path.startswith("/") else "is a URL")
    parts: list[str] = []
    for part in path.split("/"):
        if part == "..":
            if not parts:
                raise outside("leads out by '..'")
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    if len(parts) > _MAX_DEPTH:
        raise errors.InvalidArgumentError(f"a path has at most {_MAX_DEPTH} parts")
    return tuple(parts)


@contextlib.contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    """Name the file in whatever goes wrong, as the client named it."""
    what = f"cannot {action} {path!r:.500}"
    try:
        yield
    except errors.FarsideError as error:
        raise type(error)(f"{what}: {error.message}") from None
    except OSError as error:
        kind = _CLASSES.get(error.errno) or type(errors.translate(error))
        raise kind(f"{what}: {error.strerror or str(error) or type(error).__name__}") from None


def failure(number: int, message: str | None = None) -> OSError:
    return OSError(number, message or os.strerror(number))
