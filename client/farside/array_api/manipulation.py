"""Manipulation functions. Unlike NumPy's, none of them gives a view: a write to the result leaves the input alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farside.array_api.keys import as_integers, on_axis
from farside.array_api.tensor import Axes, Tensor, TensorLike, call, call_many, known_size, plain, shaped
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.indexing import OPERAND
from farside.ops.shapes import broadcast, integers, many_axes, one_axis


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    return call_many("broadcast_arrays", *arrays) if arrays else []


def broadcast_shapes(*shapes: int | Sequence[int | None]) -> tuple[int | None, ...]:
    """The shape that tensors of these shapes broadcast to. A size may be None, which means unknown."""
    given = [shape if isinstance(shape, tuple) else (shape,) for shape in map(plain, shapes)]
    return broadcast(*[TensorSpec(shape, bool).shape for shape in given])


def broadcast_to(x: TensorLike, /, shape: tuple[int, ...]) -> Tensor:
    return call("broadcast_to", x, shape=shape)


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    return call("concat", *arrays, axis=axis)


def expand_dims(x: TensorLike, /, axis: Axes = 0) -> Tensor:
    return call("expand_dims", x, axis=axis)


def flip(x: TensorLike, /, *, axis: Axes | None = None) -> Tensor:
    return call("flip", x, axis=axis)


def moveaxis(x: TensorLike, source: Axes, destination: Axes, /) -> Tensor:
    x = shaped(x)
    sources, destinations = (many_axes(integers(plain(axes), "axis"), x.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise InvalidArgumentError(f"source {source} and destination {destination} must name as many axes")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return permute_dims(x, tuple([moved[place] if place in moved else next(others) for place in range(x.ndim)]))


def permute_dims(x: TensorLike, /, axes: tuple[int, ...]) -> Tensor:
    return call("permute_dims", x, axes=axes)


def repeat(x: TensorLike, repeats: TensorLike, /, *, axis: int | None = None) -> Tensor:
    if isinstance(repeats, int | np.integer):
        return call("repeat", x, repeats=repeats, axis=axis)
    return call("repeat", x, as_integers(repeats), axis=axis)


def reshape(x: TensorLike, /, shape: Axes, *, copy: bool | None = None) -> Tensor:
    """The elements in another shape. The result is independent of `x` whatever `copy` is."""
    return call("reshape", x, shape=shape)


def roll(x: TensorLike, /, shift: Axes, *, axis: Axes | None = None) -> Tensor:
    return call("roll", x, shift=shift, axis=axis)


def squeeze(x: TensorLike, /, axis: Axes) -> Tensor:
    return call("squeeze", x, axis=axis)


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    return call("stack", *arrays, axis=axis)


def tile(x: TensorLike, repetitions: tuple[int, ...], /) -> Tensor:
    return call("tile", x, repetitions=repetitions)


def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = shaped(x)
    axis = one_axis(plain(axis), x.ndim)
    index = on_axis(axis, OPERAND)
    return tuple([call("gather", x, position, index=index) for position in range(known_size(x, axis))])
