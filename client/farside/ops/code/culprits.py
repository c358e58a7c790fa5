"""Finding the part of a value that cannot be pickled, and what the user calls it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

_MOST_DEPTH = 20
_MOST_SEARCHED = 1000  # items of one container


def culprit(parts: Iterable[tuple[str, Any]], can_pickle: Callable[[Any], bool]) -> tuple[str, Any] | None:
    """`parts` are values with their labels."""
    found, seen = None, set[int]()
    for _ in range(_MOST_DEPTH):
        inner = (item for item in itertools.islice(parts, _MOST_SEARCHED) if id(item[1]) not in seen)
        if (item := next((item for item in inner if not can_pickle(item[1])), None)) is None:
            break
        seen.add(id(item[1]))
        found, parts = item, _parts(*item)
    return found


def _parts(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        codes, own = [value.__code__], f"(which {value.__name__} uses)"
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            yield from (
                (f"{name} {own}", value.__globals__[name]) for name in code.co_names if name in value.__globals__
            )
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f"{name} {own}", cell.cell_contents
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from ((f"a default argument of {value.__name__}", default) for default in defaults)
        return
    name, space, rest = label.partition(" (")
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r:.40}]{space}{rest}", item) for key, item in items)
    else:
        inner = {"func": value.func, "args": value.args, **value.keywords} if type(value) is functools.partial else {}
        attributes = {**getattr(value, "__dict__", {}), **inner, "__self__": getattr(value, "__self__", None)}
        yield from ((f"{name}.{key}{space}{rest}", own) for key, own in attributes.items())
