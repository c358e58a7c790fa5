"""Telling the formats apart. A file's first bytes decide, not its name. Each format is imported on first use."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from farside.core.errors import InvalidArgumentError, UnimplementedError
from farside.ops.files import model_folders, safetensors_format, unread
from farside.ops.files.contents import ZARR_METADATA, Contents
from farside.ops.files.serving import folder_of_parts
from farside.ops.files.stores import OpenFile, Parts, Store

_HDF5 = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 4096 + len(_HDF5)  # Its signature may follow a block of the user's, whose size is a power of two.


@contextlib.contextmanager
def opened(store: Store, parts: Parts, wanted: Collection[str] | None = None) -> Iterator[Contents]:
    """What is at a path, to be read until the block ends. Arrays that are not `wanted` may be left out."""
    with contextlib.ExitStack() as stack:
        if store.is_folder(parts):
            yield stack.enter_context(_folder(store, parts, wanted))
            return
        file = stack.enter_context(store.read(parts))
        contents = stack.enter_context(_file(store, parts, file))
        contents.stamp = file.stamp
        if any(contents.parts.values()):
            contents.folder = "/".join(folder_of_parts(store, parts))
        yield contents


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5, offset) for offset in (0, 512, 1024, 2048, 4096))


def _follows_a_long_block(file: OpenFile) -> bool:
    """Whether HDF5's signature lies beyond the head."""
    found = False
    for power in range(13, min(file.size.bit_length(), 21)):
        file.stream.seek(1 << power)
        found = found or file.stream.read(len(_HDF5)) == _HDF5
    file.stream.seek(0)
    return found


def _file(store: Store, parts: Parts, file: OpenFile) -> contextlib.AbstractContextManager[Contents]:
    head = file.stream.read(_HEAD_BYTES)
    file.stream.seek(0)
    if head[4:9] == b"\0\0\0\0{":
        return contextlib.nullcontext(safetensors_format.parse(file))
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")):
        from farside.ops.files import numpy_formats

        return contextlib.nullcontext((numpy_formats.parse_npz if head[0] != 0x93 else numpy_formats.parse_npy)(file))
    if head.startswith(b"PAR1") and not unread.is_text(head):
        from farside.ops.files import parquet_format

        return contextlib.nullcontext(parquet_format.parse(store, parts, [()]))
    if is_hdf5(head) or _follows_a_long_block(file):
        from farside.ops.files import hdf5_format

        return hdf5_format.opened(file)
    if parts[-1] in (*ZARR_METADATA, ".zmetadata"):
        raise InvalidArgumentError("it is a Zarr store's metadata; load the folder that holds it")
    if model_folders.is_index(parts[-1], head):
        return contextlib.nullcontext(model_folders.parse_index(parts, file))
    if head[8:10] == b'{"' and not unread.is_text(head):
        return contextlib.nullcontext(safetensors_format.parse(file))  # which says what is wrong with its length
    raise unread.file(head)


def _folder(store: Store, parts: Parts, wanted: Collection[str] | None) -> contextlib.AbstractContextManager[Contents]:
    if any(store.exists((*parts, name)) for name in ZARR_METADATA):
        from farside.ops.files import zarr_format

        return zarr_format.opened(store, parts, wanted)
    names = sorted(store.listdir(parts))
    if (weights := model_folders.weights_among(names)) is not None:
        return opened(store, (*parts, weights))
    from farside.ops.files import parquet_format

    if files := parquet_format.files_in(store, parts):
        return contextlib.nullcontext(parquet_format.parse(store, parts, files))
    for name in names:
        if name.endswith((".bin", ".pt", ".pth", ".csv", ".tsv", ".gguf", ".nc")):
            try:
                with opened(store, (*parts, name)):
                    break
            except UnimplementedError as error:
                raise UnimplementedError(f"it holds {name!r:.200}, and {error.message}") from None
    raise InvalidArgumentError(
        f"it is a folder, but no Zarr store, Parquet table or model; name one of its entries: {names!s:.300}"
    )
