"""Taking nested lists, tuples and dicts apart into their leaves, and putting them together again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

# None for a leaf. Otherwise the container's type, its keys if it is a dict, and the layouts of its items. Hashable.
Layout: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Layout, ...]] | None"


def flatten(value: Any) -> tuple[list[Any], Layout]:
    leaves: list[Any] = []
    return leaves, _walk(value, leaves)


def _walk(value: Any, leaves: list[Any]) -> Layout:
    if not isinstance(value, (tuple, list, dict)):
        leaves.append(value)
        return None
    kind = type(value)
    if isinstance(value, dict):
        kind = kind if kind is OrderedDict else dict
        return kind, tuple(value), tuple([_walk(item, leaves) for item in value.values()])
    if kind is not tuple and kind is not list and not hasattr(kind, "_fields"):
        kind = tuple if isinstance(value, tuple) else list
    return kind, None, tuple([_walk(item, leaves) for item in value])


def odd_keys(layout: Layout) -> list[Any]:
    """The keys of its dicts that are not strings. Layouts can be equal though these differ, as 1 and 1.0 do."""
    odd, pending = [], [layout]
    for item in pending:
        if item is not None:
            pending += item[2]
            for key in item[1] or ():
                if type(key) is not str:
                    odd.append(key)
    return odd


def unflatten(layout: Layout, leaves: Iterable[Any]) -> Any:
    return _build(layout, iter(leaves))


def _build(layout: Layout, leaves: Iterator[Any]) -> Any:
    if layout is None:
        return next(leaves)
    kind, keys, children = layout
    items = [next(leaves) if child is None else _build(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or kind is list else kind(*items)


def leaves_as(layout: Layout, value: Any) -> list[Any] | None:
    """The leaves of `value` in the order of `layout`, or None if nested otherwise. Lists and tuples are alike."""
    if layout is None:
        return None if isinstance(value, tuple | list | dict) else [value]
    _, keys, children = layout
    if keys is not None and isinstance(value, dict) and value.keys() == set(keys):
        value = [value[key] for key in keys]
    elif keys is not None or not isinstance(value, tuple | list) or len(value) != len(children):
        return None
    leaves: list[Any] = []
    for child, item in zip(children, value, strict=True):
        if (found := leaves_as(child, item)) is None:
            return None
        leaves += found
    return leaves
