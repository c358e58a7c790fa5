"""The dtypes that a tensor can have, and their categories. They are NumPy's own dtype objects, in native byte order.

To classify a dtype, test it against a category: `x.dtype in FLOATING`. NumPy's `dtype.kind` and `issubdtype` are no
substitute, because they take a dtype that NumPy does not define itself, such as bfloat16, for raw bytes.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from farside.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
Category: TypeAlias = frozenset[DType]

# The standard's dtypes, and float16 because NumPy's promotion produces it (the sine of an int8, say).
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _NAMES.split()}
# `dtype.name` is computed in Python on each access, which is too slow for dispatch.
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
_CANONICAL: dict[DType, DType] = {variant: d for d in BY_NAME.values() for variant in (d.newbyteorder(), d)}


def _category(names: str) -> Category:
    """It holds both byte orders, so an array from outside can be classified before it is converted."""
    return frozenset(variant for variant, dtype in _CANONICAL.items() if NAMES[dtype] in names.split())


# Each supported dtype is in exactly one of these five, and any other dtype is in none.
BOOLEAN = _category("bool")
SIGNED = _category("int8 int16 int32 int64")
UNSIGNED = _category("uint8 uint16 uint32 uint64")
REAL_FLOATING = _category("float16 float32 float64")
COMPLEX = _category("complex64 complex128")

INTEGRAL = SIGNED | UNSIGNED
FLOATING = REAL_FLOATING | COMPLEX
EXACT = BOOLEAN | INTEGRAL
REAL_NUMERIC = INTEGRAL | REAL_FLOATING
NUMERIC = INTEGRAL | FLOATING
ORDERED = BOOLEAN | REAL_NUMERIC
SUPPORTED = BOOLEAN | NUMERIC


def as_dtype(value: Any) -> DType:
    """The supported dtype that `value` names, in any spelling that NumPy accepts."""
    if not isinstance(value, np.dtype):
        try:
            if value is None:
                raise TypeError
            value = np.dtype(value)
        except (TypeError, ValueError):
            raise DTypeError(f"{value!r} is not a dtype; use one such as farside.float32") from None
    dtype = _CANONICAL.get(value)
    if dtype is None:
        raise DTypeError(
            f"tensors hold booleans and numbers, not dtype {value}; convert to one of {', '.join(BY_NAME)}"
        )
    return dtype


def named_dtype(name: str) -> DType:
    """The dtype with exactly this name. For text from outside, which NumPy's dtype parser should never see."""
    dtype = BY_NAME.get(name)
    if dtype is None:
        raise DTypeError(f"{name[:40]!r} is not a dtype in this release; if a newer Farside has it, upgrade this one")
    return dtype
