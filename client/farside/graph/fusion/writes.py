"""Assigning a node to part of an array, of which it may read other parts."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from farside.core.dtypes import Array
from farside.graph.fusion.nodes import Node, Write
from farside.graph.fusion.passes import Pass, compute, regions, rows_of
from farside.ops.binding import holders, is_exclusive


def may_overwrite(write: Write, leaves: Iterable[Node], owners: int) -> bool:
    """Whether nothing can see the base but the leaves of its group, and `owners` that have no more use for it."""
    base = write.inputs[0]
    views = [x for x in leaves if x.value.base is base.value]
    alone = all(holders([x.value]) == 1 for x in views)
    return write.overwrites and alone and is_exclusive([base.value], 1 + len(views) + owners)


def prepare(write: Write, in_place: bool, allocate: Callable[[Any, Any], Array], timed: bool) -> Callable[[], None]:
    """Do all that leaves the base as it is, and give the rest, which writes as if the value were computed first."""
    base, value = write.inputs
    out = base.value if in_place else allocate(base.shape, base.dtype)
    if not in_place and write.key is not ...:
        out[...] = base.value
    target = out[write.key]
    everything = regions([value], range(len(target)))
    longest = max(everything, key=len)
    main, place = Pass([value], longest, timed), target[longest.start : longest.stop]
    lag = _lag(main, place)
    early = [rows for rows in everything if rows != longest or lag is None]
    arrays = [allocate((len(rows), *value.shape[1:]), value.dtype) for rows in early]
    for rows, array in zip(early, arrays, strict=True):
        compute([value], [array], rows, timed=timed)

    def finish() -> None:
        # Into a reversed array NumPy computes some functions in another way, which rounds differently.
        if lag == 0 and value.dtype == target.dtype and min(target.strides) > 0:
            deque(main.run([rows_of(place)]), 0)
        elif lag is not None:
            _one_block_behind(main, place, value)
        for rows, array in zip(early, arrays, strict=True):
            target[rows.start : rows.stop] = array
        write.value = out

    return finish


def _lag(main: Pass, place: Array) -> int | None:
    """By how many blocks the writes must trail the reads: 0, 1, or None if that is not enough."""
    if any(np.may_share_memory(array, place) for array in main.whole.values()):
        return None
    lag, stride = 0, place.strides[0]
    for array in main.sliced.values():
        if np.may_share_memory(array, place) and array.__array_interface__ != place.__array_interface__:
            behind = byte_bounds(place[:1])[1] - byte_bounds(array[:1])[0]
            if stride <= 0 or array.strides[0] != stride or behind > (main.block + 1) * stride:
                return None
            lag = 1
    return lag


def _one_block_behind(main: Pass, place: Array, value: Node) -> None:
    turns = np.empty((2, min(main.block, len(place)), *value.shape[1:]), value.dtype)

    def block(start: int, stop: int) -> Array:
        return turns[start // main.block % 2, : stop - start]

    start = stop = 0
    for rows in main.run([block]):
        place[start:stop] = block(start, stop)
        start, stop = rows
    place[start:stop] = block(start, stop)
