"""Iterating over a remote tensor, so that reading each element costs a round trip for each block of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from farside.array_api import keys
from farside.array_api.keys import Key
from farside.array_api.storage import Storage
from farside.core.dtypes import Array
from farside.core.errors import DeadlineExceededError, FarsideError
from farside.ops.indexing import numpy_key
from farside.runtime import ABSENT, SCOPE, Handle, within

# A write ends a block, so a loop that writes as it goes only ever pays for a small one.
_FIRST_BYTES, _MOST_BYTES = 8 << 10, 1 << 20
_UNWRITTEN = Handle()


class _Block(Storage):
    """Some rows, which are downloaded together when one is first read. A write recalls it as it would a view."""

    def __init__(self, source: Any, rows: slice) -> None:
        self.source, self.rows = source, rows
        self.array: Array | None = None
        with source._lock():
            source._root()._lend(self, _UNWRITTEN)

    def fetch(self, timeout: float | None) -> Array:
        if self.array is None:
            with within(SCOPE.get().bare()):
                self.array = self.source[self.rows]._read(timeout)
        assert self.array is not None
        return self.array


class Ahead(NamedTuple):
    """Where in a block a tensor's elements are, for as long as neither the block's source nor the tensor is written."""

    block: _Block
    path: tuple[Any, ...]
    handle: Handle | None  # of a copy: the handle of its root

    def holds(self, tensor: Storage) -> bool:
        return self.block._h is not ABSENT and (self.handle is None or tensor._root()._h is self.handle)

    def read(self, tensor: Storage, timeout: float | None) -> Array | None:
        if not self.holds(tensor):
            return None
        try:
            value: Any = self.block.fetch(timeout)
        except DeadlineExceededError:
            raise
        except FarsideError:  # The tensor's own read says why, if that fails too.
            return None
        for index in self.path:
            value = value[index]
        return np.array(value)

    def pass_on(self, tensor: Storage, key: Key, part: Storage) -> None:
        if key.selection is not None and self.handle is None and self.holds(tensor):
            index = numpy_key(keys.without_operands(key.selection), ())
            part._ahead = Ahead(self.block, (*self.path, index), None if part._origin else part._h)


def rows_of(tensor: Any, count: int) -> Iterator[Any]:
    device, root, nbytes = tensor._device(), tensor._root(), tensor._spec().nbytes
    remote = not (device.is_local or device._has_components() or root._h is ABSENT or root._h.trace is not None)
    if not (remote and nbytes and nbytes // count <= _MOST_BYTES // 8) or (
        tensor._ahead is not None and tensor._ahead.holds(tensor)
    ):
        return map(tensor.__getitem__, range(count))
    return _by_blocks(tensor, count, nbytes // count)


def _by_blocks(tensor: Any, count: int, row_bytes: int) -> Iterator[Any]:
    position, nbytes, copies = 0, _FIRST_BYTES, tensor.ndim == 1
    while position < count:
        start, stop = position, min(count, position + max(2, nbytes // row_bytes))
        block, snapshot = _Block(tensor, slice(start, stop)), None
        while position < stop and block._h is not ABSENT:
            # On a mesh each new position needs a plan, so no op is issued for a row that is only read.
            if not tensor._device()._lays_out or SCOPE.get().interceptors:
                row = tensor[position]
            elif copies:
                snapshot = tensor[start:stop]._snapshot() if snapshot is None else snapshot
                row = snapshot._deferred_row(position - start)
            else:
                row = tensor._deferred_row(position)
            row._ahead = Ahead(block, (position - start,), row._root()._h if copies else None)
            position += 1
            yield row
        nbytes = _FIRST_BYTES if block._h is ABSENT else min(4 * nbytes, _MOST_BYTES)
