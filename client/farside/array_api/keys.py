"""Turns what stands between square brackets into the template and operands of an indexing op."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farside.core.dtypes import BOOLEAN, EXACT, INTEGRAL
from farside.core.errors import DTypeError, InvalidArgumentError, OutOfRangeError
from farside.core.tensor_spec import Shape
from farside.ops.indexing import ELLIPSIS, OPERAND, ROW, WINDOW, check_position
from farside.ops.table import OPS, Attrs, Op
from farside.runtime import Known, Operand

# A basic index in normal form: a position or a range for every axis, and None for each new one.
Selection: TypeAlias = tuple[int | range | None, ...]

_GETITEM = OPS["getitem"]
_WHOLE = (None, None, None)
_LARGEST = 2**63 - 1


class Key(NamedTuple):
    template: tuple[Any, ...]
    operands: tuple[Any, ...]
    # It holds no mask and no array of integers.
    basic: bool
    # NumPy would give a view with elements in it. One integer for each axis gives a copy.
    view: bool
    # None unless the key is basic and every dimension is known.
    selection: Selection | None

    @property
    def op(self) -> Op:
        return _GETITEM

    @property
    def attrs(self) -> Attrs:
        return {"index": self.template}


@functools.lru_cache(maxsize=256)
def _whole_rows(shape: tuple[int, ...]) -> Selection:
    return tuple(map(range, shape[1:]))


def row(position: int, shape: tuple[Any, ...]) -> Key:
    """The key for a valid position on the first axis of a tensor that is known to have elements."""
    return Key(ROW, (position,), True, len(shape) > 1, (position % shape[0], *_whole_rows(shape)))


def whole(shape: Shape) -> Key:
    return Key((), (), True, True, None if None in shape else tuple([range(size or 0) for size in shape]))


def parse(key: Any, shape: Shape) -> Key:
    if type(key) is int and shape and None not in shape and 0 not in shape:  # A loop over rows: worth a short cut.
        check_position(key, 0, shape[0])
        return row(key, shape)
    items = [item if type(item) is int else _item(item) for item in (key if isinstance(key, tuple) else (key,))]
    widths = [1 if type(item) is int else _width(item) for item in items]
    spare = len(shape) - sum(widths)
    if spare < 0:
        raise OutOfRangeError(f"too many indices for a tensor of shape {shape}")
    dots = sum([item is ... for item in items])
    if dots > 1:
        raise OutOfRangeError("an index may hold only one ellipsis")

    template: list[Any] = []
    operands: list[Any] = []
    selection: list[int | range | None] = []
    basic, known, axis, scalars = True, None not in shape, 0, 0
    for item, width in zip(items, widths, strict=True):
        if type(item) is int:
            size = shape[axis]
            check_position(item, axis, _LARGEST if size is None else size)
            template.append(OPERAND)
            operands.append(item)
            selection.append(item if size is None else item % size)
        elif item is None:
            template.append(None)
            selection.append(None)
        elif item is ...:
            template.append(ELLIPSIS)
            selection += [range(size or 0) for size in shape[axis : axis + spare]]
            axis += spare
        elif type(item) is slice:
            size = shape[axis]
            if size is None:
                template.append((item.start, item.stop, item.step))
            else:
                positions = range(size)[item]
                _add_range(positions, size, template, operands)
                selection.append(positions)
        else:
            # A scalar of `farside.numpy` indexes as an integer does, although the client does not know its value.
            scalar = not isinstance(item, np.ndarray | int) and item._is_scalar and item.dtype not in BOOLEAN
            basic, known, scalars = basic and scalar, False, scalars + scalar
            template.append(OPERAND)
            operands.append(item)
        axis += width
    selection += [range(size or 0) for size in shape[axis:]]
    view = basic and bool(spare or dots or len(items) > scalars + sum([type(item) is int for item in items]))
    if basic and known:
        return Key(tuple(template), tuple(operands), True, view and range(0) not in selection, tuple(selection))
    return Key(tuple(template), tuple(operands), basic, view, None)


def compose(outer: Selection, inner: Selection, shape: Shape) -> Key:
    """The one key that selects from a tensor of `shape` what `inner` selects from `outer`. Neither is empty."""
    selection: list[int | range | None] = []
    picks = iter(inner)
    for entry in outer:
        if isinstance(entry, int):
            selection.append(entry)
            continue
        while (pick := next(picks)) is None:
            selection.append(None)
        if isinstance(pick, int):
            selection += [] if entry is None else [entry[pick]]
        elif entry is None:
            selection.append(None)
        else:
            start, step = entry[pick.start], entry.step * pick.step
            selection.append(range(start, start + step * len(pick), step))
    selection += picks

    template: list[Any] = []
    operands: list[Any] = []
    sizes = iter(shape)
    for entry in selection:
        size = None if entry is None else next(sizes)
        if isinstance(entry, range):
            _add_range(entry, size, template, operands)
        else:
            template.append(None if entry is None else OPERAND)
            operands += [] if entry is None else [entry]
    return Key(tuple(template), tuple(operands), True, True, tuple(selection))


def on_axis(axis: int, entry: Any) -> tuple[Any, ...]:
    """The template with `entry` at an axis, counted from 0, and every other axis whole."""
    return (*[_WHOLE] * axis, entry)


def as_integers(operand: Any) -> Any:
    """An operand that must hold integers. An empty list would otherwise count as floating point."""
    return np.zeros(0, np.int64) if isinstance(operand, list | tuple) and not operand else operand


def without_operands(selection: Selection) -> tuple[Any, ...]:
    """A template that selects the same, with every position written into it."""
    return tuple(
        (entry.start, entry.stop if entry.stop >= 0 else None, entry.step) if isinstance(entry, range) else entry
        for entry in selection
    )


def _add_range(positions: range, size: int | None, template: list[Any], operands: list[Any]) -> None:
    if not positions:
        template.append((0, 0, None))
    elif positions == range(size or 0):
        template.append(_WHOLE)
    else:
        template.append((WINDOW, len(positions), positions.step if len(positions) > 1 else 1))
        operands.append(positions.start)


def _item(item: Any) -> Any:
    """One item of a key as an int, None, an ellipsis, a slice of ints, a tensor or an array."""
    if isinstance(item, Operand) and type(item._h) is Known and item._h.spec.dtype in INTEGRAL:
        return int(item._h.value)
    if item is None or item is ... or isinstance(item, Operand | np.ndarray):
        return item
    if type(item) is slice:
        if (step := _bound(item.step)) == 0:
            raise InvalidArgumentError("the step of a slice must not be zero")
        return slice(_bound(item.start), _bound(item.stop), step)
    if isinstance(item, bool | np.bool_):
        return np.asarray(item)
    if isinstance(item, list | tuple | range):
        try:
            array = np.asarray(item)
        except ValueError as error:
            raise InvalidArgumentError(f"this list is not a valid index: {error}") from None
        if array.dtype in EXACT or not array.size:
            return array if array.size else array.astype(np.intp)
    elif hasattr(item, "__index__"):
        return operator.index(item)
    raise OutOfRangeError(
        f"an index is made of integers, slices, None, ... and integer or boolean arrays, not {item!r}"
    )


def _bound(bound: Any) -> int | None:
    try:
        return None if bound is None else max(-_LARGEST, min(operator.index(bound), _LARGEST))
    except TypeError:
        raise DTypeError(f"the bounds of a slice are integers or None, not {bound!r}") from None


def _width(item: Any) -> int:
    """How many axes an item indexes."""
    if item is None or item is ...:
        return 0
    return int(item.ndim) if type(item) is not slice and item.dtype in BOOLEAN else 1
