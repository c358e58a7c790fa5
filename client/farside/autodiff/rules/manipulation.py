"""Gradients of the ops that copy, rearrange and repeat elements."""

from __future__ import annotations

import math
from typing import Any

from farside.array_api.creation import full_like
from farside.array_api.keys import on_axis
from farside.array_api.tensor import Tensor, call, call_many
from farside.autodiff.registry import CONSTANT, GRADIENTS, RecordedOp, builtin
from farside.ops.indexing import OPERAND
from farside.ops.shapes import integers, many_axes
from farside.runtime import VirtualDevice

GRADIENTS["stop_gradient"] = GRADIENTS["variable.create"] = CONSTANT


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """A slice along one axis. Unlike `x[...]` it runs in the scope, wherever `x` is."""
    return call("gather", x, index=on_axis(axis % x.ndim, (start, stop, None)))


def reshaped_as_input(op: RecordedOp, position: int, x: Tensor) -> Tensor:
    shape = op.specs[position].shape
    if None in shape:
        return call("backward.reshape_like", x, op.inputs[position])
    return x if x.shape == shape else call("reshape", x, shape=shape)


def broadcast_as_input(op: RecordedOp, position: int, x: Tensor) -> Tensor:
    shape = op.specs[position].shape
    if None in shape:
        return call_many("broadcast_arrays", x, op.inputs[position])[0]
    return x if x.shape == shape else call("broadcast_to", x, shape=shape)


@builtin("to_device mesh.shard")
def _to_device(op: RecordedOp, g: Tensor) -> Any:
    # The backward pass itself takes a gradient off a virtual device.
    return g if g.device is op.devices[0] or isinstance(g.device, VirtualDevice) else g.to_device(op.devices[0])


@builtin("broadcast_to broadcast_arrays full")
def _broadcast(op: RecordedOp, *gradients: Tensor | None) -> Any:
    return gradients


@builtin("full_like")
def _full_like(op: RecordedOp, g: Tensor) -> Any:
    return None, g


@builtin("backward.sum_rows")
def _sum_rows(op: RecordedOp, g: Tensor) -> Any:
    return broadcast_as_input(op, 0, g)


@builtin("backward.sum_like")
def _sum_like(op: RecordedOp, g: Tensor) -> Any:
    return broadcast_as_input(op, 0, g) if op.needs[0] else None, None


@builtin("reshape expand_dims squeeze backward.reshape_like")
def _reshape(op: RecordedOp, g: Tensor) -> Any:
    return [reshaped_as_input(op, 0, g) if op.needs[0] else None, None][: len(op.needs)]


@builtin("permute_dims")
def _permute_dims(op: RecordedOp, g: Tensor) -> Any:
    order = many_axes(op.attrs["axes"], g.ndim)
    return call("permute_dims", g, axes=tuple([order.index(axis) for axis in range(g.ndim)]))


@builtin("flip tril triu")
def _own_transpose(op: RecordedOp, g: Tensor) -> Any:
    return call(op.name, g, **op.attrs)


@builtin("roll")
def _roll(op: RecordedOp, g: Tensor) -> Any:
    shifts = tuple([-shift for shift in integers(op.attrs["shift"], "shift")])
    return call("roll", g, shift=shifts, axis=op.attrs.get("axis"))


@builtin("stack")
def _stack(op: RecordedOp, g: Tensor) -> Any:
    index = on_axis(op.attrs.get("axis", 0) % g.ndim, OPERAND)
    return [call("gather", g, position, index=index) if needed else None for position, needed in enumerate(op.needs)]


@builtin("concat mesh.join")
def _concat(op: RecordedOp, g: Tensor) -> Any:
    axis = op.attrs.get("axis", 0)
    sizes: list[Any] = [spec.shape if axis is None else (spec.shape[axis],) for spec in op.specs]
    parts: list[Tensor | None] = [None] * len(sizes)
    if any(None in size for size in sizes):
        owners = call("concat", *[full_like(x, n, dtype="int32") for n, x in enumerate(op.inputs)], axis=axis)
        parts = [call("gather", g, owners == n, index=(OPERAND,)) if op.needs[n] else None for n in range(len(sizes))]
    else:
        start = 0
        for position, length in enumerate(map(math.prod, sizes)):
            parts[position] = sliced(g, axis or 0, start, start + length) if op.needs[position] else None
            start += length
    return [part if part is None else reshaped_as_input(op, position, part) for position, part in enumerate(parts)]
