"""Buffers that a program's small intermediate values are computed into, run after run.

Against a new array for each value, this saves the allocation, stays in the cache and is aligned for vector loads.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from farside.core.dtypes import Array
from farside.core.tensor_spec import TensorSpec
from farside.graph.program import Program

Layout: TypeAlias = tuple[TensorSpec, ...]

_MAX_BUFFER_BYTES = 256 << 10
_MAX_LAYOUT_BYTES = 1 << 20
_ALIGNMENT = 64
# Like every op that has `into`, these neither keep an input nor give a view of one.
_READERS = frozenset({"sum", "mean", "max", "min", "variable.assign_add", "variable.assign_sub"})


def plan(
    program: Program, specs: Mapping[int, TensorSpec], last_uses: list[list[int]]
) -> tuple[dict[int, int], Layout]:
    """The buffer of each value that can have one, and the buffers' specs. No such value can outlive a run."""
    exposed = set(program.outputs)
    for node in program.nodes:
        known = all(specs[value].nbytes is not None for value in node.inputs)
        if not (known and node.op.into):
            exposed.update(node.outputs)
        if not (known and (node.op.into or node.op.name in _READERS)):
            exposed.update(node.inputs)

    buffer_of: dict[int, int] = {}
    layout: list[TensorSpec] = []
    free: dict[TensorSpec, list[int]] = defaultdict(list)
    room = _MAX_LAYOUT_BYTES
    for node, dying in zip(program.nodes, last_uses, strict=True):
        elementwise = isinstance(node.op.into, np.ufunc) and node.op.into.signature is None
        early = [value for value in dying if elementwise and value in buffer_of]  # it may write over what it reads
        for value in early:
            free[specs[value]].append(buffer_of[value])
        for value in node.outputs:
            spec = specs[value]
            if value in exposed or not spec.ndim or not spec.nbytes:
                continue
            if free[spec]:
                buffer_of[value] = free[spec].pop()
            elif spec.nbytes <= min(room, _MAX_BUFFER_BYTES):
                buffer_of[value] = len(layout)
                layout.append(spec)
                room -= spec.nbytes + 4 * _ALIGNMENT
        for value in dying:
            if value in buffer_of and value not in early:
                free[specs[value]].append(buffer_of[value])
    return buffer_of, tuple(layout)


def allocate(layout: Layout) -> list[Array]:
    buffers = []
    for spec in layout:
        memory = np.empty((spec.nbytes or 0) + _ALIGNMENT, np.uint8)
        buffers.append(np.ndarray(spec.shape, spec.dtype, memory.data, -memory.ctypes.data % _ALIGNMENT))  # type: ignore[arg-type]
    return buffers


@functools.lru_cache(maxsize=8)
def spare_sets(owner: object) -> list[list[Array]]:
    """Sets of buffers that no run is using. Only the programs that ran last keep theirs."""
    return []
