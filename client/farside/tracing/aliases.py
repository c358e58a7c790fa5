"""Tensors that share elements. A program knows only values, so its caller has to look after these."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from farside.array_api.keys import Key
from farside.array_api.remaps import Remap
from farside.array_api.tensor import Tensor
from farside.graph.program import Program
from farside.ops.indexing import numpy_key

Path: TypeAlias = list[Key | Remap]  # what leads, one after the other, from a tensor to a view of it

_HOST = 0  # stands for the owner of all memory that NumPy arrays can see
_MAX_WORK = 10_000


def root(x: Any) -> Any:
    """The tensor that owns a view's elements. Anything else is its own root."""
    return x._root() if isinstance(x, Tensor) else x


def path(x: Tensor) -> Path | None:
    """None if a position on the way is itself computed."""
    keys = [origin.key for origin in x._chain()]
    return None if any(isinstance(operand, Tensor) for key in keys for operand in key.operands) else keys


def follow(x: Any, keys: Path, kind: type[Tensor]) -> Any:
    for key in keys:
        if isinstance(key, Key):
            x = x[numpy_key(key.template, [np.asarray(operand) for operand in key.operands]) or ...]
        else:
            x = x._viewed(key, kind)
    return x if type(x) is kind else x._viewed(None, kind)


def overlapping(arrays: Sequence[Any], chosen: Collection[int]) -> Iterator[tuple[int, int]]:
    """Each chosen position, with each other whose tensor or NumPy array may share an element with that one."""
    owners = list(map(_owner, arrays))
    if len(set(owners)) == len(owners):
        return
    groups: dict[int, list[int]] = {}
    for position, owner in enumerate(owners):
        groups.setdefault(owner, []).append(position)
    chosen = set(chosen)
    for owner, group in groups.items():
        if len(group) < 2 or chosen.isdisjoint(group) or not isinstance(arrays[group[0]], Tensor | np.ndarray):
            continue
        part_of, span, overlap = _IN_MEMORY if owner == _HOST else _IN_TENSOR
        parts = {position: part_of(arrays[position]) for position in group}
        begun: list[tuple[Any, int]] = []  # Only those whose spans meet are compared, so many rows are not slow.
        for (start, end), first in sorted([(span(parts[position]), position) for position in group]):
            begun = [other for other in begun if other[0] >= start]
            for _, second in begun:
                pairs = [pair for pair in ((second, first), (first, second)) if pair[0] in chosen]
                if pairs and overlap(parts[first], parts[second]):
                    yield from pairs
            begun.append((end, first))


def _owner(x: Any) -> int:
    if not isinstance(x, Tensor):
        return _HOST if isinstance(x, np.ndarray) else id(x)
    base = x if x._origin is None else root(x)
    return _HOST if base._h.shared else id(base)


def _memory(x: Any) -> Any:
    return x._export() if isinstance(x, Tensor) else x


def _memory_overlaps(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _ranges(x: Tensor) -> list[range]:
    """What a view takes of each axis of its root. Empty if that is everything, or is not known."""
    view = x._origin
    if view is None or view.key.selection is None or view.base._origin or range(0) in view.key.selection:
        return []
    return [_ascending(entry) for entry in view.key.selection if entry is not None]


def _corners(ranges: list[range]) -> tuple[list[float], list[float]]:
    return [axis.start for axis in ranges], [axis[-1] for axis in ranges] or [math.inf]


def _ranges_overlap(first: list[range], second: list[range]) -> bool:
    return all(map(_meet, first, second))


# For those with one owner: the part of it that each is, that part's first and last place, and whether two parts meet.
_IN_MEMORY: Any = _memory, byte_bounds, _memory_overlaps
_IN_TENSOR: Any = _ranges, _corners, _ranges_overlap


def _ascending(entry: int | range) -> range:
    return range(entry, entry + 1) if isinstance(entry, int) else entry if entry.step > 0 else entry[::-1]


def _meet(first: range, second: range) -> bool:
    start = max(0, -((first.start - second.start) // first.step))
    return any(n in second for n in first[start : start + second.step])  # Later ones repeat these remainders.


def used_after_write(program: Program, written: int, final: int, other: int) -> bool:
    """Whether the input `other` may be used once the input `written` has changed, on its way to the value `final`."""
    needed = {final}
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    targets, others, begun = {written}, {other}, False  # each input, with what may be views of it
    for node in program.nodes:
        if begun and not others.isdisjoint(node.inputs):
            return True
        if not node.op.allocates and len(node.outputs) == 1 and node.inputs and not node.op.stateful:
            for views in (targets, others):
                views.update(node.outputs if node.inputs[0] in views else ())
        elif not targets.isdisjoint(node.inputs[:1]) and not needed.isdisjoint(node.outputs):
            begun = True
    return not others.isdisjoint(program.outputs)
