"""Ops that read and write by index, with NumPy's rules.

An index is split into a template, which is the attribute `index`, and operands. So `x[i]` and `x[i : i + n]` have one
signature for every `i`. Each entry of a template is one of:

    None                    a new axis
    ELLIPSIS                as many whole axes as are left over
    OPERAND                 the next operand: integers of any rank, or a mask
    an integer              itself
    (start, stop, step)     that slice
    (WINDOW, length, step)  `length` elements, from the position that the next operand gives
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN, INTEGRAL, Array
from farside.core.errors import InvalidArgumentError, OutOfRangeError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.blocks import by_element, fits, quick_if_small
from farside.ops.shapes import (
    INDEX,
    broadcast,
    check_broadcasts_to,
    check_integral,
    check_keeps_imaginary,
    elements,
    integer,
    one_axis,
    product,
    replaced,
)
from farside.ops.table import Kernel, Scalars, define

ELLIPSIS = "..."
OPERAND = "operand"
WINDOW = "window"
ROW = (OPERAND,)  # `x[i]`. It is the default for reading, since only an op with no attributes takes the fastest path.

# A result this many times smaller than its base is copied, so that it neither keeps the base alive nor stops a write
# from reusing the base's buffer. Either way a read followed by a write costs in proportion to what was selected.
_COPY_RATIO = 8


def check_position(position: int, axis: int, size: int | None) -> None:
    if size is not None and not -size <= position < size:
        raise OutOfRangeError(f"index {position} is out of range for axis {axis}, which has size {size}")


def _is_window(entry: Any) -> bool:
    return type(entry) is tuple and entry[:1] == (WINDOW,)


def _paired(index: Any, operands: Sequence[TensorSpec]) -> list[tuple[Any, TensorSpec | None]]:
    """Each entry of a template with its operand."""
    if type(index) is not tuple:
        raise InvalidArgumentError(f"an index template is a tuple, not {index!r}")
    takers = [entry == OPERAND or _is_window(entry) for entry in index]
    if sum(takers) != len(operands):
        raise InvalidArgumentError(f"the index {index} takes {sum(takers)} operands, not {len(operands)}")
    rest = iter(operands)
    return [(entry, next(rest) if takes else None) for entry, takes in zip(index, takers, strict=True)]


def _axes_used(entry: Any, operand: TensorSpec | None) -> int:
    if entry == OPERAND and operand is not None and operand.dtype in BOOLEAN:
        return operand.ndim
    return 0 if entry is None or entry == ELLIPSIS else 1


def _slice_length(entry: Any, start: TensorSpec | None, size: int | None) -> int | None:
    if type(entry) is not tuple or len(entry) != 3:
        raise InvalidArgumentError(f"{entry!r} is not an entry of an index template")
    if entry[2] == 0:
        raise InvalidArgumentError("the step of a slice must not be zero")
    if start is None:
        bounds = [None if bound is None else integer(bound, "each bound of a slice") for bound in entry]
        return None if size is None else len(range(size)[slice(*bounds)])
    check_integral(start, "the start of a window")
    length, step = integer(entry[1], "length"), integer(entry[2], "step")
    if start.ndim or length < 1 or (size is not None and (length - 1) * abs(step) >= size):
        raise InvalidArgumentError(f"{entry} from a start of shape {start.shape} does not fit an axis of size {size}")
    return length


def _gathered_shape(operand: TensorSpec, sizes: Shape) -> Shape:
    """What an operand adds to the result, given the sizes of the axes that it indexes."""
    if operand.dtype in INTEGRAL:
        if sizes == (0,) and product(operand.shape):
            raise OutOfRangeError("every index is out of range for an axis of size 0")
        return operand.shape
    if operand.dtype not in BOOLEAN:
        raise OutOfRangeError(f"an index holds integers or booleans, not {operand.dtype}; convert it with astype")
    # NumPy lets an empty mask stand for any size.
    if any(
        ours not in (None, 0, theirs) and theirs is not None for ours, theirs in zip(operand.shape, sizes, strict=True)
    ):
        raise OutOfRangeError(f"a mask of shape {operand.shape} does not match the axes of sizes {sizes}")
    return (None,)


def selected_shape(shape: Shape, index: Any, operands: Sequence[TensorSpec]) -> Shape:
    entries = _paired(index, operands)
    spare = len(shape) - sum(_axes_used(*pair) for pair in entries)
    if spare < 0:
        raise OutOfRangeError(f"too many indices for a tensor of shape {shape}")
    if index.count(ELLIPSIS) > 1:
        raise OutOfRangeError("an index may hold only one ellipsis")
    result: list[int | None] = []
    gathered: dict[int, Shape] = {}  # by place in the template
    axis = destination = 0
    for place, (entry, operand) in enumerate(entries):
        used = spare if entry == ELLIPSIS else _axes_used(entry, operand)
        sizes = shape[axis : axis + used]
        if entry is None:
            result.append(1)
        elif entry == ELLIPSIS:
            result += sizes
        elif type(entry) is int:
            check_position(entry, axis, sizes[0])
            gathered[place], destination = (), len(result)
        elif entry == OPERAND and operand is not None:
            gathered[place], destination = _gathered_shape(operand, sizes), len(result)
        else:
            result.append(_slice_length(entry, operand, sizes[0]))
        axis += used
    if gathered:
        # Gathered axes stand where their indices did if those are neighbours, and otherwise first.
        if max(gathered) - min(gathered) >= len(gathered):
            destination = 0
        try:
            result[destination:destination] = broadcast(*gathered.values())
        except InvalidArgumentError as error:
            raise OutOfRangeError(f"indices of {error.message}") from None
    return (*result, *shape[axis:])


def numpy_key(index: tuple[Any, ...], operands: Sequence[Any]) -> tuple[Any, ...]:
    """The NumPy index that a template and its operands stand for."""
    key: list[Any] = []
    rest = iter(operands)
    for entry in index:
        if entry == OPERAND:
            operand = next(rest)
            key.append(operand if operand.ndim else operand.item())
        elif type(entry) is not tuple:
            key.append(... if entry == ELLIPSIS else entry)
        elif entry[0] == WINDOW:
            start = int(next(rest))
            stop = start + entry[1] * entry[2]
            key.append(slice(start, stop if stop >= 0 else None, entry[2]))
        else:
            key.append(slice(*entry))
    return tuple(key)


def checked_key(x: Array, index: tuple[Any, ...], operands: Sequence[Array]) -> tuple[Any, ...]:
    """As `numpy_key`, but refuses a window that NumPy would cut short, since the rule has promised its length."""
    key = numpy_key(index, operands)
    if operands and any(type(entry) is tuple and entry[0] == WINDOW for entry in index):
        widths = [
            0 if item is None or item is ... or type(item) is bool else item.ndim if _is_mask(item) else 1
            for item in key
        ]
        axis = 0
        for entry, item, width in zip(index, key, widths, strict=True):
            if _is_window(entry) and (item.start < 0 or len(range(x.shape[axis])[item]) != entry[1]):
                raise OutOfRangeError(f"{entry[1]} elements from {item.start} do not fit axis {axis} of {x.shape}")
            axis += x.ndim - sum(widths) if item is ... else width
    return key


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype in BOOLEAN


def _getitem_rule(x: TensorSpec, /, *operands: TensorSpec, index: Any = ROW) -> TensorSpec:
    return TensorSpec(selected_shape(x.shape, index, operands), x.dtype)


def compact(x: Any) -> Any:
    """A copy in place of a view that is a small part of its base."""
    return x.copy() if x.base is not None and x.nbytes * _COPY_RATIO <= x.base.nbytes else x


def _getitem(x: Array, /, *operands: Array, index: tuple[Any, ...] = ROW) -> Any:
    return compact(x[checked_key(x, index, operands)])


def _getitem_demand(x: Array, /, *operands: Array, index: tuple[Any, ...] = ROW) -> int:
    if not any(operand.ndim or _is_mask(operand) for operand in operands):
        view = x[checked_key(x, index, operands)]
        return int(view.nbytes) if view.base is not None and view.nbytes * _COPY_RATIO <= view.base.nbytes else 0
    selected = max([int(np.count_nonzero(operand)) for operand in operands if _is_mask(operand)], default=0)
    shape = selected_shape(x.shape, index, [TensorSpec(operand.shape, operand.dtype) for operand in operands])
    size = math.prod([selected if length is None else length for length in shape])
    return size * x.itemsize + mask_bytes(x, operands, index, np.count_nonzero)


def mask_bytes(x: Array | TensorSpec, operands: Sequence[Any], index: Any, selected: Kernel = elements) -> int:
    """NumPy turns a mask into the positions that it selects, unless it is the whole index and covers every axis."""
    if index == ROW and operands[0].ndim == x.ndim:
        return 0
    return sum(int(selected(mask)) * mask.ndim * INDEX.itemsize for mask in operands if mask.dtype in BOOLEAN)


def _setitem_rule(x: TensorSpec, value: TensorSpec, /, *operands: TensorSpec, index: Any) -> TensorSpec:
    target, shape = selected_shape(x.shape, index, operands), value.shape
    while len(shape) > len(target) and shape[0] in (1, None):
        shape = shape[1:]
    check_broadcasts_to(shape, target, "a value")
    check_keeps_imaginary(value.dtype, x.dtype)
    return x


def _setitem_in_place(x: Array, value: Array, /, *operands: Array, index: tuple[Any, ...]) -> Array:
    while value.ndim and value.shape[0] == 1:
        value = value[0, ...]
    # NumPy checks every index and the value's shape before it writes. It converts an array as it goes, which
    # cannot fail, but would refuse a single number that does not fit.
    x[checked_key(x, index, operands)] = value if value.ndim else value.astype(x.dtype, copy=False)
    return x


def _setitem(x: Array, value: Array, /, *operands: Array, index: tuple[Any, ...]) -> Array:
    return _setitem_in_place(x.copy(), value, *operands, index=index)


def _take_rule(x: TensorSpec, indices: TensorSpec, /, *, axis: Any = None) -> TensorSpec:
    check_integral(indices, "indices")
    shape, axis = ((product(x.shape),), 0) if axis is None else (x.shape, one_axis(axis, x.ndim))
    return TensorSpec(replaced(shape, axis, *_gathered_shape(indices, (shape[axis],))), x.dtype)


def _take(x: Array, indices: Array, /, *, axis: int | None = None) -> Any:
    if axis is None or x.flags.c_contiguous:
        return x.take(indices.astype(np.intp, copy=False), axis)
    return x[(slice(None),) * (axis % x.ndim) + (indices,)]  # `take` would first copy all of x


def _take_without_copies(x: Array, indices: Array, /, *, axis: int | None = None) -> Any:
    """`take` needs both of its inputs contiguous, and converts all the indices at once."""
    if x.flags.c_contiguous and (fits(indices) or (indices.flags.carray and indices.dtype == np.intp)):
        return _take(x, indices, axis=axis)
    if axis is None:
        flat = x.reshape(-1) if x.flags.c_contiguous else x.flat
        return by_element(lambda block: flat[block.astype(np.intp)], [indices], x.dtype)
    return np.array(x[(slice(None),) * (axis % x.ndim) + (indices,)], copy=None if indices.ndim else True)


def _take_along_axis_rule(x: TensorSpec, indices: TensorSpec, /, *, axis: Any = -1) -> TensorSpec:
    check_integral(indices, "indices")
    axis = one_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(f"indices of shape {indices.shape} must have as many dimensions as {x.shape}")
    return TensorSpec(broadcast(replaced(x.shape, axis, 1), indices.shape), x.dtype)


def _take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    return np.take_along_axis(x, indices, axis)


def _take_along_axis_workspace(x: TensorSpec, indices: TensorSpec, /, *, axis: int = -1) -> int:
    """NumPy indexes each of the other axes by all of its positions."""
    return sum(size or 0 for size in replaced(x.shape, axis % x.ndim)) * INDEX.itemsize


def _edges_rule(x: TensorSpec, /, *, count: Any) -> TensorSpec:
    """The first `count + 1` and last `count` elements of each axis: the least that NumPy prints as it would `x`."""
    if integer(count, "count") < 0:
        raise InvalidArgumentError(f"count must not be negative, and is {count}")
    return TensorSpec([None if size is None else min(size, 2 * count + 1) for size in x.shape], x.dtype)


def _edges(x: Array, /, *, count: int) -> Any:
    kept = [np.r_[: count + 1, size - count : size] if size > 2 * count else np.arange(size) for size in x.shape]
    return x[np.ix_(*kept)]


define("getitem", _getitem_rule, _getitem, pinned=True, allocates=False, demand=_getitem_demand)
# The same for indices that are tensors. It makes no view, so it is placed like any other op.
define("gather", _getitem_rule, _getitem, demand=_getitem_demand)
define(
    "setitem",
    _setitem_rule,
    _setitem,
    inplace=_setitem_in_place,
    scalars=Scalars.WEAK,
    promoted=slice(0, 2),
    pinned=True,
    workspace=lambda x, value, *operands, index: mask_bytes(x, operands, index),
)
define("take", _take_rule, _take_without_copies, specialize=quick_if_small(_take, _take_without_copies))
define("take_along_axis", _take_along_axis_rule, _take_along_axis, workspace=_take_along_axis_workspace)
define("edges", _edges_rule, _edges, pinned=True)
