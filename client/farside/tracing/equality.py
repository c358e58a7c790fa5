"""Telling apart Python values that are equal but would trace differently, such as 1 and 1.0, or 0.0 and -0.0."""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import math
import os
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor

_PLAIN = frozenset({int, bool, str, bytes, type(None)})
_MAX_DEPTH = 32


def exact(value: Any, depth: int = 0, seen: dict[int, tuple[int, Any]] | None = None) -> Any:
    """A key that two values share only if they are of the same types throughout.

    At depth 0 it holds the value itself, and so can be hashed only if that can.
    """
    kind: Any = type(value)
    if kind in _PLAIN or (kind is float and abs(value) > 0) or kind.__eq__ is object.__eq__:
        return kind, value
    if isinstance(value, float | complex | np.inexact):  # Zero and NaN have signs, and NaN is not equal to itself.
        return kind, repr(value), math.copysign(1, value.real), math.copysign(1, value.imag)
    if isinstance(value, decimal.Decimal | datetime.datetime | datetime.time | range):
        return kind, repr(value)
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, enum.Enum | os.PathLike) or (not depth and kind is not slice and kind.__hash__ is None):
        return kind, value
    if isinstance(value, Tensor | np.ndarray):
        return kind, id(value)  # The trace keeps its arguments alive.
    if depth > _MAX_DEPTH:
        return kind
    seen = {} if seen is None else seen
    if not isinstance(value, tuple | frozenset):  # Others may refer to each other.
        if id(value) in seen:
            return seen[id(value)][0]
        seen[id(value)] = len(seen), value
    if isinstance(value, tuple | list | set | frozenset | dict):
        return kind, *[exact(item, depth + 1, seen) for item in (value.items() if isinstance(value, dict) else value)]
    fields = [(name, exact(item, depth + 1, seen)) for name, item in _fields(value).items()]
    return kind, value if not depth or _is_hashable(value) else None, *fields


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _fields(value: Any) -> dict[str, Any]:
    """Its attributes, without the caches that come and go."""
    state: Any = object.__getstate__(value)
    fields = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    return {
        name: item
        for name, item in fields.items()
        if not name.endswith("_hash") and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
