"""The dtypes that a tensor can have, and their categories. They are NumPy's dtype objects, in native byte order.

To classify a dtype, test it against a category: `x.dtype in FLOATING`. NumPy's `dtype.kind` and `issubdtype` are no
substitute, because they take a dtype that NumPy does not define itself, such as bfloat16, for raw bytes.

bfloat16 comes from ml_dtypes, which is imported only when that dtype is first named or met. Everything here answers for
it from the start, so no caller has to ask for the import.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any, TypeAlias

import numpy as np

from farside.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
Category: TypeAlias = Set[DType]

BFLOAT16 = "bfloat16"
# The standard's dtypes, and float16 because NumPy's promotion produces it (the sine of an int8, say).
_NUMPYS_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
ALL_NAMES = (*_NUMPYS_NAMES.split(), BFLOAT16)
# In older ones a NaN spoils a sort, a Python float is not weak, and bfloat16 has no promotion with float16 or int16.
_OLDEST_ML_DTYPES = (0, 7)
_WEAK = (bool, int, float, complex)


class _ByName(dict[str, DType]):
    """It lists NumPy's own dtypes, always the same ones, and also looks up bfloat16."""

    def __missing__(self, name: str) -> DType:
        if name != BFLOAT16:
            raise KeyError(name)
        return _bfloat16[0] if _bfloat16 else _load_bfloat16()


class _Names(dict[DType, str]):
    def __missing__(self, dtype: DType) -> str:
        if not _is_bfloat16(dtype):
            raise KeyError(dtype)
        return BFLOAT16


BY_NAME: dict[str, DType] = _ByName({name: np.dtype(name) for name in _NUMPYS_NAMES.split()})
# `dtype.name` is computed in Python on each access, which is too slow for dispatch.
NAMES: dict[DType, str] = _Names({dtype: name for name, dtype in BY_NAME.items()})
_CANONICAL: dict[DType, DType] = {variant: d for d in BY_NAME.values() for variant in (d.newbyteorder(), d)}
_NUMPYS = frozenset(_CANONICAL)
_FLOAT16, _FLOAT32 = BY_NAME["float16"], BY_NAME["float32"]
_bfloat16: tuple[DType, ...] = ()  # once it is in use: in native byte order, and swapped


def _load_bfloat16() -> DType:
    """Threads that race here all store the same values."""
    global _bfloat16
    remedy = "pip install 'ml-dtypes>={}.{}'".format(*_OLDEST_ML_DTYPES)
    try:
        module = importlib.import_module("ml_dtypes")
    except ImportError as error:
        raise DTypeError(f"bfloat16 needs ml_dtypes, which cannot be imported ({error}); {remedy}") from None
    if tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST_ML_DTYPES:
        raise DTypeError(f"bfloat16 needs a newer ml_dtypes than {module.__version__}; {remedy}")
    dtype: DType = np.dtype(module.bfloat16)
    variants = dtype, dtype.newbyteorder()
    NAMES[dtype] = BFLOAT16
    _CANONICAL.update(dict.fromkeys(variants, dtype))
    _bfloat16 = variants
    return dtype


def _is_bfloat16(dtype: Any) -> bool:
    """Only a process that has imported ml_dtypes can hold one."""
    if not isinstance(dtype, np.dtype) or dtype.type is not getattr(sys.modules.get("ml_dtypes"), BFLOAT16, None):
        return False
    if not _bfloat16:
        _load_bfloat16()
    return True


class _WithBfloat16(Set[DType]):
    """A category of some of NumPy's dtypes and bfloat16, which may not exist yet. So is its union with another."""

    def __init__(self, others: Iterable[DType]) -> None:
        self._others = _NUMPYS.intersection(others)

    def __contains__(self, dtype: object) -> bool:
        return dtype in self._others or (dtype not in _NUMPYS and _is_bfloat16(dtype))

    def __iter__(self) -> Iterator[DType]:
        return iter((*self._others, *_bfloat16))

    def __len__(self) -> int:
        return len(self._others) + len(_bfloat16)

    def __hash__(self) -> int:
        return hash(self._others)

    def __or__(self, other: Set[Any]) -> Category:
        return _WithBfloat16([*self._others, *other])

    __ror__ = __or__

    @classmethod
    def _from_iterable(cls, dtypes: Iterable[Any]) -> frozenset[Any]:
        return frozenset(dtypes)


def _category(names: str) -> Category:
    """It holds both byte orders, so an array from outside can be classified before it is converted."""
    members = frozenset(variant for variant, dtype in _CANONICAL.items() if NAMES[dtype] in names.split())
    return _WithBfloat16(members) if BFLOAT16 in names.split() else members


# Each supported dtype is in exactly one of these five, and any other dtype is in none.
BOOLEAN = _category("bool")
SIGNED = _category("int8 int16 int32 int64")
UNSIGNED = _category("uint8 uint16 uint32 uint64")
REAL_FLOATING = _category("bfloat16 float16 float32 float64")
COMPLEX = _category("complex64 complex128")

HALF = _category("bfloat16 float16")  # too narrow to take a sum in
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
        if isinstance(value, str) and value == BFLOAT16:
            return BY_NAME[value]
        try:
            if value is None:
                raise TypeError
            value = np.dtype(value)
        except (TypeError, ValueError):
            raise DTypeError(f"{value!r} is not a dtype; use one such as farside.float32") from None
    dtype = _CANONICAL.get(value)
    if dtype is None:
        if _is_bfloat16(value):
            return BY_NAME[BFLOAT16]
        raise DTypeError(
            f"tensors hold booleans and numbers, not dtype {value}; convert to one of {', '.join(ALL_NAMES)}"
        )
    return dtype


def named_dtype(name: str) -> DType:
    """The dtype with exactly this name. For text from outside, which NumPy's dtype parser should never see."""
    try:
        return BY_NAME[name]
    except KeyError:
        complaint = f"{name[:40]!r} is not a dtype in this release; if a newer Farside has it, upgrade this one"
        raise DTypeError(complaint) from None


def result_dtype(*items: Any) -> DType:
    """The promotion of dtypes and Python scalars, which are weak, as in NumPy 2.

    bfloat16 promotes as float16 does, and the two together give float32.
    """
    given = [item if type(item) in _WEAK else as_dtype(item) for item in items]
    dtypes = {item for item in given if type(item) not in _WEAK}
    if dtypes <= _NUMPYS:
        return np.result_type(*given)
    result = np.result_type(*[_FLOAT16 if _is_bfloat16(item) else item for item in given])
    if result != _FLOAT16:
        return result
    return _FLOAT32 if _FLOAT16 in dtypes else BY_NAME[BFLOAT16]


def float_info(dtype: Any) -> np.finfo[Any]:
    """`numpy.finfo` for any floating-point dtype. For a complex one it describes the parts."""
    dtype = as_dtype(dtype)
    if dtype not in FLOATING:
        raise DTypeError(f"finfo describes floating-point dtypes, not {dtype}; use iinfo for integers")
    info: np.finfo[Any] = (np if dtype in _NUMPYS else sys.modules["ml_dtypes"]).finfo(dtype)
    return info


def widened(dtype: DType) -> DType:
    """The dtype to take a sum in. One of ones would stall at 2,048 in float16, and at 256 in bfloat16."""
    return _FLOAT32 if dtype in HALF else dtype
