"""Reading Zarr 2 and 3, through zarr. The metadata is checked here first, since a codec may be one that unpickles."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Collection, Iterator
from typing import Any

from farside.core.dtypes import Array
from farside.core.errors import DataLossError, DTypeError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files.contents import (
    MOST_ARRAYS,
    ZARR_METADATA,
    Box,
    Contents,
    Entry,
    chunks_in,
    decoding,
    held_as,
    label,
    library,
    unholdable,
)
from farside.ops.files.stores import Changed, Parts, Store
from farside.ops.files.zarr_store import array_at

_MOST_METADATA_BYTES = 100_000_000
_SMALL_SHARD_BYTES = 4 << 20  # One request for all of it is faster than one for each chunk.
_CODECS = frozenset(
    """
    adler32 astype bitround blosc bytes bz2 crc32 crc32c delta endian fixedscaleoffset fletcher32 gzip jenkins_lookup3
    lz4 lzma packbits pcodec quantize sharding_indexed shuffle transpose zfpy zlib zstd
    """.split()  # noqa: SIM905
)
_OBJECT_CODECS = frozenset({"json2", "msgpack2", "pickle", "vlen-array", "vlen-bytes", "vlen-utf8"})


def node_at(store: Store, parts: Parts) -> tuple[dict[str, Any], str] | None:
    """The metadata of the array or group at a path, and its stamp."""
    for name in ZARR_METADATA:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), store.read((*parts, name)) as file:
            if file.size > _MOST_METADATA_BYTES:
                raise InvalidArgumentError(f"{name} may have {_MOST_METADATA_BYTES:,} bytes, and has {file.size:,}")
            with decoding(f"{'/'.join((*parts, name))!r:.200}"):
                return {**json.loads(file.stream.read())}, file.stamp
    return None


def is_array(metadata: dict[str, Any]) -> bool:
    return "shape" in metadata


@contextlib.contextmanager
def opened(store: Store, root: Parts, wanted: Collection[str] | None) -> Iterator[Contents]:
    if (node := node_at(store, root)) is None:
        raise Changed
    metadata, stamp = node
    contents = Contents(bare=is_array(metadata), stamp=stamp)
    with decoding():
        if streams := metadata.get("attributes", {}).get("farside.streams"):
            contents.extras = {"streams": dict(streams)}
    for name, own in [("", metadata)] if contents.bare else arrays_in(store, root, contents, wanted):
        with contents.refusing(name):
            contents.entries[name] = _entry(name, open_array(store, (*root, *filter(None, name.split("/"))), name, own))
    yield contents
    # A store that is replaced meanwhile loses its chunks, which look like ones that were never written.
    if node_at(store, root) != node:
        raise Changed


def arrays_in(
    store: Store, root: Parts, contents: Contents, wanted: Collection[str] | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and metadata of each array below a group. One whose metadata cannot be read is noted as refused."""
    groups: list[tuple[Parts, frozenset[Parts]]] = [((), frozenset([store.resolve(root)]))]
    count = 0
    for below, above in groups:
        for key in sorted(set(store.listdir((*root, *below))) - {*ZARR_METADATA, ".zattrs", ".zmetadata"}):
            name, path, node = "/".join((*below, key)), (*root, *below, key), None
            if (count := count + 1) > MOST_ARRAYS:
                raise InvalidArgumentError(f"it has more than {MOST_ARRAYS:,} arrays and groups")
            if wanted is None or name in wanted or any(own.startswith(f"{name}/") for own in wanted):
                with contents.refusing(name):
                    node = node_at(store, path)
            if node is not None and is_array(node[0]):
                yield name, node[0]
            elif node is not None and (real := store.resolve(path)) not in above:
                groups.append(((*below, key), above | {real}))


def _codecs(items: Any) -> Iterator[str]:
    for item in filter(None, items or ()):
        item = {"name": item} if isinstance(item, str) else item
        inner = item.get("configuration") or {}
        for name in filter(None, (item.get("id"), item.get("name"), inner.get("id"))):  # zarr may go by any of them
            yield str(name).removeprefix("numcodecs.")
        yield from _codecs([*inner.get("codecs", ()), *inner.get("index_codecs", ())])


def open_array(store: Store, parts: Parts, name: str, metadata: dict[str, Any], also: Collection[str] = ()) -> Any:
    """`also` has codecs to allow beside those for numbers."""
    with decoding(f"the metadata of {label(name)}"):
        listed = [*(metadata.get("filters") or ()), metadata.get("compressor"), *metadata.get("codecs", ())]
        for codec in sorted(set(_codecs(listed)) - _CODECS - set(also)):
            if codec == "vlen-utf8":
                raise unholdable(name, "string")
            if codec in _OBJECT_CODECS:
                raise DTypeError(f"{label(name)} has the object codec {codec!r}, and objects are never read")
            raise UnimplementedError(f"{label(name)} has the codec {codec!r:.80}, which is not read; use zstd or blosc")
    try:
        return array_at(store, parts, {**metadata, "attributes": {}})
    except Exception as error:
        raise UnimplementedError(f"zarr cannot read the metadata of {label(name)}: {error!s:.300}") from None


def _entry(name: str, array: Any) -> Entry:
    small = array.shards and math.prod(array.shards) * array.dtype.itemsize <= _SMALL_SHARD_BYTES
    chunks = array.shards if small else array.chunks
    spec = TensorSpec(array.shape, held_as(name, array.dtype))
    return Entry(spec, functools.partial(_fill, name, array), [max(1, size) for size in chunks])


def _fill(name: str, array: Any, box: Box, into: Array) -> None:
    try:
        with decoding(label(name)):
            if into.ndim and into.dtype == array.dtype:
                buffers = library("zarr.core.buffer", "Zarr").default_buffer_prototype().nd_buffer
                array.get_basic_selection(box, out=buffers.from_numpy_array(into))
            else:
                into[...] = array.get_basic_selection(box)
    except DataLossError:  # zarr does not say which file is at fault
        sizes = array.shards or array.chunks
        for corner, part in chunks_in(box, sizes):
            key = array.metadata.encode_chunk_key(tuple([at // size for at, size in zip(corner, sizes, strict=True)]))
            with decoding(label(f"{name}/{key}".lstrip("/"))):
                array.get_basic_selection(part)
        raise
