"""One pass over some rows of a graph of nodes, a block at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.core.dtypes import Array
from farside.core.threads import at_once
from farside.graph.fusion.means import Means
from farside.graph.fusion.nodes import Node, Total
from farside.ops.folds import BLOCK_ELEMENTS
from farside.ops.mesh.moves import Sliceable
from farside.ops.table import Kernel

Output: TypeAlias = Callable[[int, int], Array]  # where the rows from a start to a stop go

MOST_OPS = 256  # in a group. A pass recurses along its longest chain.
_FREE_BYTES = 16 << 20  # of scratch buffers, which are not worth counting
_ELEMENTS_PER_THREAD = 1 << 19  # over all steps; fewer are done sooner than a thread starts
_LONG_ROW = 1 << 10


def regions(nodes: Sequence[Node], rows: range) -> list[range]:
    """The runs of these rows within which every leaf is read in one piece."""
    cuts = {cut for node in nodes for cut in node.cuts if cut in rows}
    return list(itertools.starmap(range, itertools.pairwise(sorted({rows.start, rows.stop, *cuts}))))


class Pass:
    """The steps that compute one of the `regions` of some nodes."""

    def __init__(self, roots: Sequence[Node], rows: range, means: Means) -> None:
        self._count, self._timed = len(rows), means.timed
        self._values: list[Any] = []  # by slot: an input that every block takes whole, or a block
        self._slots: dict[tuple[Node, int | None], int] = {}
        self._steps: list[tuple[Node, list[int], int]] = []
        self.sliced: dict[int, Array] = {}  # by slot: the arrays of which each block takes its own rows
        self.roots = [self._slot(root, rows.start) for root in roots]
        widest = max(1, *[math.prod(node.shape[1:]) for node, first in self._slots if first is not None])
        work = self._count * widest * max(1, len(self._steps))
        self.threads = (
            1 if any(root.calls_blas for root in roots) else max(1, min(means.threads, work // _ELEMENTS_PER_THREAD))
        )
        # Threads take turns to call kernels, so they are better off with fewer calls.
        self.block = max(root.block for root in roots) or max(1, BLOCK_ELEMENTS * min(self.threads, 2) // widest)
        if self.threads * len(self._steps) * self.block * widest * np.complex128().itemsize > _FREE_BYTES:
            buffers = {id(x): x.nbytes for x in self._compile(dict.fromkeys(self.roots))[1].values()}
            if (nbytes := self.threads * sum(buffers.values())) > _FREE_BYTES:
                means.reserve(nbytes)

    @property
    def whole(self) -> dict[int, Array]:
        return {slot: value for slot, value in enumerate(self._values) if value is not None}

    def _slot(self, node: Node, first: int | None) -> int:
        """Where a block of a node's rows will be, counted from the row `first`. With None, the whole node."""
        if node.value is None and node.kernel is None and first is not None:
            for piece, run in zip(node.inputs, node.runs, strict=True):
                if first < len(run):
                    return self._slot(piece, run.start + first)
                first -= len(run)
        if (node, first) not in self._slots:
            inputs = (
                []
                if node.value is not None
                else [self._slot(x, first if x.follows(node) else None) for x in node.inputs]
            )
            slot = self._slots[node, first] = len(self._values)
            self._values.append(node.value if first is None else None)
            if node.value is None:
                self._steps.append((node, inputs, slot))
            elif first is not None:
                self.sliced[slot] = node.value[first : first + self._count]
        return self._slots[node, first]

    def _compile(self, given: Mapping[int, Any]) -> tuple[list[Any], dict[int, Array]]:
        """Each step as a function of slots, and the buffers in which they work. The slots `given` have their own."""
        last_use = {slot: n for n, (_, inputs, _) in enumerate(self._steps) for slot in inputs}
        steps: list[Any] = []
        buffers: dict[int, Array] = {}
        spare: dict[Any, list[Array]] = {}
        for n, (node, inputs, slot) in enumerate(self._steps):
            for dead in {slot for slot in inputs if last_use[slot] == n and slot in buffers}:
                spare.setdefault((buffers[dead].shape[1:], buffers[dead].dtype), []).append(buffers[dead])
            kernel: Any = node.kernel
            if not isinstance(kernel, np.ufunc) or kernel.signature:
                kernel = _into(kernel) if slot in given else _fresh(kernel)
            elif slot not in given:
                pool = spare.get((node.shape[1:], node.dtype))
                buffers[slot] = (
                    pool.pop() if pool else np.empty((min(self.block, self._count), *node.shape[1:]), node.dtype)
                )
            places = [*inputs, slot] if slot in given or slot in buffers else inputs
            steps.append((_timing(kernel, node, self.threads) if self._timed else kernel, places, slot))
        return steps, buffers

    def share_out(self, outputs: Sequence[Output], check_cancelled: Callable[[], None] = lambda: None) -> None:
        """Compute all the rows. Each thread takes the next block that no other has."""
        starts = iter(range(0, self._count, self.block))

        def job() -> None:
            for _ in self.run(outputs, starts, self._count):
                check_cancelled()

        at_once([job] * self.threads)

    def run(self, outputs: Sequence[Output], starts: Iterable[int], end: int) -> Iterator[tuple[int, int]]:
        """Compute blocks of each root into what its output gives for a start and a stop. Gives those after each."""
        given = dict(zip(self.roots, outputs, strict=True))
        (steps, buffers), values, length = self._compile(given), self._values.copy(), 0
        with np.errstate():  # which restores the size of NumPy's buffers
            if self._has_long_rows():
                np.setbufsize(_LONG_ROW)
            for start in starts:
                stop = min(start + self.block, end)
                if stop - start != length:
                    length = stop - start
                    for slot, buffer in buffers.items():
                        values[slot] = buffer[:length]
                for slot, output in given.items():
                    values[slot] = output(start, stop)
                for slot, array in self.sliced.items():
                    if slot in given:
                        values[slot][...] = array[start:stop]
                    else:
                        values[slot] = array[start:stop]
                for kernel, places, slot in steps:
                    values[slot] = kernel(*[values[place] for place in places])
                yield start, stop

    def _has_long_rows(self) -> bool:
        """NumPy copies rows that are shorter than its buffers into them, which for these costs more than it saves."""
        arrays = [x for x in (*self.sliced.values(), *self.whole.values()) if x.ndim]
        plain = all(isinstance(node.kernel, np.ufunc) for node, _, _ in self._steps)
        return plain and all(x.shape[-1] >= _LONG_ROW and x.strides[-1] == x.itemsize for x in arrays)


