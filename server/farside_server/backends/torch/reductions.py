"""Kernels that reduce, accumulate, sort and search."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from farside.core.dtypes import ORDERED, REAL_FLOATING, REAL_NUMERIC
from farside.core.errors import InvalidArgumentError
from farside.ops.shapes import many_axes, reduced
from farside_server.backends.torch.table import Cast, native


def reduction(function: Any) -> Any:
    """A kernel from `function(x, axes, **attrs)`. torch takes no axes to mean all, and NumPy to mean none."""

    def kernel(x: Tensor, /, *, axis: Any = None, keepdims: bool = False, dtype: Any = None, **attrs: Any) -> Tensor:
        axes = many_axes(axis, x.ndim)
        result = function(x, axes, **attrs) if axes else function(x.unsqueeze(0), (0,), **attrs)
        return result.reshape(reduced(tuple(x.shape), axes, keepdims))

    return kernel


def _joined(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """With `axes` made into one last axis."""
    return x.movedim(sorted(axes), list(range(-len(axes), 0))).flatten(-len(axes))


def _ordered(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype is torch.bool else x


def _var(x: Tensor, axes: tuple[int, ...], correction: float = 0.0) -> Tensor:
    count = math.prod([x.shape[axis] for axis in axes])
    return x.var(axes, correction=0) * (count / (count - correction) if count > correction else math.nan)


native("sum", Cast.RESULT, widen=True)(reduction(torch.sum))
native("prod", Cast.RESULT, widen=True)(reduction(lambda x, axes: _joined(x, axes).prod(-1)))
native("mean", Cast.RESULT, dtypes=REAL_FLOATING, widen=True)(reduction(torch.mean))
native("max", dtypes=ORDERED)(reduction(torch.amax))
native("min", dtypes=ORDERED)(reduction(torch.amin))
native("all", Cast.RESULT)(reduction(torch.all))
native("any", Cast.RESULT)(reduction(torch.any))
native("argmax", dtypes=ORDERED)(reduction(lambda x, axes: _joined(_ordered(x), axes).argmax(-1)))
native("argmin", dtypes=ORDERED)(reduction(lambda x, axes: _joined(_ordered(x), axes).argmin(-1)))
native("var", Cast.FLOATING, widen=True)(reduction(_var))
native("std", Cast.FLOATING, widen=True)(reduction(lambda x, axes, **attrs: _var(x, axes, **attrs).sqrt()))


native("backward.sum_rows")(lambda x: x.sum(0))


@native("backward.sum_like")
def _sum_like(x: Tensor, like: Tensor, /) -> Tensor:
    return x.sum_to_size(like.shape)


def _accumulation(function: Any, initial: int) -> Any:
    def kernel(x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Tensor:
        result = function(torch.atleast_1d(x), axis or 0)
        if not include_initial:
            return result
        return torch.cat([torch.full_like(result.narrow(axis or 0, 0, 1), initial), result], axis or 0)

    return kernel


native("cumulative_sum", Cast.RESULT, widen=True)(_accumulation(torch.cumsum, 0))
native("cumulative_prod", Cast.RESULT, widen=True)(_accumulation(torch.cumprod, 1))


def _sort_keys(x: Tensor) -> Tensor:
    """CUDA sorts by the bits, which would put a NaN that has its sign set before every number."""
    return x.masked_fill(x.isnan(), math.nan) if x.is_floating_point() else _ordered(x)


@native("sort", dtypes=ORDERED)
def _sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return _sort_keys(x).sort(dim=axis, descending=bool(descending), stable=bool(stable)).values


@native("argsort", dtypes=ORDERED)
def _argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return _sort_keys(x).argsort(dim=axis, descending=bool(descending), stable=bool(stable))


@native("searchsorted", Cast.COMMON, cast_inputs=slice(0, 2), dtypes=REAL_NUMERIC, widen=True)
def _searchsorted(x1: Tensor, x2: Tensor, sorter: Tensor | None = None, /, *, side: str = "left") -> Tensor:
    size = len(x1)
    if sorter is not None:
        sorter = sorter.long()
        if ((sorter < 0) | (sorter >= size)).any():
            raise InvalidArgumentError(f"sorter holds an index that is out of range for size {size}")
        x1 = x1[sorter]
    numbers = size - int(x1.isnan().sum())  # NumPy puts NaN after every number; torch does not order it
    found = torch.searchsorted(x1[:numbers].contiguous(), x2.contiguous(), side=side)
    return found.masked_fill(x2.isnan(), numbers if side == "left" else size)


native("nonzero")(lambda x: x.nonzero(as_tuple=True))
