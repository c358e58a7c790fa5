"""Gradients of the ops that reduce or accumulate along axes, and of the vector norm."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.array_api.creation import ones_like, zeros_like
from farside.array_api.tensor import Tensor, call, known_size
from farside.autodiff.registry import Complex, RecordedOp, builtin
from farside.autodiff.rules.elementwise import direction, nonzero_or_one
from farside.autodiff.rules.manipulation import broadcast_as_input, reshaped_as_input, sliced
from farside.core.dtypes import HALF
from farside.ops.shapes import many_axes, product


def _axes(op: RecordedOp) -> tuple[int, ...]:
    return many_axes(op.attrs.get("axis"), op.specs[0].ndim)


def _aligned(op: RecordedOp, x: Tensor) -> Tensor:
    """Something shaped like the output, made to broadcast against the input."""
    axes = _axes(op)
    if op.attrs.get("keepdims") or sorted(axes) == list(range(len(axes))):
        return x
    return call("expand_dims", x, axis=axes)


def count(op: RecordedOp, axes: tuple[int, ...]) -> Any:
    """How many elements of the first input lie along `axes`: a number, or if that is not known yet, a tensor."""
    size = product([op.specs[0].shape[axis] for axis in axes])
    if size is not None:
        return size
    return call("sum", ones_like(op.inputs[0], dtype="float64"), axis=axes, keepdims=True)


def _share(x: Tensor, among: int | Tensor) -> Tensor:
    if x.dtype in HALF:  # which cannot hold a large count
        return (x.astype("float32") / among).astype(x.dtype)
    return x / among


@builtin("sum")
def _sum(op: RecordedOp, g: Tensor) -> Any:
    return broadcast_as_input(op, 0, _aligned(op, g))


@builtin("mean")
def _mean(op: RecordedOp, g: Tensor) -> Any:
    return broadcast_as_input(op, 0, _share(_aligned(op, g), count(op, _axes(op))))


@builtin("var std", inputs=True, outputs=True, sums=True)
def _spread(op: RecordedOp, g: Tensor) -> Any:
    (x,), axes = op.inputs, _axes(op)
    g = g * 2 if op.name == "var" else g / nonzero_or_one(op.outputs[0])
    x = x.astype(g.dtype) if x.dtype in HALF else x
    centred = x - call("mean", x, axis=axes, keepdims=True)
    return _share(_aligned(op, g), count(op, axes) - op.attrs.get("correction", 0)) * centred


def _among_ties(op: RecordedOp, g: Tensor, x: Tensor) -> Tensor:
    chosen = x == _aligned(op, op.outputs[0])
    ties = call("sum", chosen.astype(np.promote_types(g.dtype, np.float32)), axis=_axes(op), keepdims=True)
    return _share(_aligned(op, g), ties) * chosen


@builtin("max min", inputs=True, outputs=True, complex=Complex.REFUSED)
def _extreme(op: RecordedOp, g: Tensor) -> Any:
    return _among_ties(op, g, op.inputs[0])


@builtin("linalg.vector_norm", inputs=True, outputs=True)
def _vector_norm(op: RecordedOp, g: Tensor) -> Any:
    (x,), order = op.inputs, op.attrs.get("ord", 2)
    if order == 0:
        return op.zeros(0)
    if math.isinf(order):
        return _among_ties(op, g, abs(x)) * direction(x)
    if order == 1:
        return _aligned(op, g) * direction(x)
    unit = x / _aligned(op, nonzero_or_one(op.outputs[0]))
    return _aligned(op, g) * (unit if order == 2 else direction(x) * nonzero_or_one(abs(unit)) ** (order - 1))


def _flip(x: Tensor, axis: int) -> Tensor:
    return call("flip", x, axis=axis)


def _product_before(x: Tensor, axis: int) -> Tensor:
    return sliced(call("cumulative_prod", x, axis=axis, include_initial=True), axis, None, -1)


@builtin("prod", inputs=True, complex=Complex.HOLOMORPHIC)
def _prod(op: RecordedOp, g: Tensor) -> Any:
    # The product of all the others, an axis at a time. Dividing the whole by each would fail at a zero.
    x, result = op.inputs[0].astype(g.dtype, copy=False), _aligned(op, g)
    for axis in _axes(op):
        result = result * _product_before(x, axis) * _flip(_product_before(_flip(x, axis), axis), axis)
        x = call("prod", x, axis=axis, keepdims=True)
    return result


def _without_initial(op: RecordedOp, g: Tensor) -> tuple[Tensor, int]:
    axis = op.attrs.get("axis") or 0
    return sliced(g, axis, 1, None) if op.attrs.get("include_initial") else g, axis


@builtin("cumulative_sum", sums=True)
def _cumulative_sum(op: RecordedOp, g: Tensor) -> Any:
    g, axis = _without_initial(op, g)
    return reshaped_as_input(op, 0, _flip(call("cumulative_sum", _flip(g, axis), axis=axis), axis))


@builtin("cumulative_prod", inputs=True, complex=Complex.HOLOMORPHIC, sums=True)
def _cumulative_prod(op: RecordedOp, g: Tensor) -> Any:
    g, axis = _without_initial(op, g)
    x = op.inputs[0].astype(g.dtype, copy=False)
    x = x if x.ndim else call("reshape", x, shape=1)

    def ahead(values: Tensor, distance: int) -> Tensor:
        padding = zeros_like(sliced(values, axis, None, distance))
        return call("concat", sliced(values, axis, distance, None), padding, axis=axis)

    # Solve total[i] = g[i] + x[i + 1] * total[i + 1] by doubling, which needs no division.
    total, factor, distance = g, ahead(x, 1), 1
    while distance < known_size(x, axis):
        total, factor = total + factor * ahead(total, distance), factor * ahead(factor, distance)
        distance *= 2
    return reshaped_as_input(op, 0, _product_before(x, axis) * total)
