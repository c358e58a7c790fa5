"""The safetensors format, and what a checkpoint keeps in its metadata.

The safetensors library reads only local paths or whole buffers, so it would hold a remote file in memory twice. A file
is the length of a JSON header as eight bytes, the header, and then the tensors' bytes with no gaps.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from farside.core.dtypes import BY_NAME, NAMES, Array
from farside.core.errors import FarsideError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.files.contents import Contents, Entry, Poll, corrupt, unholdable
from farside.ops.files.elements import read_box, write_array
from farside.ops.files.stores import OpenFile

FORMAT_VERSION = 2  # Only a file with `_EXTRAS` needs it. Any other is written as version 1.
METADATA = "__metadata__"
_VERSION = "farside.format"
_PAIRED = "farside.complex128"  # the names of the tensors that are stored as F64, with a last axis of size 2
_INDEX = "farside.index"
_EXTRAS = "farside.extras"
_NONCE = "farside.nonce"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
}
_DTYPES = {code: name for name, code in _CODES.items()}
_FLOAT64, _COMPLEX128 = BY_NAME["float64"], BY_NAME["complex128"]


def write(
    stream: IO[bytes],
    arrays: Mapping[str, Array],
    check_cancelled: Poll,
    index: Contents | None = None,
    *,
    unique: bool = False,
    extras: str = "",
) -> None:
    # huggingface_hub and transformers refuse a file whose "format" is not one that they know.
    metadata = {"format": "pt", **({_VERSION: str(FORMAT_VERSION), _EXTRAS: extras} if extras else {_VERSION: "1"})}
    if unique:
        metadata[_NONCE] = os.urandom(8).hex()
    if paired := [name for name, array in arrays.items() if array.dtype == _COMPLEX128]:
        metadata[_PAIRED] = json.dumps(paired)
    if index is not None:
        metadata[_INDEX] = json.dumps({"names": index.names, "parts": index.parts})
    header: dict[str, Any] = {METADATA: metadata, **dict.fromkeys(arrays)}
    widest_first = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # so that each is aligned
    end = 0
    for name in widest_first:
        array = arrays[name]
        dtype, shape = (_FLOAT64, (*array.shape, 2)) if array.dtype == _COMPLEX128 else (array.dtype, array.shape)
        header[name] = {"dtype": _CODES[NAMES[dtype]], "shape": shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise InvalidArgumentError(f"the names and shapes take {len(text):,} bytes, more than safetensors allows")
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in widest_first:
        write_array(stream, np.asarray(arrays[name]), check_cancelled)  # off a GPU one at a time


def parse(file: OpenFile) -> Contents:
    prefix = file.stream.read(9)
    if prefix[8:] != b"{":
        raise corrupt("it has no header")
    length = int.from_bytes(prefix[:8], "little")
    if not 2 <= length <= min(file.size - 8, _MAX_HEADER_BYTES):
        raise corrupt(f"it has {file.size:,} bytes, and claims a header of {length:,}")
    text = b"{" + file.stream.read(length - 1)
    try:
        return _contents(file, json.loads(text.decode(), object_pairs_hook=_without_repeats), 8 + length)
    except FarsideError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise corrupt(f"its header is malformed ({type(error).__name__}: {error!s:.200})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise corrupt("its header has a name twice")
    return result


def _contents(file: OpenFile, header: dict[str, Any], start: int) -> Contents:
    metadata = header.pop(METADATA, None) or {}
    version = metadata.get(_VERSION, "1")
    if version not in ("1", "2"):
        raise UnimplementedError(
            f"it has checkpoint format version {version!s:.20}, and this Farside reads up to version {FORMAT_VERSION}; "
            "upgrade Farside"
        )
    paired = set(json.loads(metadata.get(_PAIRED, "[]")))
    entries, end = {}, 0
    refused: dict[str, FarsideError] = {}
    for name, item in header.items():
        if (code := item["dtype"]) in _DTYPES:
            entries[name] = _entry(file, name, item, start, name in paired)
        else:
            refused[name] = unholdable(name, code)
    for begin, stop in sorted(item["data_offsets"] for item in header.values()):
        if begin != end or stop < begin:
            raise corrupt("its tensors overlap, or have gaps between them")
        end = stop
    if start + end != file.size:
        raise corrupt(f"it has {file.size:,} bytes, and its header describes {start + end:,}")
    extras = dict(json.loads(metadata.get(_EXTRAS, "{}")))
    if _INDEX not in metadata:
        return Contents(entries, refused=refused, extras=extras)
    index = json.loads(metadata[_INDEX])
    names, parts = list(index["names"]), dict(index["parts"])
    if header or not parts or not all(isinstance(text, str) for text in (*names, *parts, *parts.values())):
        raise corrupt("its index of parts is malformed")
    return Contents(names=names, parts=parts, extras=extras)


def _entry(file: OpenFile, name: str, item: dict[str, Any], start: int, paired: bool) -> Entry:
    dtype, shape, (begin, end) = BY_NAME[_DTYPES[item["dtype"]]], item["shape"], item["data_offsets"]
    if type(shape) is not list or not all(type(size) is int and 0 <= size < 2**63 for size in (*shape, begin, end)):
        raise corrupt(f"the shape or the offsets of {name!r:.200} are not sizes")
    if paired:
        if dtype != _FLOAT64 or shape[-1:] != [2]:
            raise corrupt(f"{name!r:.200} is marked complex128, and does not hold pairs of F64")
        dtype, shape = _COMPLEX128, shape[:-1]
    spec = TensorSpec(shape, dtype)
    if spec.nbytes != end - begin:
        raise corrupt(f"{name!r:.200} has {end - begin:,} bytes, which does not fit {dtype} of shape {spec.shape}")

    return Entry(spec, functools.partial(read_box, file.stream, start + begin, shape, dtype), offset=begin)
