"""Data types, and the functions on them. The dtypes are NumPy's dtype objects."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from farside.array_api.tensor import Tensor, TensorLike, call
from farside.core.dtypes import (
    BFLOAT16,
    BOOLEAN,
    BY_NAME,
    COMPLEX,
    INTEGRAL,
    NUMERIC,
    REAL_FLOATING,
    SIGNED,
    UNSIGNED,
    DType,
    as_dtype,
    float_info,
    result_dtype,
)
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.ops.shapes import choice
from farside.runtime import DeviceLike, resolve_device

bool = BY_NAME["bool"]
int8 = BY_NAME["int8"]
int16 = BY_NAME["int16"]
int32 = BY_NAME["int32"]
int64 = BY_NAME["int64"]
uint8 = BY_NAME["uint8"]
uint16 = BY_NAME["uint16"]
uint32 = BY_NAME["uint32"]
uint64 = BY_NAME["uint64"]
float16 = BY_NAME["float16"]
float32 = BY_NAME["float32"]
float64 = BY_NAME["float64"]
complex64 = BY_NAME["complex64"]
complex128 = BY_NAME["complex128"]

if TYPE_CHECKING:
    bfloat16: DType
else:

    def __getattr__(name: str) -> DType:
        """Naming bfloat16 imports ml_dtypes, so it waits until it is asked for."""
        if name != BFLOAT16:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return BY_NAME[name]


_KINDS = {
    "bool": BOOLEAN,
    "signed integer": SIGNED,
    "unsigned integer": UNSIGNED,
    "integral": INTEGRAL,
    "real floating": REAL_FLOATING,
    "complex floating": COMPLEX,
    "numeric": NUMERIC,
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


def astype(x: TensorLike, dtype: Any, /, *, copy: builtins.bool = True, device: DeviceLike | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        return call("astype", x, dtype=as_dtype(dtype), device=device)
    if device is None:
        return x.astype(dtype, copy=copy)
    if resolve_device(device) != x.device:
        x, copy = x.to_device(device), False  # An explicit move, which no placement policy refuses.
    if not copy and as_dtype(dtype) == x.dtype:
        return x.astype(dtype, copy=False)  # Itself, or a snapshot if it is a variable.
    return call("astype", x, dtype=as_dtype(dtype), device=device)


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    return np.can_cast(_dtype_of(from_), as_dtype(to))


def finfo(type: Any, /) -> FloatInfo:
    info = float_info(_dtype_of(type))
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), info.dtype
    )


def iinfo(type: Any, /) -> IntInfo:
    dtype = _dtype_of(type)
    if dtype not in INTEGRAL:
        raise DTypeError(f"iinfo describes integer dtypes, not {dtype}; use finfo for floating point")
    info = np.iinfo(dtype)
    return IntInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):
        choice(kind, "kind", *_KINDS)
        return as_dtype(dtype) in _KINDS[kind]
    return as_dtype(dtype) == as_dtype(kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    if not arrays_and_dtypes:
        raise InvalidArgumentError("result_type needs at least one tensor or dtype")
    weak = (builtins.bool, int, float, complex)
    return result_dtype(*[item if type(item) in weak else _dtype_of(item) for item in arrays_and_dtypes])