def _into(kernel: Kernel) -> Kernel:
    def step(*arrays: Array) -> Array:
        arrays[-1][...] = kernel(*arrays[:-1])
        return arrays[-1]

    return step


def _fresh(kernel: Kernel) -> Kernel:
    """A kernel may give back its input, whose buffer is about to be used again."""
    return lambda x, *others: x.copy() if (result := kernel(x, *others)) is x else result


def _timing(kernel: Kernel, node: Node, threads: int) -> Kernel:
    def step(*arrays: Array) -> Any:
        began, result = time.perf_counter(), kernel(*arrays)
        node.seconds += (time.perf_counter() - began) / threads
        return result

    return step


def rows_of(array: Array) -> Output:
    return lambda start, stop: array[start:stop]


def compute(roots: Sequence[Node], outputs: Sequence[Array], rows: range, means: Means) -> None:
    """Fill arrays with the same rows of several nodes."""
    for region in regions(roots, rows):
        places = [rows_of(out[region.start - rows.start :]) for out in outputs]
        Pass(roots, region, means).share_out(places, means.check_cancelled)


def evaluate(nodes: Sequence[Node], means: Means) -> None:
    """Give some nodes their values, in one pass for all that have the same rows."""
    passes: dict[Any, list[Node]] = {}
    for node in nodes:
        passes.setdefault((node.rows.shape[0], node.block), []).append(node)
    for (length, block), members in passes.items():
        arrays = [
            means.allocate((-(-length // block), *x.fold.shape) if isinstance(x, Total) else x.shape, x.dtype)
            for x in members
        ]
        if block:
            outputs = [
                _share_of(out, block) if isinstance(x, Total) else rows_of(out)
                for x, out in zip(members, arrays, strict=True)
            ]
            Pass([x.rows for x in members], range(length), means).share_out(outputs, means.check_cancelled)
        else:
            compute(members, arrays, range(length), means)
        for node, out in zip(members, arrays, strict=True):
            node.value = node.fold.finish(out) if isinstance(node, Total) else out


def _share_of(shares: Array, block: int) -> Output:
    return lambda start, stop: shares[start // block, ...]


class Rows(Sliceable):
    """Stands for a node in a kernel that only takes runs of its rows. Each is computed when it is taken."""

    def __init__(self, node: Node) -> None:
        self._node, self.ndim, self.dtype = node, node.ndim, node.dtype

    def __getitem__(self, key: tuple[slice]) -> Array:
        node, rows = self._node, range(self._node.shape[0])[key[0]]
        out = np.empty((len(rows), *node.shape[1:]), node.dtype)
        compute([node], [out], rows, Means())
        return out
