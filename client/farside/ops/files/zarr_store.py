"""A folder of the data directory as zarr sees it. Every key goes through the `Store`, so none leads outside."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any, NoReturn

from farside.core.errors import FailedPreconditionError
from farside.ops.files.contents import library
from farside.ops.files.stores import Parts, Store, split

zarr = library("zarr", "Zarr")
if int(zarr.__version__.partition(".")[0]) < 3:
    raise FailedPreconditionError(f"Zarr needs zarr 3, not {zarr.__version__}; pip install --upgrade zarr there")
_Base: Any = library("zarr.abc.store", "Zarr").Store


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
        if byte_range is not None and not data:  # which zarr would take for a chunk that was never written
            raise EOFError(f"{key} ends too soon")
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


def array_at(store: Store, parts: Parts, metadata: dict[str, Any]) -> Any:
    return zarr.Array.from_dict(zarr.storage.StorePath(Keys(store, parts)), metadata)
