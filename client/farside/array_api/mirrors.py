"""The client's copy of some rows of an `ndarray`, for a loop that keeps taking its elements and waiting for scalars.

A block is downloaded only after a few of its elements have been taken, each just after a round trip, and only if no
large op is pending. So a loop that runs ahead never waits for one, and one that waits anyway waits far less.
"""

from __future__ import annotations

from typing import Any

from farside.core.errors import FarsideError
from farside.ops.indexing import WINDOW
from farside.ops.table import OPS
from farside.runtime import Known, apply, can_be_known

_BLOCK_BYTES = 64 << 10
_PATIENCE = 3  # elements
_MOST_LOSSES = 8  # to writes of values that the client does not have


class Mirror:
    """It stands for one handle, without holding it, since that would stop writes from reusing the buffer."""

    __slots__ = ("array", "epoch", "id", "losses", "rows", "taken")

    def __init__(self, x: Any, row: int) -> None:
        count = _BLOCK_BYTES * x.spec.shape[0] // x.spec.nbytes if can_be_known(x.spec.dtype.type) else 0
        start = row - row % count if count else 0
        self.epoch, self.id, self.rows = x.epoch, x.id, range(start, min(start + count, x.spec.shape[0]))
        self.array: Any = None
        self.taken = self.losses = 0

    def follow(self, old: Any, new: Any, position: tuple[int, ...], value: Any) -> None:
        """One element of `old` has been set, which made `new`."""
        if self.id != old.id or self.epoch is not old.epoch:
            return
        self.id = None  # in case of an interrupt before the copy has the write too
        if self.array is None:
            self.taken = 0
        elif (row := position[0] % old.spec.shape[0]) in self.rows:
            dtype = self.array.dtype
            if type(value) in (bool, int, dtype.type) or (type(value) is float and dtype.char == "d"):
                self.array[(row - self.rows.start, *position[1:])] = value
            else:  # The value may have been taken just before the download, so the next need not wait for more.
                self.array, self.losses, self.taken = None, self.losses + 1, _PATIENCE
        self.id = new.id


def element(root: Any, x: Any, position: tuple[int, ...], waiting: bool) -> Known | None:
    """An element of `root`, whose handle is `x`, if the client has it or should have.

    `waiting` says that a round trip has just been made.
    """
    mirror, epoch, row = root._mirror, x.epoch, position[0] % x.spec.shape[0]
    if mirror is None or mirror.id != x.id or mirror.epoch is not epoch or row not in mirror.rows:
        mirror = root._mirror = Mirror(x, row) if waiting else None
    if mirror is None or row not in mirror.rows or not epoch.sequencer.admitted:
        return None
    if mirror.array is None:
        mirror.taken += waiting
        if not waiting or mirror.taken < _PATIENCE or mirror.losses > _MOST_LOSSES or not epoch.has_only_small_ops():
            return None
        try:
            index = ((WINDOW, len(mirror.rows), 1),)
            mirror.array = apply(OPS["getitem"], (x, mirror.rows.start), {"index": index})[0].read()
        except FarsideError:  # The element's own op says so, if that is affected.
            root._mirror = None
            return None
    return Known(mirror.array[(row - mirror.rows.start, *position[1:])], epoch)
