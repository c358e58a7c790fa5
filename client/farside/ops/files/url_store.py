"""A data directory behind a URL, through fsspec."""

from __future__ import annotations

import contextlib
import errno
import io
import sys
from collections.abc import Collection, Iterator
from typing import IO, Any

from farside.core.errors import FailedPreconditionError, FarsideError, InvalidArgumentError, UnavailableError
from farside.ops.files.stores import UNFINISHED, Changed, Claim, OpenFile, Parts, Remains, failure
from farside.ops.files.uploads import UPLOADS, Upload

# These have keys and no folders, so an object of this name stands for a folder that `makedirs` made.
_FLAT = {"s3", "gs", "gcs", "abfs", "az"}
_MARKER = ".farside-folder"
_READ_AHEAD = 1 << 20
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "az": "adlfs"}
# What one driver or another gives in `info` that differs once a file has been replaced.
_STAMP = ("size", "ETag", "etag", "generation", "mtime", "created", "modificationTime", "modify", "LastModified")
_PASSING = {errno.EBUSY, errno.EIO, getattr(errno, "EREMOTEIO", errno.EIO)}  # what s3fs makes of 500 and 503


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    """Drivers raise their SDK's exceptions, and give a missing file's full path for a message."""
    try:
        yield
    except (FarsideError, MemoryError, Changed):
        raise
    except FileNotFoundError:
        raise failure(errno.ENOENT) from None
    except Exception as error:
        if isinstance(error, OSError) and not isinstance(error, ConnectionError | TimeoutError):
            if error.errno == errno.ENOSYS:
                raise FailedPreconditionError(
                    f"the store lacks a feature, such as conditional writes: {error}"
                ) from None
            if error.errno not in _PASSING:
                error.errno = error.errno or errno.EPROTO  # With no number, it would pass for a parser's.
                raise
        raise UnavailableError(f"the store failed: {type(error).__name__}: {error}") from None


