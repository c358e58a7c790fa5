"""Kernels that make tensors, or rearrange their elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from farside.core.errors import InvalidArgumentError
from farside.ops.shapes import diagonal_offset, integers, many_axes
from farside_server.backends.torch.table import Cast, native


def _unless_a_view(x: Tensor, /, *, shape: Any) -> int:
    try:
        x.view(integers(shape, "shape"))
    except RuntimeError:
        return int(x.nbytes)
    return 0


native("reshape", demand=_unless_a_view)(lambda x, *, shape: x.reshape(integers(shape, "shape")))
native("permute_dims")(lambda x, *, axes: x.permute(integers(axes, "axes")))
native("squeeze")(lambda x, *, axis: x.squeeze(many_axes(axis, x.ndim)))
native("broadcast_to")(lambda x, *, shape: x.expand(integers(shape, "shape")))
native("broadcast_arrays")(torch.broadcast_tensors)
native("stack", Cast.RESULT)(lambda *tensors, axis=0: torch.stack(tensors, axis))
native("flip", demand=lambda x, *, axis=None: x.nbytes)(lambda x, *, axis=None: x.flip(many_axes(axis, x.ndim)))
native("tile")(lambda x, *, repetitions: x.tile(integers(repetitions, "repetitions")))
native("tril")(lambda x, *, k=0: x.tril(diagonal_offset(k, "k", *x.shape[-2:])))
native("triu")(lambda x, *, k=0: x.triu(diagonal_offset(k, "k", *x.shape[-2:])))
native("backward.reshape_like")(lambda x, like: x.reshape(like.shape))
native("backward.positions")(lambda x: torch.arange(x.numel(), device=x.device).reshape(x.shape))

native("zeros", creates=True)(lambda *, like, shape, dtype=None: like.new_zeros(integers(shape, "shape")))
native("ones", creates=True)(lambda *, like, shape, dtype=None: like.new_ones(integers(shape, "shape")))
native("full", Cast.RESULT)(lambda fill, *, shape, dtype=None: fill.expand(integers(shape, "shape")).contiguous())


@native("full_like", Cast.RESULT, cast_inputs=slice(1, None))
def _full_like(x: Tensor, fill: Tensor, /, *, dtype: Any = None) -> Tensor:
    return fill.expand(x.shape).contiguous()


@native("eye", creates=True)
def _eye(*, like: Tensor, n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    result = like.new_zeros((n_rows, n_rows if n_cols is None else n_cols))
    result.diagonal(diagonal_offset(k, "k", *result.shape)).fill_(1)
    return result


@native("expand_dims")
def _expand_dims(x: Tensor, /, *, axis: Any = 0) -> Tensor:
    for place in sorted(many_axes(axis, x.ndim + len(integers(axis, "axis")))):
        x = x.unsqueeze(place)
    return x


@native("concat", Cast.RESULT, empties=True)
def _concat(*tensors: Tensor, axis: int | None = 0) -> Tensor:
    return torch.cat([x.reshape(-1) for x in tensors]) if axis is None else torch.cat(tensors, axis)


@native("roll")
def _roll(x: Tensor, /, *, shift: Any, axis: Any = None) -> Tensor:
    shifts = integers(shift, "shift")
    if axis is None:
        return x.reshape(-1).roll(shifts[0] % x.numel()).reshape(x.shape)
    for number, place in enumerate(integers(axis, "axis")):
        x = x.roll(shifts[number % len(shifts)] % x.shape[place], place)
    return x


@native("repeat")
def _repeat(x: Tensor, counts: Tensor | None = None, /, *, repeats: Any = None, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    if counts is not None:
        # On CUDA a negative count is a device-side assertion.
        if (counts < 0).any() or counts.expand(x.shape[axis]).sum(dtype=torch.float64) >= 2**62:
            raise InvalidArgumentError("repeats must be neither negative nor too many to count")
        repeats = counts.long()
    return x.repeat_interleave(repeats, axis)
