"""NumPy's .npy and .npz. `numpy.load` cannot give a shape without allocating for it, which the memory limit needs."""

from __future__ import annotations

import functools
import io
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any

from numpy.lib import format as npy

from farside.core.dtypes import Array
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files import unread
from farside.ops.files.contents import Box, Contents, Entry, corrupt, decoding, held_as, label, unholdable
from farside.ops.files.elements import PIECE, read_box
from farside.ops.files.stores import OpenFile

_MAX_HEADER_BYTES = 16 << 10


class _Member:
    """Reads an archive's member, and moves on in it by reading. A seek would make zipfile give up the checksum."""

    def __init__(self, archive: zipfile.ZipFile, stream: IO[bytes], info: zipfile.ZipInfo) -> None:
        self._archive, self._stream, self._info = archive, stream, info
        self._rewind()

    def _rewind(self) -> None:
        self._file: Any = self._archive.open(self._info)
        self._start = 0  # of the member in that file

    def read(self, size: int) -> Any:
        return self._file.read(size)

    def readinto(self, buffer: Any) -> Any:
        return self._file.readinto(buffer)

    def tell(self) -> Any:
        return self._file.tell() - self._start

    def seek(self, position: int) -> None:
        if position < self.tell():
            self._rewind()
        if self._info.compress_type == zipfile.ZIP_STORED and position > self.tell() + _MAX_HEADER_BYTES:
            if not self._start:  # Only a part is wanted, which has no checksum. zipfile would read up to it.
                self._stream.seek(self._info.header_offset)
                header = struct.Struct("<26x2H")  # The lengths of the name and the extra field, which follow it.
                self._start = (
                    self._info.header_offset + header.size + sum(header.unpack(self._stream.read(header.size)))
                )
            self._file = self._stream
            self._file.seek(self._start + position)
        while (gap := position - self.tell()) and self.read(min(gap, PIECE // 16)):
            pass


def parse_npy(file: OpenFile) -> Contents:
    return Contents({"": _entry("", lambda: file.stream, file.size)}, bare=True)


@decoding()
def parse_npz(file: OpenFile) -> Contents:
    archive, contents = zipfile.ZipFile(file.stream), Contents()
    if others := [name for name in archive.namelist() if not name.endswith(".npy")]:
        raise unread.archive(others)
    # They are read one after another.
    member: Any = functools.lru_cache(1)(functools.partial(_Member, archive, file.stream))
    for info in archive.infolist():
        name = info.filename.removesuffix(".npy")
        try:
            contents.entries[name] = _entry(name, functools.partial(member, info), info.file_size, info.header_offset)
        except DTypeError as error:
            contents.refused[name] = error.with_traceback(None)
    return contents


@decoding()
def _entry(name: str, stream: Callable[[], IO[bytes]], size: int, offset: int = 0) -> Entry:
    head = io.BytesIO(stream().read(_MAX_HEADER_BYTES))  # NumPy would read as much as the header claims to be
    first = npy.read_magic(head)[0] == 1
    length = int.from_bytes(head.getvalue()[8 : 10 if first else 12], "little")
    if _MAX_HEADER_BYTES - 12 < length < size and b"'descr': [(" in head.getvalue()[:32]:
        raise unholdable(name, "records")
    header: Any = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, fortran, stored = header(head, max_header_size=_MAX_HEADER_BYTES)
    start = head.tell()
    if stored.hasobject:
        raise DTypeError(f"{label(name)} has dtype object, and a pickle is never read; save it as an array of numbers")
    if stored == "V2":
        raise DTypeError(
            f"{label(name)} has dtype {stored}, which no tensor can have (NumPy writes bfloat16 so, since its formats "
            "cannot name it; safetensors can); convert the file first"
        )
    spec = TensorSpec(shape, held_as(name, stored))
    if start + (spec.nbytes or 0) > size:
        raise corrupt(f"{label(name)} has {size - start:,} bytes of data, too few for {stored} of shape {shape}")

    @decoding()
    def fill(box: Box, into: Array) -> None:
        if fortran:
            read_box(stream(), start, shape[::-1], stored, box[::-1], into.T)
        else:
            read_box(stream(), start, shape, stored, box, into)

    return Entry(spec, fill, fortran=fortran, offset=offset)
