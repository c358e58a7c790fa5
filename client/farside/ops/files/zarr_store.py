"""A folder of the data directory as zarr sees it. Every key goes through the `Store`, so none leads outside."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from farside.core.errors import FailedPreconditionError
from farside.ops.files.contents import library
from farside.ops.files.stores import Parts, Store, split

zarr = library("zarr", "Zarr")
if int(zarr.__version__.partition(".")[0]) < 3:
    raise FailedPreconditionError(f"Zarr needs zarr 3, not {zarr.__version__}; pip install --upgrade zarr there")
_Base: Any = library("zarr.abc.store", "Zarr").Store
_BytesCodec: Any = library("zarr.abc.codec", "Zarr").BytesBytesCodec
_Blosc: Any = library("numcodecs", "Zarr").Blosc


class Keys(_Base):  # type: ignore[misc]
    """It holds only chunks. Metadata is read, checked and written by those who use it."""

    supports_writes = supports_deletes = True
    supports_listing = supports_partial_writes = False

    def __init__(self, store: Store, root: Parts) -> None:
        super().__init__()
        self._store, self._root = store, root

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        start = getattr(byte_range, "start", 0) or getattr(byte_range, "offset", 0) or -getattr(byte_range, "suffix", 0)
        stop = getattr(byte_range, "end", None)
        try:
            data = await asyncio.to_thread(self._store.fetch, (*self._root, *split(key)), start, stop)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not data or (stop is not None and len(data) < stop - start):  # To zarr, no bytes mean a missing chunk.
            raise EOFError("it ends too soon")
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[tuple[str, Any]]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._store.put, (*self._root, *split(key)), value.to_bytes())

    async def delete(self, key: str) -> None:
        """zarr calls this for a chunk that holds only the fill value, which a new store does not have."""

    def _unused(self, *args: Any) -> NoReturn:
        raise NotImplementedError

    exists = list = list_dir = list_prefix = _unused


def _check_blosc(data: Any) -> None:
    """Blosc reads as many bytes as its header says, whether or not they are there."""
    if len(data) < max(16, int.from_bytes(bytes(data[12:16]), "little")):
        raise EOFError("it ends too soon")


class _CheckedBlosc(_Blosc):  # type: ignore[misc]
    """For Zarr 2."""

    def decode(self, buf: Any, out: Any = None) -> Any:
        _check_blosc(memoryview(buf).cast("B"))
        return super().decode(buf, out)


class _BloscCheck(_BytesCodec):  # type: ignore[misc]
    """For Zarr 3, where it is listed after Blosc."""

    is_fixed_size = True

    async def _decode_single(self, chunk_bytes: Any, chunk_spec: Any) -> Any:
        _check_blosc(chunk_bytes.as_numpy_array())
        return chunk_bytes

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


def _checked(codecs: Iterable[Any]) -> Iterator[Any]:
    for codec in codecs:
        own = codec if isinstance(codec, dict) else {}
        if own.get("id") == "blosc":
            yield _CheckedBlosc()
        elif own.get("name") == "sharding_indexed":
            yield {**own, "configuration": _with_checks(own["configuration"])}
        else:
            yield codec
        if own.get("name") in ("blosc", "numcodecs.blosc"):
            yield _BloscCheck()


def _with_checks(metadata: dict[str, Any]) -> dict[str, Any]:
    checked = {key: list(_checked(metadata[key])) for key in ("filters", "codecs") if metadata.get(key)}
    if "compressor" in metadata:
        checked["compressor"] = next(_checked([metadata["compressor"]]))
    return metadata | checked


def array_at(store: Store, parts: Parts, metadata: dict[str, Any]) -> Any:
    return zarr.Array.from_dict(zarr.storage.StorePath(Keys(store, parts)), _with_checks(metadata))
