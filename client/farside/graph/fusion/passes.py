"""One pass over some rows of a graph of nodes, a block at a time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.graph.fusion.nodes import Node, Total
from farside.ops.mesh.moves import Sliceable
from farside.ops.products import PANEL_ROWS
from farside.ops.table import Kernel

BLOCK_ELEMENTS = 1 << 15  # A few blocks fit the second-level cache, and each takes far longer than calling its kernel.
_LONG_ROW = 1 << 10


def regions(nodes: Sequence[Node], rows: range) -> list[range]:
    """The runs of these rows within which every leaf is read in one piece."""
    cuts = {cut for node in nodes for cut in node.cuts if cut in rows}
    return list(itertools.starmap(range, itertools.pairwise(sorted({rows.start, rows.stop, *cuts}))))


class Pass:
    """The steps that compute one of the `regions` of some nodes."""

    def __init__(self, roots: Sequence[Node], rows: range, timed: bool = False) -> None:
        self._count, self._timed = len(rows), timed
        self._values: list[Any] = []  # by slot: an input that every block takes whole, or a block
        self._slots: dict[tuple[Node, int | None], int] = {}
        self._steps: list[tuple[Node, list[int], int]] = []
        self.sliced: dict[int, Array] = {}  # by slot: the arrays of which each block takes its own rows
        self.roots = [self._slot(root, rows.start) for root in roots]
        widest = max(math.prod(node.shape[1:]) for node, first in self._slots if first is not None)
        self.block = PANEL_ROWS if any(root.paneled for root in roots) else max(1, BLOCK_ELEMENTS // max(1, widest))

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
            steps.append((_timing(kernel, node) if self._timed else kernel, places, slot))
        return steps, buffers

    def run(self, outputs: Sequence[Callable[[int, int], Array]]) -> Iterator[tuple[int, int]]:
        """Compute each root's rows into what its output gives for a start and a stop. Gives those after each block."""
        given = dict(zip(self.roots, outputs, strict=False))  # Any further roots are run for what their kernels do.
        (steps, buffers), values = self._compile(given), self._values.copy()
        with np.errstate():  # which restores the size of NumPy's buffers
            if self._has_long_rows():
                np.setbufsize(_LONG_ROW)
            yield from self._blocks(steps, buffers, values, given)

    def _has_long_rows(self) -> bool:
        """NumPy copies rows that are shorter than its buffers into them, which for these costs more than it saves."""
        arrays = [x for x in (*self.sliced.values(), *self.whole.values()) if x.ndim]
        plain = all(isinstance(node.kernel, np.ufunc) for node, _, _ in self._steps)
        return plain and all(x.shape[-1] >= _LONG_ROW and x.strides[-1] == x.itemsize for x in arrays)

    def _blocks(
        self, steps: list[Any], buffers: dict[int, Array], values: list[Any], given: Mapping[int, Any]
    ) -> Iterator[tuple[int, int]]:
        for start in range(0, self._count, self.block):
            stop = min(start + self.block, self._count)
            if not start or stop - start < self.block:
                for slot, buffer in buffers.items():
                    values[slot] = buffer[: stop - start]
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


def _into(kernel: Kernel) -> Kernel:
    def step(*arrays: Array) -> Array:
        arrays[-1][...] = kernel(*arrays[:-1])
        return arrays[-1]

    return step


def _fresh(kernel: Kernel) -> Kernel:
    """A kernel may give back its input, whose buffer is about to be used again."""
    return lambda x, *others: x.copy() if (result := kernel(x, *others)) is x else result


def _timing(kernel: Kernel, node: Node) -> Kernel:
    def step(*arrays: Array) -> Any:
        began, result = time.perf_counter(), kernel(*arrays)
        node.seconds += time.perf_counter() - began
        return result

    return step


def rows_of(array: Array) -> Callable[[int, int], Array]:
    return lambda start, stop: array[start:stop]


def compute(
    roots: Sequence[Node],
    outputs: Sequence[Array],
    rows: range,
    check_cancelled: Callable[[], None] = lambda: None,
    timed: bool = False,
) -> None:
    """Fill arrays with the same rows of several nodes."""
    for region in regions(roots, rows):
        places = [rows_of(out[region.start - rows.start :]) for out in outputs]
        for _ in Pass(roots, region, timed).run(places):
            check_cancelled()


def evaluate(
    nodes: Sequence[Node], allocate: Callable[[Any, Any], Array], check_cancelled: Callable[[], None], timed: bool
) -> None:
    """Give some nodes their values, in one pass for all that have the same rows."""
    passes: dict[Any, list[Node]] = {}
    for node in nodes:
        passes.setdefault((node.rows.shape[0], node.paneled), []).append(node)
    for (length, _), members in passes.items():
        totals, others = ([x for x in members if isinstance(x, Total) is is_total] for is_total in (True, False))
        outputs = [allocate(x.shape, x.dtype) for x in others]
        compute([x.rows for x in (*others, *totals)], outputs, range(length), check_cancelled, timed)
        for node, out in zip((*others, *totals), (*outputs, *[x.sum for x in totals]), strict=True):  # type: ignore[attr-defined]
            node.value = out


class Rows(Sliceable):
    """Stands for a node in a kernel that only takes runs of its rows. Each is computed when it is taken."""

    def __init__(self, node: Node) -> None:
        self._node, self.ndim, self.dtype = node, node.ndim, node.dtype

    def __getitem__(self, key: tuple[slice]) -> Array:
        node, rows = self._node, range(self._node.shape[0])[key[0]]
        out = np.empty((len(rows), *node.shape[1:]), node.dtype)
        compute([node], [out], rows)
        return out
