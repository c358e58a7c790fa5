"""Telling the formats apart. A file's first bytes decide, not its name."""

from __future__ import annotations

from farside.ops.files import safetensors_format
from farside.ops.files.contents import Contents
from farside.ops.files.stores import OpenFile


def parse(file: OpenFile) -> Contents:
    magic = file.stream.read(9)
    file.stream.seek(0)
    is_zip = magic.startswith((b"PK\x03\x04", b"PK\x05\x06")) and magic[4:] != b"\0\0\0\0{"
    if not is_zip and not magic.startswith(b"\x93NUMPY"):
        return safetensors_format.parse(file)
    from farside.ops.files import numpy_formats  # zipfile is slow to import

    return numpy_formats.parse_npz(file) if is_zip else numpy_formats.parse_npy(file)
