"""A piece of Python state that a trace has read, and the check, made on every call, that it is still the same."""

from __future__ import annotations

import enum
import numbers
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from farside.tracing.equality import same

Steps: TypeAlias = tuple[tuple[Callable[[Any, Any], Any], Any], ...]  # each is called with a value and its own key

MISSING = enum.Enum("MISSING", "MISSING").MISSING  # type: ignore[attr-defined]
ATOMS = (str, bytes, type(None), numbers.Number, np.generic, enum.Enum, range, slice, frozenset)
_ANYTHING = object()
_MAX_ITEMS = 100  # Of a longer container only the length is watched.
_MAX_DEPTH = 3


@dataclass(frozen=True, slots=True)
class Watch:
    """It keeps no object alive, since a method's traces have to die with their instance."""

    root: Callable[[], Any]  # gives None once that object has gone
    steps: Steps
    mark: Any  # what `marked` made of the value that the steps led to
    name: str
    site: str

    def read(self) -> Any:
        return walk(self.root(), self.steps)


@dataclass(frozen=True, slots=True)
class _Items:
    length: int
    marks: list[Any]


def walk(value: Any, steps: Steps) -> Any:
    try:
        for get, key in steps:
            value = get(value, key)
    except Exception:
        return MISSING
    return value


def marked(value: Any, met: Callable[[Any], None], depth: int = 0) -> Any:
    """Enough of a value to tell later whether it has changed. `met` is told of each object in it."""
    if isinstance(value, ATOMS):
        return value
    if isinstance(value, tuple | list | dict) and depth < _MAX_DEPTH:
        marks = [marked(item, met, depth + 1) for item in _items(value)] if len(value) <= _MAX_ITEMS else []
        constant = isinstance(value, tuple) and all(a is b for a, b in zip(marks, value, strict=False))
        return value if constant and marks else _Items(len(value), marks)
    met(value)
    try:
        return weakref.ref(value)
    except TypeError:
        return _ANYTHING


def _items(container: Any) -> Iterable[Any]:
    return container.items() if isinstance(container, dict) else container


def fits(mark: Any, value: Any) -> bool:
    if type(mark) is weakref.ref:
        return mark() is value and value is not None
    if type(mark) is _Items:
        if not isinstance(value, (tuple, list, dict)) or len(value) != mark.length:
            return False
        return all(map(fits, mark.marks, value if type(value) is list else _items(value)))
    return mark is value or mark is _ANYTHING or same(mark, value)


def first_stale(watches: Iterable[Watch]) -> Watch | None:
    """Every call of a traced function runs this, so `walk` is written out."""
    for watch in watches:
        if (value := watch.root()) is None:
            continue
        try:
            for get, key in watch.steps:
                value = get(value, key)
        except Exception:
            value = MISSING
        if value is not watch.mark and not fits(watch.mark, value):
            return watch
    return None
