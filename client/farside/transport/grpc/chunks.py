"""Cutting a tensor into `Chunk` messages and putting it together again, with one copy each way.

A chunk's two fields are written and read here directly, since protobuf's own code would copy each twice more.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator

import numpy as np

from farside.core.dtypes import Array
from farside.transport.pipes import pieces
from farside_protos import worker_pb2 as pb

CHUNK_BYTES = 1 << 20  # any size from 256 KiB to 4 MiB gives the same rate

_OFFSET_TAG, _DATA_TAG = 1 << 3 | 1, 2 << 3 | 2
_PREFIX = struct.Struct("<BQB")


@functools.cache
def _keep_freed_buffers() -> None:
    """Have glibc keep the buffers that gRPC frees for each chunk. Mapping them anew costs a third of the throughput.

    It keeps up to twice the size of the largest block that has been freed, so freeing one is all that it takes.
    """
    np.empty(16 * CHUNK_BYTES, np.uint8)


def _prefix(offset: int, size: int) -> bytes:
    varint = bytearray()
    while size > 0x7F:
        varint.append(size & 0x7F | 0x80)
        size >>= 7
    return _PREFIX.pack(_OFFSET_TAG, offset, _DATA_TAG) + varint + bytes([size])


def encode_chunks(array: Array, offset: int) -> Iterator[bytes]:
    """Each is made one ahead, so that the array is let go before the last is, however long gRPC keeps the iterator."""
    _keep_freed_buffers()
    chunks = (b"".join((_prefix(at, len(data)), data)) for at, data in pieces(array, offset, CHUNK_BYTES))
    return (chunk for chunk, _ in itertools.pairwise(itertools.chain(chunks, [b""])))


def decode_chunk(message: bytes) -> tuple[int, memoryview] | pb.Chunk:
    """The offset and bytes of a chunk of data, or the whole message if it is of another kind."""
    if len(message) > _PREFIX.size and message[0] == _OFFSET_TAG:
        offset = _PREFIX.unpack_from(message)[1]
        start = next((at + 1 for at in range(_PREFIX.size, min(len(message), 16)) if message[at] < 0x80), 0)
        if start and message.startswith(_prefix(offset, len(message) - start)):
            _keep_freed_buffers()
            return offset, memoryview(message)[start:]
    chunk = pb.Chunk.FromString(message)
    return (chunk.offset, memoryview(chunk.data)) if chunk.HasField("offset") else chunk
