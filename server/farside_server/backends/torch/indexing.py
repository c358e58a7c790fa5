"""Indexing by NumPy's rules. torch has no negative steps, and puts gathered axes elsewhere when integers take part.

Every index is checked before torch sees it, because on CUDA one that is out of range trips a device-side assertion,
after which the process can use no GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from farside.core.dtypes import NUMERIC
from farside.core.errors import OutOfRangeError
from farside.ops.indexing import ELLIPSIS, OPERAND, ROW, WINDOW, check_position
from farside_server.backends.torch.table import Cast, native
from farside_server.backends.torch.values import TORCH_HALF

_COPY_RATIO = 8  # a view this many times smaller than its base is copied, so that the base can be freed


def checked(indices: Tensor, axis: int, size: int) -> Tensor:
    """The indices as int64, counted from the front."""
    indices = indices.long()
    if indices.numel():
        for extreme in torch.stack(torch.aminmax(indices)).tolist():
            check_position(extreme, axis, size)
    return torch.where(indices < 0, indices + size, indices)


class _Selection:
    """An index, as a view of `x` whose leading axes are picked from by `indices`."""

    def __init__(self, x: Tensor, template: tuple[Any, ...], operands: tuple[Tensor, ...]) -> None:
        rest = iter(operands)
        entries = [(entry, next(rest) if _takes_operand(entry) else None) for entry in template]
        spare = x.ndim - sum(_width(*pair) for pair in entries)
        self.view = x
        self.repeats = False  # whether an element may be named twice
        self._picked: dict[int, Tensor] = {}  # by axis of the view
        self._reversed: list[int] = []  # counted among the axes that are not picked from
        self._at = self._axis = 0  # the next axis of the view, and of x
        places, destination = [], 0
        for place, (entry, operand) in enumerate(entries):
            if entry == OPERAND or type(entry) is int:
                places.append(place)
                destination = self._at - len(self._picked)
                self._pick(entry if operand is None else operand)
            elif entry is None:
                self.view = self.view.unsqueeze(self._at)
                self._at += 1
            elif entry == ELLIPSIS:
                self._at += spare
            else:
                self._slice(entry, operand)
            self._axis += spare if entry == ELLIPSIS else _width(entry, operand)
        self.indices = torch.broadcast_tensors(*self._picked.values())
        self.view = self.view.movedim(tuple(self._picked), tuple(range(len(self._picked))))
        # Gathered axes stand where their indices did if those are neighbours, and otherwise first.
        destination = destination if places and places[-1] - places[0] < len(places) else 0
        self._front = tuple(range(self.indices[0].ndim if self.indices else 0))
        self._final = tuple([axis + destination for axis in self._front])
        self._reversed = [axis + len(self._front) for axis in self._reversed]

    def _pick(self, item: Tensor | int) -> None:
        if isinstance(item, int) or (item.dtype is not torch.bool and not item.ndim):
            check_position(int(item), self._axis, self.view.shape[self._at])
            self.view = self.view.select(self._at, int(item))
            return
        if item.dtype is torch.bool:
            if not item.ndim:
                self.view, item = self.view.unsqueeze(self._at), item.reshape(1)
            arrays = item.nonzero(as_tuple=True)
        else:
            arrays, self.repeats = (checked(item, self._axis, self.view.shape[self._at]),), True
        for array in arrays:
            self._picked[self._at] = array
            self._at += 1
        try:
            torch.broadcast_shapes(*[array.shape for array in self._picked.values()])
        except RuntimeError:
            shapes = " and ".join(str(tuple(array.shape)) for array in self._picked.values())
            raise OutOfRangeError(f"indices of shapes {shapes} do not broadcast together") from None

    def _slice(self, entry: tuple[Any, ...], start: Tensor | None) -> None:
        size = self.view.shape[self._at]
        if start is None:
            span = range(size)[slice(*entry)]
        else:
            span = range(int(start), int(start) + entry[1] * entry[2], entry[2])
            if not (0 <= span[0] < size and 0 <= span[-1] < size):
                raise OutOfRangeError(f"{entry[1]} elements from {span[0]} do not fit axis {self._axis} of size {size}")
        if span.step < 0:
            span = span[::-1]
            self._reversed.append(self._at - len(self._picked))
        forward = slice(span[0], span[-1] + 1, min(span.step, size)) if span else slice(0, 0)
        self.view = self.view[(slice(None),) * self._at + (forward,)]
        self._at += 1

    def read(self) -> Tensor:
        result = self.view[self.indices] if self.indices else self.view
        return (result.flip(self._reversed) if self._reversed else result).movedim(self._front, self._final)

    def arrange(self, value: Tensor) -> Tensor:
        """A value in the shape that `read` gives, in that of `view[indices]`."""
        shape = (*(self.indices[0].shape if self.indices else ()), *self.view.shape[len(self.indices) :])
        final = torch.empty(shape, device="meta").movedim(self._front, self._final).shape
        while value.ndim > len(final) and value.shape[0] == 1:
            value = value[0]
        try:
            value = value.expand(final).movedim(self._final, self._front)
        except RuntimeError:
            raise ValueError(f"a value of shape {tuple(value.shape)} does not broadcast to {tuple(final)}") from None
        return value.flip(self._reversed) if self._reversed else value


def _takes_operand(entry: Any) -> bool:
    return bool(entry == OPERAND or (type(entry) is tuple and entry[0] == WINDOW))


def _width(entry: Any, operand: Tensor | None) -> int:
    if entry == OPERAND and operand is not None and operand.dtype is torch.bool:
        return int(operand.ndim)
    return 0 if entry is None or entry == ELLIPSIS else 1


@native("getitem gather", numbers=slice(1, None), empties=True)
def _getitem(x: Tensor, /, *operands: Tensor, index: tuple[Any, ...] = ROW) -> Tensor:
    selection = _Selection(x, index, operands)
    result = selection.read()
    return result.clone() if not selection.indices and result.numel() * _COPY_RATIO <= x.numel() else result


def _flattened(selection: _Selection, value: Tensor) -> tuple[Tensor, Tensor]:
    """The position among the picked axes of each thing that the indices name, and the part of `value` for it."""
    positions = torch.zeros_like(selection.indices[0])
    for array, size in zip(selection.indices, selection.view.shape, strict=False):
        positions = positions * size + array
    return positions.reshape(-1), value.flatten(0, positions.ndim - 1)


def _setitem(x: Tensor, value: Tensor, /, *operands: Tensor, index: tuple[Any, ...]) -> None:
    selection = _Selection(x, index, operands)
    view, indices, value = selection.view, selection.indices, selection.arrange(value)
    if not indices:
        view.copy_(value)
    elif value.numel():
        if selection.repeats:  # NumPy keeps the last value for an element that is named twice; torch keeps any
            positions, value = _flattened(selection, value)
            positions, order = positions.sort(stable=True)
            last = order[positions != torch.cat([positions[1:], positions.new_full((1,), -1)])]
            value, indices = value[last], [array.reshape(-1)[last] for array in indices]
        view.index_put_(tuple(indices), value)


def _add_at(x: Tensor, values: Tensor, /, *operands: Tensor, index: tuple[Any, ...]) -> None:
    selection = _Selection(x, index, operands)
    view, indices, values = selection.view, selection.indices, selection.arrange(values)
    if not indices:
        view.add_(values)
    elif x.dtype not in TORCH_HALF:
        view.index_put_(tuple(indices), values, accumulate=True)
    elif values.numel():  # The sums are taken in float32, and only what is named is widened for that.
        positions, values = _flattened(selection, values)
        positions, places = positions.unique(return_inverse=True)
        named = torch.unravel_index(positions, view.shape[: len(indices)])
        view.index_put_(named, view[named].float().index_put_((places,), values.float(), accumulate=True).to(x.dtype))


def _writing(name: str, write: Any, **traits: Any) -> None:
    def on_a_copy(x: Tensor, /, *operands: Tensor, index: tuple[Any, ...]) -> Tensor:
        write(result := x.clone(memory_format=torch.contiguous_format), *operands, index=index)
        return result

    native(name, inplace=write, numbers=slice(2, None), empties=True, **traits)(on_a_copy)


_writing("setitem", _setitem, cast=Cast.RESULT, cast_inputs=slice(0, 2))
_writing("add_at", _add_at, dtypes=NUMERIC)


@native("take", empties=True)
def _take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    taken = x.index_select(axis, checked(indices, axis, x.shape[axis]).reshape(-1))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@native("take_along_axis")
def _take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    return torch.take_along_dim(x, checked(indices, axis % x.ndim, x.shape[axis]), axis)


@native("edges")
def _edges(x: Tensor, /, *, count: int) -> Tensor:
    for axis, size in enumerate(x.shape):
        if size > 2 * count + 1:
            x = torch.cat([x.narrow(axis, 0, count + 1), x.narrow(axis, size - count, count)], axis)
    return x
