"""NumPy's .npy and .npz. `numpy.load` cannot give a shape without allocating for it, which the memory limit needs."""

from __future__ import annotations

import contextlib
import functools
import io
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from numpy.lib import format as npy

from farside.core.dtypes import Array, as_dtype
from farside.core.errors import DataLossError, DTypeError, FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files.contents import Contents, Entry, Part, Poll, corrupt, read_array
from farside.ops.files.stores import OpenFile

_MAX_HEADER_BYTES = 16 << 10


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    """The zip, zlib and header parsers between them raise a dozen classes for bad bytes."""
    try:
        yield
    except (FarsideError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        if type(error).__module__.startswith("farside"):  # the op was stopped
            raise
        raise corrupt(f"{type(error).__name__}: {error!s:.200}") from None


def parse_npy(file: OpenFile) -> Contents:
    def rewound() -> contextlib.AbstractContextManager[IO[bytes]]:
        file.stream.seek(0)
        return contextlib.nullcontext(file.stream)

    return Contents({"": _entry("it", rewound, file.size)}, bare=True)


@_decoding()
def parse_npz(file: OpenFile) -> Contents:
    archive, entries, refused = zipfile.ZipFile(file.stream), {}, {}
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            raise DataLossError(
                f"it is a zip archive but no .npz, since it holds {member.filename!r:.200}; a pickle is never read"
            )
        name = member.filename.removesuffix(".npy")
        try:
            entries[name] = _entry(f"{name!r:.200}", functools.partial(archive.open, member), member.file_size)
        except DTypeError as error:
            refused[name] = error.message
    return Contents(entries, refused=refused)


@_decoding()
def _entry(label: str, opened: Callable[[], contextlib.AbstractContextManager[IO[bytes]]], size: int) -> Entry:
    with opened() as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))  # NumPy would read as much as the header claims to be
    header: Any = npy.read_array_header_1_0 if npy.read_magic(head)[0] == 1 else npy.read_array_header_2_0
    shape, fortran_order, stored = header(head)
    start = head.tell()
    if stored.hasobject:
        raise DTypeError(f"{label} has dtype object, and a pickle is never read; save it as an array of numbers")
    try:
        spec = TensorSpec(shape, as_dtype(stored))
    except DTypeError:
        hint = " (NumPy writes bfloat16 so, since its formats cannot name it; safetensors can)" * (stored == "V2")
        raise DTypeError(
            f"{label} has dtype {stored}, which no tensor can have{hint}; convert the file first"
        ) from None
    if start + (spec.nbytes or 0) > size:
        raise corrupt(f"{label} has {size - start:,} bytes of data, too few for {stored} of shape {shape}")

    @_decoding()
    def read(check_cancelled: Poll, part: Part) -> Array:
        in_file = spec
        if fortran_order:
            in_file, part = TensorSpec(shape[::-1], spec.dtype), part and (spec.ndim - 1 - part[0], *part[1:])
        with opened() as stream:
            stream.read(start)  # a seek would make zipfile give up the checksum
            array = read_array(stream, in_file, check_cancelled, part)
        if not stored.isnative:
            array.byteswap(inplace=True)
        return array.T if fortran_order else array

    return Entry(spec, read)
