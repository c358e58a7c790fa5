"""Tensors that share elements. A program knows only values, so its caller has to look after these."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.array_api.tensor import Tensor
from farside.graph.program import Program
from farside.ops.indexing import numpy_key

Path: TypeAlias = list[tuple[Any, ...]]  # the indices that lead, one after the other, from a tensor to a view of it

_HOST = 0  # stands for the owner of all memory that NumPy arrays can see
_MAX_WORK = 10_000


def root(x: Any) -> Any:
    """The tensor that owns a view's elements. Anything else is its own root."""
    return x._root() if isinstance(x, Tensor) else x


def path(x: Tensor) -> Path:
    indices, view = [], x._origin
    while view is not None:
        indices.append(numpy_key(view.key.template, [np.asarray(operand) for operand in view.key.operands]))
        view = view.base._origin
    return indices[::-1]


def follow(x: Any, indices: Path) -> Any:
    for index in indices:
        x = x[index]
    return x


def overlapping(arrays: Sequence[Any], chosen: Collection[int]) -> Iterator[tuple[int, int]]:
    """Each chosen position, with each other whose tensor or NumPy array may share an element with that one."""
    owners = list(map(_owner, arrays))
    if len(set(owners)) == len(owners):
        return
    groups: dict[int, list[int]] = {}
    for position, owner in enumerate(owners):
        groups.setdefault(owner, []).append(position)
    for first in chosen:
        overlap = _memory_overlaps if owners[first] == _HOST else _views_overlap
        for second in groups[owners[first]]:
            if first != second and overlap(arrays[first], arrays[second]):
                yield first, second


def _owner(x: Any) -> int:
    if not isinstance(x, Tensor):
        return _HOST if isinstance(x, np.ndarray) else id(x)
    base = x if x._origin is None else root(x)
    return _HOST if base._h.shared else id(base)


def _memory_overlaps(*pair: Any) -> bool:
    first, second = [x._export() if isinstance(x, Tensor) else x for x in pair]
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _views_overlap(*pair: Any) -> bool:
    """Of two tensors with one root."""
    if not isinstance(pair[0], Tensor):
        return False
    if any(x._origin is None or x._origin.key.selection is None or x._origin.base._origin for x in pair):
        return True
    first, second = [[_ascending(entry) for entry in x._origin.key.selection if entry is not None] for x in pair]
    return all(map(_meet, first, second))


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
        if node.op.name == "getitem":
            for views in (targets, others):
                views.update(node.outputs if node.inputs[0] in views else ())
        elif not targets.isdisjoint(node.inputs[:1]) and not needed.isdisjoint(node.outputs):
            begun = True
    return not others.isdisjoint(program.outputs)
