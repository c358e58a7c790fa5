"""Turning what a caller passes to an op into handles."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import BY_NAME, INTEGRAL, Array, DType, as_dtype, result_dtype
from farside.core.errors import DTypeError, IntegerOverflowError, translate
from farside.ops.table import Op, Scalars
from farside.runtime.handles import Handle, LocalHandle, Operand

_OWN_DTYPES: dict[type, DType] = {
    bool: BY_NAME["bool"],
    int: BY_NAME["int64"],
    float: BY_NAME["float64"],
    complex: BY_NAME["complex128"],
}
_LARGEST_FLOAT16 = 65504


class UnsupportedOperand(DTypeError):
    """An operand is of a type that Farside does not know. An operator answers this with NotImplemented."""


def native(array: Array) -> Array:
    """A plain array in native byte order, copied only if it has to be."""
    if isinstance(array, np.ma.MaskedArray):
        raise DTypeError("a masked array would lose its mask; pass array.filled(value) instead")
    return np.asarray(array, dtype=as_dtype(array.dtype))


@functools.lru_cache(maxsize=4096)
def scalar_dtype(op: Op, position: int, kinds: tuple[DType | type, ...]) -> DType:
    """The dtype of the Python scalar at `position`. `kinds` has each operand's dtype, or its type if it is a scalar."""
    kind = kinds[position]
    assert isinstance(kind, type)
    if op.scalars is Scalars.OWN or (op.promoted and position not in range(len(kinds))[op.promoted]):
        return _OWN_DTYPES[kind]
    promoted = kinds[op.promoted] if op.promoted else kinds
    return result_dtype(*[other() if isinstance(other, type) else other for other in promoted])


def _scalar_array(op: Op, value: Any, dtype: DType) -> Array:
    candidates = [dtype]
    if op.scalars is not Scalars.WEAK and dtype in INTEGRAL:
        candidates += [BY_NAME["int64"], BY_NAME["uint64"]]
        if op.scalars is Scalars.WEAK_OR_OWN:
            candidates.append(BY_NAME["float64"])
    for candidate in candidates:
        try:
            return np.array(value, candidate)
        except OverflowError:
            continue
    shown = value if value.bit_length() < 256 else "given"
    raise IntegerOverflowError(f"the Python integer {shown} does not fit in {dtype}", op=op.name)


def _scalar(op: Op, position: int, kinds: tuple[DType | type, ...], value: Any) -> Handle:
    dtype = scalar_dtype(op, position, kinds)
    if type(value) is not complex and -_LARGEST_FLOAT16 < value < _LARGEST_FLOAT16:
        try:
            return LocalHandle(np.array(value, dtype), literal=True)
        except OverflowError:
            pass
    with np.errstate(over="ignore"):  # it may overflow to infinity, which NumPy warns of
        return LocalHandle(_scalar_array(op, value, dtype), literal=True)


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
    scalars: tuple[int, ...] = ()
    for operand in operands:
        if isinstance(operand, Operand):
            operand = operand._handle()
        else:
            if type(operand) not in _OWN_DTYPES and not isinstance(operand, Handle):
                operand = _literal(operand, keep)
            if type(operand) in _OWN_DTYPES:
                scalars += (len(items),)
        items.append(operand)
    if scalars:
        kinds = tuple([type(item) if type(item) in _OWN_DTYPES else item.spec.dtype for item in items])
        for position in scalars:
            items[position] = _scalar(op, position, kinds, items[position])
    return tuple(items)
