"""Basic indices in the form in which they ride in an instruction, so that a slice need not be an op of its own."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.tensor_spec import MAX_RANK, TensorSpec
from farside.core.wire.codec import cached_spec
from farside.core.wire.protocol import CUT_WORDS

_LETTERS = str.maketrans("12345", "ist:n")  # A form is first built as a number, with an octal digit for each letter.
_WHOLE = slice(None)
_MOST_CUTS = 1 << 13
_CUTS: dict[tuple[Any, ...], Cut] = {}
_ELEMENTS: dict[str, Cut] = {}  # by the key of the spec that it is cut from


class Cut:
    """The form of an index, which `Signature` in worker.proto describes, and the spec of what it selects."""

    __slots__ = ("form", "is_element", "spec")

    def __init__(self, form: str, spec: TensorSpec) -> None:
        self.form, self.spec, self.is_element = form, spec, not spec.shape

    def index(self, words: Sequence[int]) -> tuple[Any, ...]:
        """The index as it would stand between square brackets."""
        items, rest = [], iter(words)
        for letter in self.form:
            own = [next(rest) for _ in range(CUT_WORDS[letter])]
            items.append(own[0] if letter == "i" else None if letter == "n" else slice(*own) if own else slice(None))
        return tuple(items)


def within_cut(cut: Cut, words: Sequence[int], key: Any) -> Any:
    """The key that selects from a tensor what `key` does from a cut of it, if both hold only integers and slices."""
    inner, at = iter(key if type(key) is tuple else (key,)), 0
    items: list[Any] = []
    for letter in cut.form:
        if letter == "i":
            items.append(words[at])
        elif letter != "s":
            return None
        elif type(item := next(inner, _WHOLE)) is int or type(item) is slice:
            try:
                own: Any = range(words[at], words[at + 1])[item]
            except (IndexError, TypeError, ValueError):
                return None
            if type(own) is range and not own:
                return None
            items.append(own if type(own) is int else slice(own.start, own.stop if own.stop >= 0 else None, own.step))
        else:
            return None
        at += CUT_WORDS[letter]
    return (*items, *inner)


def cut_of(key: Any, spec: TensorSpec) -> tuple[Cut, tuple[int, ...]] | None:
    """A cut and its words. None unless the key is basic and right, and selects one element or a view with some."""
    shape: Any = spec.shape
    if type(key) is int:  # The commonest keys first, for which the loop would cost twice as much.
        if len(shape) == 1 and spec.nbytes and -shape[0] <= key < shape[0] and (cut := _ELEMENTS.get(spec._key)):
            return cut, (key,)
    elif type(key) is tuple and len(key) == 2 == len(shape) and type(key[0]) is type(key[1]) is int:
        (row, column), (rows, columns) = key, shape
        if (cut := _ELEMENTS.get(spec._key)) and -rows <= row < rows and -columns <= column < columns:
            return cut, key
    words: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    form, axis, dots = 0, 0, False
    try:
        for item in key if type(key) is tuple else (key,):
            if (kind := type(item)) is slice:
                start, stop, step = item.indices(shape[axis])
                if step == 1:
                    form = form * 8 + 2
                    words += (start, stop)
                    size = stop - start
                else:
                    form = form * 8 + 3
                    words += (start, stop if stop >= 0 else ~shape[axis], step)
                    size = len(range(start, stop, step)) if abs(step) < 1 << 62 else 0
                if size <= 0:
                    return None
                sizes += (size,)
                axis += 1
            elif kind is int or (isinstance(item, np.integer) and (item := operator.index(item)) is not None):
                size = shape[axis]
                if not -size <= item < size:
                    return None
                form = form * 8 + 1
                words += (item,)
                axis += 1
            elif item is None:
                form = form * 8 + 5
                sizes += (1,)
            elif item is ... and not dots:
                dots, items = True, key if type(key) is tuple else (key,)
                for _ in range(len(shape) + 1 - sum([own is not None for own in items])):
                    form = form * 8 + 4
                    sizes += (shape[axis],)
                    axis += 1
            else:
                return None
    except (IndexError, TypeError, ValueError):
        return None
    sizes += shape[axis:]
    if not (spec.nbytes and shape and form) or (dots and not sizes):
        return None
    cut = _CUTS.get(name := (form, spec.dtype, sizes))
    if cut is None:
        if len(sizes) > MAX_RANK:
            return None
        if len(_CUTS) >= _MOST_CUTS:
            _CUTS.clear()
        cut = _CUTS[name] = Cut(f"{form:o}".translate(_LETTERS), cached_spec(sizes, spec.dtype))
    if not sizes:
        if len(_ELEMENTS) >= _MOST_CUTS:
            _ELEMENTS.clear()
        _ELEMENTS[spec._key] = cut
    return cut, words
