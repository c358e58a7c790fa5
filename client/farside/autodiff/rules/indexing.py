"""Gradients of the ops that pick elements, write them or sort them, and of reading a variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farside.array_api.creation import zeros_like
from farside.array_api.keys import on_axis
from farside.array_api.searching import where
from farside.array_api.tensor import Tensor, call, call_many
from farside.array_api.variable import variable_of
from farside.autodiff.registry import RecordedOp, builtin
from farside.core.dtypes import BOOLEAN
from farside.ops.backward import ADD_AT
from farside.ops.indexing import OPERAND, ROW
from farside.ops.table import Attrs


def _added(zeros: Tensor, g: Tensor, operands: Sequence[Tensor], index: tuple[Any, ...]) -> Tensor:
    zeros._write(ADD_AT, (g, *operands), {"index": index})
    return zeros


def _scattered(zeros: Tensor, g: Tensor, positions: Tensor) -> Tensor:
    """Each element of `g` added at a row-major position."""
    flat = _added(call("reshape", zeros, shape=-1), g, (positions,), (OPERAND,))
    return call("backward.reshape_like", flat, zeros)


def _unpicked(name: str, zeros: Tensor, g: Tensor, operands: Sequence[Tensor], attrs: Attrs) -> Tensor:
    """The gradient of an op whose every output element is a copy of an element of its first input."""
    if name in ("getitem", "gather"):
        return _added(zeros, g, operands, attrs.get("index", ROW))
    if name == "take" and attrs.get("axis") is not None:
        return _added(zeros, g, operands, on_axis(attrs["axis"] % zeros.ndim, OPERAND))
    # The op itself, run on the positions, says where each element came from.
    return _scattered(zeros, g, call(name, call("backward.positions", zeros), *operands, **attrs))


@builtin("getitem gather take take_along_axis edges tile repeat linalg.diagonal numpy.windows", inputs=1)
def _pick(op: RecordedOp, g: Tensor) -> Any:
    operands = op.inputs[1:]
    return _unpicked(op.name, op.zeros(0), g, operands, op.attrs), *[None] * len(operands)


@builtin("variable.read", variables=lambda attrs: (0,))
def _read(op: RecordedOp, g: Tensor) -> Any:
    return g


@builtin("variable.select", inputs=True, variables=lambda attrs: (0,))
def _select(op: RecordedOp, g: Tensor) -> Any:
    attrs, (variable, *operands) = dict(op.attrs), op.inputs
    zeros = zeros_like(variable_of(variable._h, "")) if op.specs[0].nbytes is None else op.zeros(0)
    return _unpicked(attrs.pop("op"), zeros, g, operands, attrs), *[None] * len(operands)


@builtin("add_at", inputs=2)
def _add_at(op: RecordedOp, g: Tensor) -> Any:
    operands = op.inputs[2:]
    return g, call("gather", g, *operands, **op.attrs) if op.needs[1] else None, *[None] * len(operands)


@builtin("setitem", inputs=2)
def _setitem(op: RecordedOp, g: Tensor) -> Any:
    operands = op.inputs[2:]
    for_base = for_value = None
    if op.needs[0]:
        for_base = call("setitem", g if g.device is op.device else g.to_device(op.device), 0, *operands, **op.attrs)
    if op.needs[1]:
        for_value = call("gather", g, *operands, **op.attrs)
        if any(operand.ndim and operand.dtype not in BOOLEAN for operand in operands):
            # Of the values that were written to one element, only one is still there.
            order = call("backward.positions", for_value)
            written = call("setitem", zeros_like(g, dtype=order.dtype), order, *operands, **op.attrs)
            for_value = where(call("gather", written, *operands, **op.attrs) == order, for_value, 0)
        if (missing := op.specs[1].ndim - for_value.ndim) > 0:
            for_value = call("expand_dims", for_value, axis=tuple(range(missing)))
    return for_base, for_value, *[None] * len(operands)


@builtin("sort", inputs=True)
def _sort(op: RecordedOp, g: Tensor) -> Any:
    axis = op.attrs.get("axis", -1)
    ranks = call("argsort", call("argsort", op.inputs[0], **op.attrs), axis=axis)
    return call("take_along_axis", g, ranks, axis=axis)


@builtin("unique_values unique_counts unique_inverse unique_all", inputs=True)
def _unique(op: RecordedOp, g: Tensor, *integers: None) -> Any:
    return _scattered(op.zeros(0), g, call_many("unique_all", op.inputs[0])[1])
