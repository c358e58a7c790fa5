"""Assigning a node to part of an array, of which it may read other parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from farside.core.dtypes import Array
from farside.core.threads import at_once
from farside.graph.fusion.means import Means
from farside.graph.fusion.nodes import Node, Write
from farside.graph.fusion.passes import Pass, compute, regions, rows_of
from farside.ops.binding import holders, is_exclusive


def may_overwrite(write: Write, leaves: Iterable[Node], owners: int) -> bool:
    """Whether nothing can see the base but the leaves of its group, and `owners` that have no more use for it."""
    base = write.inputs[0]
    views = [x for x in leaves if x.value.base is base.value]
    alone = all(holders([x.value]) == 1 for x in views)
    return write.overwrites and alone and is_exclusive([base.value], 1 + len(views) + owners)


def prepare(write: Write, in_place: bool, means: Means) -> Callable[[], None]:
    """Do all that leaves the base as it is, and give the rest, which writes as if the value were computed first."""
    base, value = write.inputs
    out = base.value if in_place else means.allocate(base.shape, base.dtype)
    if not in_place and write.key is not ...:
        out[...] = base.value
    target = out[write.key]
    everything = regions([value], range(len(target)))
    longest = max(everything, key=len)
    main, place = Pass([value], longest, means), target[longest.start : longest.stop]
    behind, ahead = _reach(main, place)
    # Into a reversed array NumPy computes some functions in another way, which rounds differently.
    direct = behind == ahead == 0 and value.dtype == target.dtype and min(target.strides) > 0
    early = [rows for rows in everything if rows != longest or behind > main.block]
    parts: list[range] = []
    if not direct and behind <= main.block:
        parts, seams = _parts(len(place), main.block, main.threads if ahead <= main.block else 1)
        early += [longest[seam.start : seam.stop] for seam in seams]
    arrays = [means.allocate((len(rows), *value.shape[1:]), value.dtype) for rows in early]
    for rows, array in zip(early, arrays, strict=True):
        compute([value], [array], rows, means)

    def finish() -> None:
        if direct:
            main.share_out([rows_of(place)])
        elif parts:
            at_once([functools.partial(_one_block_behind, main, place, value, rows) for rows in parts])
        for rows, array in zip(early, arrays, strict=True):
            target[rows.start : rows.stop] = array
        write.value = out

    return finish


def _reach(main: Pass, place: Array) -> tuple[float, float]:
    """By how many rows a block reads behind what it writes, and ahead of it, at most."""
    if any(np.may_share_memory(array, place) for array in main.whole.values()):
        return math.inf, math.inf
    behind, ahead, stride = 0.0, 0.0, place.strides[0]
    for array in main.sliced.values():
        if np.may_share_memory(array, place) and array.__array_interface__ != place.__array_interface__:
            if stride <= 0 or array.strides[0] != stride:
                return math.inf, math.inf
            (low, high), (first, last) = byte_bounds(place[:1]), byte_bounds(array[:1])
            behind, ahead = max(behind, 1, (high - first) / stride - 1), max(ahead, (last - low) / stride - 1)
    return behind, ahead


def _parts(length: int, block: int, threads: int) -> tuple[list[range], list[range]]:
    """Rows for each thread, and the blocks between them. Those are written last, so no thread reads another's rows."""
    each = length // block // max(1, min(threads, length // block // 4)) * block
    seams = [range(start, start + block) for start in range(each, length - each + 1, each)] if each else []
    ends = [0, *[end for seam in seams for end in (seam.start, seam.stop)], length]
    return list(map(range, ends[::2], ends[1::2])), seams


def _one_block_behind(main: Pass, place: Array, value: Node, rows: range) -> None:
    turns = np.empty((2, min(main.block, len(place)), *value.shape[1:]), value.dtype)

    def block(start: int, stop: int) -> Array:
        return turns[start // main.block % 2, : stop - start]

    start = stop = 0
    for done in main.run([block], rows[:: main.block], rows.stop):
        place[start:stop] = block(start, stop)
        start, stop = done
    place[start:stop] = block(start, stop)
