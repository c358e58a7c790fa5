"""An index, taken apart so that a rule can ask what stands at each axis and rewrite it for each member."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from farside.core.dtypes import BOOLEAN
from farside.core.errors import OutOfRangeError
from farside.mesh.layout import Layout
from farside.mesh.planner import Value
from farside.ops.indexing import ELLIPSIS, OPERAND, WINDOW, check_position, selected_shape
from farside.ops.shapes import broadcast
from farside.ops.table import OPS

_WHOLE = (None, None, None)


@dataclasses.dataclass(eq=False)
class Item:
    """One entry of a template, with its operand if it has one."""

    entry: Any
    operand: Any = None
    axis: int = 0  # the first that it indexes

    @property
    def is_slice(self) -> bool:
        return type(self.entry) is tuple

    @property
    def is_mask(self) -> bool:
        return self.entry == OPERAND and self.operand.dtype in BOOLEAN

    @property
    def is_position(self) -> bool:
        """An integer, or an array of them."""
        return type(self.entry) is int or (self.entry == OPERAND and not self.is_mask)

    @property
    def is_array(self) -> bool:
        x = self.operand
        return self.entry == OPERAND and bool(x.ndim or self.is_mask or not x.planner.is_literal(x))

    @property
    def width(self) -> int:
        return int(self.operand.ndim if self.is_mask else self.entry not in (None, ELLIPSIS))


class Index:
    """It has an item for every axis. An ellipsis is left only if it stands for none, where it still parts arrays."""

    def __init__(self, x: Value, template: Any, operands: Sequence[Value]) -> None:
        rest = iter(operands)
        takes = [entry == OPERAND or (type(entry) is tuple and entry[0] == WINDOW) for entry in template]
        items = [Item(entry, next(rest) if own else None) for entry, own in zip(template, takes, strict=True)]
        if spare := x.ndim - sum(item.width for item in items):
            place = template.index(ELLIPSIS) if ELLIPSIS in template else len(items)
            items[place : place + 1] = [Item(_WHOLE) for _ in range(spare)]
        self._planner = x.planner
        self._arrange(x.shape, items)

    def _arrange(self, sizes: Any, items: list[Item]) -> None:
        self._sizes, self._items, axis = sizes, [], 0
        for item in items:
            self._items.append(dataclasses.replace(item, axis=axis))
            axis += item.width
        self.template = tuple([item.entry for item in items])
        self.shape = selected_shape(sizes, self.template, [x.known_spec() for x in self.operands()])
        self.arrays = [item for item in self._items if item.is_array]
        self.masks = [item for item in self.arrays if item.is_mask]
        # The shape that the arrays give, where it stands in the selection, and the sizes of its other axes.
        places = [n for n, item in enumerate(items) if item.is_mask or item.is_position]
        self.gathered: Any = broadcast(*[(None,) if item.is_mask else item.operand.shape for item in self.arrays])
        together = bool(places) and places[-1] - places[0] < len(places)
        self.destination = self._count(items[: places[0]]) if together else 0
        self.rest: Any = self.shape[: self.destination] + self.shape[self.destination + len(self.gathered) :]

    @staticmethod
    def _count(items: Sequence[Item]) -> int:
        """How many axes these add to the selection, beside the arrays'."""
        return sum(item.is_slice or item.entry is None for item in items)

    def _changed(self, changes: dict[Item, list[Item]], sizes: Any = None) -> Index:
        index = copy.copy(self)
        index._arrange(sizes or self._sizes, [new for item in self._items for new in changes.get(item, [item])])
        return index

    def at(self, axis: int | None) -> Any:
        return None if axis is None else next(item for item in self._items if 0 <= axis - item.axis < item.width)

    @property
    def lone_mask(self) -> Item | None:
        """The only array, if that is a mask with the shape of its axes. NumPy lets an empty one have any."""
        mask = self.masks[0] if len(self.arrays) == len(self.masks) == 1 else None
        return mask if mask and mask.width and mask.operand.shape == self._sizes[mask.axis :][: mask.width] else None

    def operands(self, but: Item | None = None, positions: Sequence[Value] | None = None) -> list[Value]:
        """`positions` stand in for the arrays."""
        others = dict(zip(self.arrays, positions, strict=True)) if positions else {}
        return [others.get(item, item.operand) for item in self._items if item.operand is not None and item is not but]

    def _position(self, item: Item) -> int:
        position = item.entry if item.operand is None else self._planner.item(item.operand)
        check_position(position, item.axis, self._sizes[item.axis])
        return int(position % self._sizes[item.axis])

    def _range(self, item: Item) -> range:
        size = self._sizes[item.axis]
        if item.operand is None:
            return range(size)[slice(*item.entry)]
        start, (_, length, step) = self._planner.item(item.operand), item.entry
        if not (0 <= start < size and 0 <= start + (length - 1) * step < size):
            raise OutOfRangeError(f"{length} elements from {start} do not fit axis {item.axis} of {self._sizes}")
        return range(start, start + length * step, step)

    def _static(self, item: Item) -> list[Item]:
        return [Item(_entry(self._range(item)) if item.is_slice else self._position(item))]

    def static(self) -> Index:
        """With the values of its operands in its template. It has no arrays."""
        return self._changed({item: self._static(item) for item in self._items if item.operand is not None})

    def restricted(self, item: Item, runs: Sequence[range]) -> tuple[int, bool, Layout, list[dict[str, Any]]]:
        """For a slice of the split axis, which is taken forwards.

        Gives its axis in the selection, whether it ran backwards, the selection's layout and each member's attributes.
        """
        positions, at = self._range(item), self._items.index(item)
        backwards = positions.step < 0 and len(positions) > 1
        start, step, count = min(positions[:1], default=0), abs(positions.step), len(positions)
        start = positions[-1] if backwards else start
        cuts = [[min(count, max(0, -((start - end) // step))) for end in (run.start, run.stop)] for run in runs]
        own = [
            range(start + a * step - r.start, start + b * step - r.start, step)
            for (a, b), r in zip(cuts, runs, strict=True)
        ]
        place = self._count(self._items[:at])
        place += len(self.gathered) if place >= self.destination else 0
        attrs = [{"index": (*self.template[:at], _entry(run), *self.template[at + 1 :])} for run in own]
        return place, backwards, Layout(place, tuple(map(len, own))), attrs

    def widened(self, item: Item) -> tuple[Index, int]:
        """With a slice of one element for an integer, and the axis that this adds. It has no arrays."""
        position = self._position(item)
        place = self._count(self._items[: self._items.index(item)])
        return self._changed({item: [Item((position, position + 1, None))]}), place

    def with_flat_mask(self, x: Value) -> Index:
        """For `x`, in which the lone mask's axes have been merged."""
        (mask,) = self.masks
        return self._changed({mask: [Item(OPERAND, mask.operand.reshape(mask.operand.size))]}, x.shape)

    @property
    def adds_axes(self) -> bool:
        return any(not mask.width for mask in self.masks)

    def without_masks(self, x: Value) -> tuple[Value, Index]:
        """With the positions that the masks select. For a single True or False, `x` gains an axis."""
        for mask in reversed(self.masks):
            x = x if mask.width else x.op("expand_dims", axis=mask.axis)
        changes = {}
        for mask in self.masks:
            rows = mask.operand if mask.width else mask.operand.reshape(1)
            changes[mask] = [Item(OPERAND, found) for found in self._planner.apply(OPS["nonzero"], [rows], {})]
        return x, self._changed(changes, x.shape)

    def _positioned(self, split: int | None) -> list[Item]:
        if split is None:
            return self.arrays
        return sorted([item for item in self._items if item.is_position], key=lambda item: item.axis != split)

    def positions(self, split: int | None) -> list[Value]:
        """The arrays, or if an axis is split, as `mesh.take` has them: with the integers, and that axis's first."""
        return [item.operand or self._planner.constant(item.entry) for item in self._positioned(split)]

    def for_positions(self, x: Value) -> dict[str, Any]:
        """The attributes of `mesh.take` and its kin."""
        items = [item for item in self._items if item.entry != ELLIPSIS]
        entries = [_WHOLE if i.is_position else _entry(self._range(i)) if i.is_slice else None for i in items]
        axes = tuple(map(items.index, self._positioned(x.axis)))
        return {"index": tuple(entries), "axes": axes, "bounds": (0, *[run.stop for run in x.runs])}


def _entry(run: range) -> tuple[Any, ...]:
    return (run.start, run.stop if run.stop >= 0 else None, run.step) if run else (0, 0, None)
