"""Reading any selection from an array in a file, a tile at a time.

A tile is a few whole chunks. So no chunk is decoded twice, a format need only read boxes, and what is held beside the
result is small and known beforehand.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from farside.core.dtypes import BOOLEAN, Array
from farside.core.threads import at_once
from farside.ops.environment import Environment
from farside.ops.files.contents import Box, Entry, view
from farside.ops.files.elements import PIECE

_TILE_BYTES = 4 << 20
_MOST_CHUNKS = 1024  # of a tile, since a library keeps some kilobytes for each, however small it is
_WORTH_SKIPPING = 64 << 10  # bytes between the rows that a step selects
_COPIES = 3  # of a tile while it is decoded: the stored bytes, the decoded ones, and a filter's
_SCRATCH_SHARE = 8  # A second thread is used only if all their scratch stays within this share of the results.


class Selection(NamedTuple):
    entry: Entry
    ranges: Sequence[range]  # one for each axis
    out: Array


def share_out(jobs: Iterable[Callable[[], None]], threads: int, env: Environment) -> None:
    """Run jobs on some threads, until one fails or the op is cancelled."""
    rest, turn, failed = iter(jobs), threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not failed.is_set():
                env.check_cancelled()
                with turn:
                    job = next(rest, None)
                if job is None:
                    return
                job()
        except BaseException:
            failed.set()
            raise

    at_once([work] * threads)


def threads_for(env: Environment, nbytes: int, scratch: int) -> int:
    return max(1, min(env.threads, nbytes // (_SCRATCH_SHARE * max(1, scratch))))


class Reader:
    """For the selections of one op."""

    def __init__(self, env: Environment) -> None:
        self.done = 0  # bytes of the results
        self._env = env
        self._reserved = 0

    def read(self, selections: Iterable[Selection]) -> None:
        """They are all from one file."""
        wanted = sorted([_ascending(own) for own in selections if own.out.size], key=lambda own: own.entry.offset)
        threads, scratch = 1, max(map(_scratch, wanted), default=0)
        if all(own.entry.chunks is not None for own in wanted):
            threads = threads_for(self._env, sum(own.out.nbytes for own in wanted), scratch)
        if threads * scratch > self._reserved:
            self._env.reserve(threads * scratch - self._reserved)
            self._reserved = threads * scratch
        jobs = (functools.partial(self._read, own, tile) for own in _together(wanted) for tile in _tiles(own[0]))
        share_out(jobs, threads, self._env)

    def _read(self, selections: Sequence[Selection], tile: Sequence[slice]) -> None:
        ranges = [whole[own] for whole, own in zip(selections[0].ranges, tile, strict=True)]
        box: Box = tuple([slice(own[0], own[-1] + 1) for own in ranges])
        shape, table = tuple([own.stop - own.start for own in box]), selections[0].entry.table
        with contextlib.ExitStack() as stack:
            shared = [stack.enter_context(table.enter(box))] if table else []
            for entry, _, out in selections:
                self._env.check_cancelled()
                if (into := view(out, tile)).shape == shape:
                    entry.fill(box, into, *shared)
                else:
                    entry.fill(box, spanned := np.empty(shape, into.dtype), *shared)
                    into[...] = spanned[tuple([slice(None, None, own.step) for own in ranges])]
                    del spanned
                if into.dtype in BOOLEAN:  # NumPy's kernels count on every byte being 0 or 1
                    np.minimum(into.view(np.uint8), 1, out=into.view(np.uint8))
                self.done += into.nbytes


def _together(selections: Iterable[Selection]) -> Iterable[list[Selection]]:
    """Columns of one table that have the same tiles are read in one pass."""
    passes: dict[Any, list[Selection]] = {}
    for own in selections:
        key = (own.entry.table, *own.ranges, *_tile_shape(own)) if own.entry.table else len(passes)
        passes.setdefault(key, []).append(own)
    return passes.values()


def _edges(entry: Entry, axis: int) -> Sequence[int]:
    return entry.table.edges if entry.table and not axis else ()


def _ascending(selection: Selection) -> Selection:
    flips = [slice(None, None, -1 if own.step < 0 else 1) for own in selection.ranges]
    ranges = [own[flip] for own, flip in zip(selection.ranges, flips, strict=True)]
    return Selection(selection.entry, ranges, view(selection.out, flips))


def _tile_shape(selection: Selection) -> list[int]:
    entry, ranges, out = selection
    shape, itemsize = (
        list(entry.chunks or [1] * out.ndim),
        max(entry.itemsize or entry.spec.dtype.itemsize, out.itemsize),
    )
    plain = entry.chunks is None and not entry.fortran and out.dtype == entry.spec.dtype and out.flags.c_contiguous
    most = PIECE if plain and all(own.step == 1 for own in ranges) else _TILE_BYTES
    if entry.chunks:
        most = min(most, _MOST_CHUNKS * math.prod(shape) * itemsize)
    for axis in range(out.ndim) if entry.fortran else reversed(range(out.ndim)):
        own, size, nbytes = ranges[axis], shape[axis], math.prod(shape) * itemsize
        if _edges(entry, axis) or (own.step // size - 1) * nbytes >= _WORTH_SKIPPING:
            break
        spanned = own[-1] // size - own[0] // size + 1
        shape[axis] *= max(1, min(spanned, most // nbytes))
    return shape


def _scratch(selection: Selection) -> int:
    """A stream's tiles are no larger than the blocks that any kernel may hold uncharged."""
    entry, ranges, out = selection
    if entry.chunks is None:
        return 0
    count = math.prod(_tile_shape(selection))
    itemsize = entry.itemsize or entry.spec.dtype.itemsize
    decoded = count * _COPIES * itemsize if entry.scratch is None else entry.scratch
    return decoded + count * out.itemsize * any(own.step > 1 for own in ranges)


def _tiles(selection: Selection) -> Iterator[Sequence[slice]]:
    """As slices of the result, in the order of the file."""
    entry, shape = selection.entry, _tile_shape(selection)
    along = [
        list(_runs(own, size, own[0] % (entry.chunks[axis] if entry.chunks else 1), _edges(entry, axis)))
        for axis, (own, size) in enumerate(zip(selection.ranges, shape, strict=True))
    ]
    if entry.fortran:
        return (tile[::-1] for tile in itertools.product(*along[::-1]))
    return itertools.product(*along)


def _runs(own: range, size: int, lead: int, edges: Sequence[int]) -> Iterator[slice]:
    """Which of a range's positions fall into each tile. The first tile begins `lead` before the range."""
    start = 0
    while start < len(own):
        first = own[start]
        end = edges[bisect.bisect(edges, first)] if edges else first + size - (first - own[0] + lead) % size
        yield slice(start, start := bisect.bisect_left(own, end, start))
