"""Turning what a caller passes to an op into handles."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import BY_NAME, Array, DType, as_dtype
from farside.core.errors import DTypeError, IntegerOverflowError, translate
from farside.ops.table import Op, Scalars
from farside.runtime.handles import Handle, LocalHandle, Operand

_OWN_DTYPES: dict[type, DType] = {
    bool: BY_NAME["bool"],
    int: BY_NAME["int64"],
    float: BY_NAME["float64"],
    complex: BY_NAME["complex128"],
}


class UnsupportedOperand(DTypeError):
    """An operand is of a type that Farside does not know. An operator answers this with NotImplemented."""


def native(array: Array) -> Array:
    """A plain array in native byte order, copied only if it has to be."""
    if isinstance(array, np.ma.MaskedArray):
        raise DTypeError("a masked array would lose its mask; pass array.filled(value) instead")
    return np.asarray(array, dtype=as_dtype(array.dtype))


@functools.lru_cache(maxsize=1024)
def _promote(kind: type, others: tuple[DType | type, ...]) -> DType:
    return np.result_type(kind(), *[other() if isinstance(other, type) else other for other in others])


def scalar_dtype(op: Op, position: int, kinds: Sequence[DType | type]) -> DType:
    """The dtype of the Python scalar at `position`. `kinds` has each operand's dtype, or its type if it is a scalar."""
    kind = kinds[position]
    assert isinstance(kind, type)
    if op.scalars is Scalars.OWN or (op.promoted and position not in range(len(kinds))[op.promoted]):
        return _OWN_DTYPES[kind]
    return _promote(kind, tuple(kinds[op.promoted] if op.promoted else kinds))


def _scalar_array(op: Op, value: Any, dtype: DType) -> Array:
    candidates = [dtype]
    if op.scalars is not Scalars.WEAK and dtype.kind in "iu":
        candidates += [BY_NAME["int64"], BY_NAME["uint64"]]
        if op.scalars is Scalars.WEAK_OR_OWN:
            candidates.append(BY_NAME["float64"])
    for candidate in candidates:
        try:
            if candidate.kind in "fc" and not abs(value) < 65504:  # may overflow to infinity, which NumPy warns of
                with np.errstate(over="ignore"):
                    return np.array(value, candidate)
            return np.array(value, candidate)
        except OverflowError:
            continue
    shown = value if value.bit_length() < 256 else "given"
    raise IntegerOverflowError(f"the Python integer {shown} does not fit in {dtype}", op=op.name)


def _literal(value: Any, keep: bool) -> Any:
    """A handle, or a Python scalar that still needs a dtype."""
    if isinstance(value, np.ndarray | np.generic | list | tuple | range):
        try:
            array = native(np.asanyarray(value))
        except ValueError as error:
            raise translate(error) from None
        return LocalHandle(array.copy() if keep else array, literal=True, shared=not keep)
    kind: Any
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return kind(value)
    raise UnsupportedOperand(f"expected a tensor, a NumPy array or a number, not {type(value).__name__}")


def to_handles(op: Op, operands: Sequence[Any], *, keep: bool) -> tuple[Handle, ...]:
    """`keep` says that the handles may outlive the call, so that they must not share the caller's arrays."""
    items: list[Any] = []
    scalars = False
    for operand in operands:
        if isinstance(operand, Operand):
            operand = operand._handle()
        elif not isinstance(operand, Handle):
            if type(operand) not in _OWN_DTYPES:
                operand = _literal(operand, keep)
            scalars = scalars or not isinstance(operand, Handle)
        items.append(operand)
    if scalars:
        kinds = [item.spec.dtype if isinstance(item, Handle) else type(item) for item in items]
        for position, item in enumerate(items):
            if not isinstance(item, Handle):
                items[position] = LocalHandle(_scalar_array(op, item, scalar_dtype(op, position, kinds)), literal=True)
    return tuple(items)
