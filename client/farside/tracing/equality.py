"""Telling apart Python values that are equal but would trace differently, such as 1 and 1.0, or 0.0 and -0.0."""

from __future__ import annotations

import datetime
import decimal
import functools
import math
import os
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import FLOATING

_PLAIN = frozenset({int, bool, str, bytes, type(None)})


def _is_inexact(value: Any) -> bool:
    return isinstance(value, float | complex | np.inexact) or (
        isinstance(value, np.generic) and value.dtype in FLOATING
    )


def exact(value: Any) -> Any:
    """A key that two values share only if they are the `same`. It can be hashed only if the value can."""
    kind: Any = type(value)
    if kind in _PLAIN or (kind is float and abs(value) > 0) or kind.__eq__ is object.__eq__:
        return kind, value
    return _Key(value)


class _Key:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0 if isinstance(self.value, slice) or _is_inexact(self.value) else hash(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Key and (self.value is other.value or same(self.value, other.value))


def same(first: Any, second: Any) -> bool:
    """Whether they are equal and of one type throughout. What they share is not looked into."""
    pending, seen = [(first, second)], set()
    for a, b in pending:
        if a is b or (id(a), id(b)) in seen:
            continue
        seen.add((id(a), id(b)))
        if type(a) is not type(b) or not _equal(a, b):
            return False
        left, right = _parts(a), _parts(b)
        if len(left) != len(right):
            return False
        pending += zip(left, right, strict=True)
    return True


def _equal(a: Any, b: Any) -> bool:
    """As far as their parts do not show."""
    if _is_inexact(a):  # Zero and NaN have signs, and NaN is not equal to itself.
        left, right = [(repr(x), math.copysign(1, x.real), math.copysign(1, x.imag)) for x in (a, b)]
        return left == right
    if isinstance(a, decimal.Decimal | datetime.datetime | datetime.time | range):
        return repr(a) == repr(b)
    if isinstance(a, Tensor | np.ndarray):
        return False
    try:
        return isinstance(a, tuple | list | set | frozenset | dict | slice) or bool(a == b)
    except Exception:  # such as another library's arrays
        return False


def _parts(value: Any) -> list[Any]:
    """Its members, or its attributes without the caches that come and go."""
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, tuple | list | set | frozenset | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if type(value) in _PLAIN or isinstance(value, os.PathLike):
        return []
    state: Any = object.__getstate__(value)
    fields = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    return [
        (name, fields[name])
        for name in sorted(fields)
        if not name.endswith("_hash") and not isinstance(getattr(type(value), name, None), functools.cached_property)
    ]