class _Stream:
    """A driver's file, which raises only what `_driver` lets through, and remembers it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        if not callable(attribute := getattr(self._file, name)):
            return attribute
        method = _driver()(attribute)

        def call(*args: Any) -> Any:
            try:
                return method(*args)
            except (UnavailableError, FileNotFoundError, PermissionError) as error:
                self.error = error
                raise

        return call


def _stamp(info: Any) -> str:
    return repr([info.get(key) for key in _STAMP])


class UrlStore:
    def __init__(self, url: str) -> None:
        scheme = url.partition("://")[0]
        try:
            import fsspec

            # Other workers write here too, so no listing may be remembered.
            self._fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else "install fsspec and its driver"
            raise FailedPreconditionError(
                f"a {scheme}:// data directory needs a package that {sys.executable} lacks ({error}); {remedy}"
            ) from None
        except Exception as error:
            raise InvalidArgumentError(f"cannot use a {scheme}:// data directory: {error}") from None
        self._root = root.rstrip("/")
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self._scheme = scheme
        self._flat = bool(_FLAT & protocols)
        self._in_memory = "memory" in protocols
        self._upload: Upload | None
        self._version_key, self._upload = next((UPLOADS[name] for name in protocols if name in UPLOADS), ("", None))
        self.versions_repeat = self._version_key == "ETag"
        if self._flat and not self._root:
            raise InvalidArgumentError(f"the data directory {url} names no bucket; write {scheme}://bucket/prefix")

    def _path(self, parts: Parts) -> str:
        if any("?versionId=" in part for part in parts):  # s3fs would cut the path short there
            raise InvalidArgumentError("a path cannot name a version of an object")
        return "/".join((self._root, *parts))

    def _kind(self, parts: Parts) -> str | None:
        if not parts:
            return "directory"
        try:
            return str(self._fs.info(self._path(parts))["type"])
        except FileNotFoundError:
            return None

    def _check_no_file_in(self, parts: Parts) -> None:
        for depth in range(1, len(parts) + 1):
            if self._kind(parts[:depth]) == "file":
                raise failure(errno.EEXIST, f"{parts[depth - 1]!r} exists, and is not a folder")

    def resolve(self, parts: Parts) -> Parts:
        return parts

    @_driver()
    def _info(self, parts: Parts) -> Any:
        """Empty if there is no such file."""
        self._fs.invalidate_cache(self._path(parts))
        try:
            return self._fs.info(self._path(parts))
        except FileNotFoundError:
            return {}

    @contextlib.contextmanager
    def read(self, parts: Parts) -> Iterator[OpenFile]:
        # Most drivers fetch each range from whatever the file is by then, so it is looked at again afterwards.
        if not (info := self._info(parts)):
            raise failure(errno.ENOENT)
        if info["type"] == "directory":
            raise InvalidArgumentError("it is a folder")
        with _driver():
            file = self._fs.open(self._path(parts), "rb", block_size=_READ_AHEAD)
        stream: Any = _Stream(io.BytesIO(file.getvalue()) if self._in_memory else file)  # all would share a position
        try:
            with contextlib.closing(file):
                yield OpenFile(stream, info["size"], _stamp(info))
        except (OSError, ValueError) as error:
            if _stamp(self._info(parts)) == _stamp(info):
                raise stream.error or error from None  # a parser takes the store's failure for bad bytes
            raise Changed from None
        if _stamp(self._info(parts)) != _stamp(info):
            raise Changed

    @_driver()
    def fetch(self, parts: Parts, start: int = 0, stop: int | None = None) -> bytes:
        return bytes(self._fs.cat_file(self._path(parts), start=start or None, end=stop))

    @_driver()
    def put(self, parts: Parts, data: bytes) -> None:
        if not self._flat:
            self._fs.makedirs(self._path(parts[:-1]), exist_ok=True)
        self._fs.pipe_file(self._path(parts), data)

    @_driver()
    def move_folder(self, source: Parts, target: Parts, keystones: Collection[str]) -> None:
        """There is no renaming, so the old files are deleted and the new ones copied."""

        def files(parts: Parts) -> list[str]:  # The keystones come last, and the outermost of them at the very end.
            names = [path.removeprefix(self._path(parts)) for path in self._fs.find(self._path(parts))]
            return sorted(names, key=lambda name: (name.rpartition("/")[2] in keystones, -name.count("/")))

        new, old = files(source), files(target)
        self.put((*target, UNFINISHED), b"")
        for name in reversed(old):
            if name != f"/{UNFINISHED}":
                self._fs.rm_file(self._path(target) + name)
        for name in new:
            if not self._flat:
                self._fs.makedirs((self._path(target) + name).rpartition("/")[0], exist_ok=True)
            self._fs.cp_file(self._path(source) + name, self._path(target) + name)
        self._fs.rm_file(self._path((*target, UNFINISHED)))
        # The move is done. Were it repeated for a failure from here on, it would copy a folder that lacks files.
        with contextlib.suppress(OSError), _driver():
            self._fs.rm_file(self._path(source) + new[-1])
            self.remove(source)

    def _version(self, parts: Parts) -> Claim:
        return (str(info[self._version_key]) if (info := self._info(parts)) else "",)

    @_driver()
    def claim(self, parts: Parts) -> Claim:
        if self._upload is None:
            raise FailedPreconditionError(
                f"the driver of {self._scheme}:// cannot replace a file safely, so this data directory is for loading; "
                "save to a folder, s3:// or gs://, and copy from there"
            )
        if self._kind(parts) == "directory":
            raise failure(errno.EISDIR, "a folder has that name")
        self._check_no_file_in(parts[:-1])
        if not self._flat:
            self._fs.makedirs(self._path(parts[:-1]), exist_ok=True)
        return self._version(parts)

    @contextlib.contextmanager
    def replace(self, parts: Parts, claim: Claim) -> Iterator[IO[bytes]]:
        if self._upload is None:
            raise InvalidArgumentError("the claim is not one that this store gave")
        try:
            with _driver(), self._upload(self._fs, self._path(parts), *claim) as file:
                yield file
        except OSError:
            if self._version(parts) != claim:  # each driver has its own errors for a condition that was not met
                raise Changed from None
            raise

    @_driver()
    def exists(self, parts: Parts) -> bool:
        return self._kind(parts) is not None

    @_driver()
    def is_folder(self, parts: Parts) -> bool:
        return self._kind(parts) == "directory"

    @_driver()
    def modified(self, parts: Parts) -> float:
        return float(self._fs.modified(self._path(parts)).timestamp())

    @_driver()
    def listdir(self, parts: Parts) -> list[str]:
        path, kind = self._path(parts), self._kind(parts)
        if kind != "directory":
            raise failure(errno.ENOENT if kind is None else errno.ENOTDIR)
        try:
            entries = {entry.rstrip("/") for entry in self._fs.ls(path, detail=False)} - {path}
        except FileNotFoundError:
            if not self._fs.exists(self._root.partition("/")[0]):
                raise
            return []  # the bucket is there, and nothing has been written under the prefix yet
        return list({entry.rpartition("/")[2] for entry in entries} - {_MARKER})

    @_driver()
    def makedirs(self, parts: Parts) -> None:
        self._check_no_file_in(parts)
        if not self._flat:
            self._fs.makedirs(self._path(parts), exist_ok=True)
            return
        for depth in range(1, len(parts) + 1):
            self._fs.pipe_file(self._path((*parts[:depth], _MARKER)), b"")

    @_driver()
    def remove(self, parts: Parts) -> Remains:
        kind, remains = self._kind(parts), Remains()
        if kind is None:
            raise failure(errno.ENOENT)
        self._remove(parts, self._path(parts), kind == "directory", remains)
        return remains

    def _remove(self, parts: Parts, path: str, is_folder: bool, remains: Remains) -> None:
        # One entry at a time, because `rm` reads * and [ in a name as a pattern, and stops at the first failure.
        before = remains.files + remains.folders
        try:
            if not is_folder:
                self._fs.rm_file(path)
                return
            for entry in self._fs.ls(path, detail=True):
                name = entry["name"].rstrip("/")
                if name != path:
                    self._remove((*parts, name.rpartition("/")[2]), name, entry["type"] == "directory", remains)
            if remains.files + remains.folders > before:
                raise failure(errno.ENOTEMPTY)
            if not self._flat:
                self._fs.rmdir(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            remains.note(parts, error, folder=is_folder)

    def prune(self, parts: Parts) -> None:
        if not self._flat:
            with contextlib.suppress(OSError), _driver():
                self._fs.rmdir(self._path(parts))
