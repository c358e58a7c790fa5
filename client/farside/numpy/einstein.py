"""`einsum`, as a sequence of products of two arrays."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError, translate
from farside.numpy.conversion import Arr, as_arrays, deliver, op, permuted, shaped_as
from farside.numpy.shapes import diagonal

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SPARE = 0x100  # the axes under an ellipsis are named by the characters from here on, from the last backwards


class _Term(NamedTuple):
    array: Arr
    labels: str

    def arranged(self, labels: Sequence[str]) -> Arr:
        return permuted(self.array, [self.labels.index(label) for label in labels])

    def size(self, labels: Sequence[str]) -> int:
        return math.prod([self.array.shape[self.labels.index(label)] for label in labels])


def _as_text(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if not operands:
        raise InvalidArgumentError("einsum needs subscripts and at least one operand")
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]
    lists = [*operands[1::2], *[operands[-1]] * (len(operands) % 2)]
    if not all(n is ... or 0 <= n < len(_LETTERS) for own in lists for n in own):
        raise InvalidArgumentError(f"each subscript must be an ellipsis or an integer below {len(_LETTERS)}")
    texts = ["".join(["..." if n is ... else _LETTERS[n] for n in own]) for own in lists]
    output = f"->{texts.pop()}" if len(operands) % 2 else ""
    return ",".join(texts) + output, operands[: 2 * len(texts) : 2]


def _stand_ins(shapes: Sequence[Any]) -> list[Any]:
    return [np.broadcast_to(0.0, [2 if size is None else size for size in shape]) for shape in shapes]


@functools.lru_cache(maxsize=512)
def _plan(text: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[str], str, list[tuple[int, ...]]]:
    """Each operand's labels, the result's, and the order in which to combine them."""
    try:
        path = np.einsum_path(text, *_stand_ins(shapes), optimize=("greedy", 1 << 62))[0][1:]
        np.einsum(text, *[np.zeros((1,) * len(shape)) for shape in shapes])  # It checks more.
    except (ValueError, IndexError, KeyError) as error:
        raise InvalidArgumentError(f"einsum cannot do {text!r} for the shapes {shapes}: {error}") from None

    def spelt(labels: str, count: int) -> str:
        return labels.replace("...", "".join([chr(_SPARE + n) for n in reversed(range(count))]))

    inputs, arrow, output = text.partition("->")
    terms = inputs.split(",")
    spare = [len(shape) - len(own.replace("...", "")) for own, shape in zip(terms, shapes, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in set(inputs) & set(_LETTERS) if inputs.count(label) == 1))
    return list(map(spelt, terms, spare)), spelt(output, max(spare)), path


def _simplified(term: _Term, needed: Collection[str]) -> _Term:
    """With each label once, and summed over those that are not needed."""
    array, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        if array.shape[first] != array.shape[second]:
            raise InvalidArgumentError(f"the axes named {repeated[0]!r} differ in size in shape {array.shape}")
        array = diagonal(array, 0, first, second)
        labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + repeated[0]
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        array = op("sum", array, axis=axes, dtype=array.dtype)
    return _Term(array, "".join([label for label in labels if label in needed]))


def _without_broadcast(term: _Term, other: _Term) -> _Term:
    gone = [label for label in term.labels if label in other.labels and term.size(label) == 1 != other.size(label)]
    return _simplified(term, set(term.labels) - set(gone))


def _product(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _without_broadcast(a, b), _without_broadcast(b, a)
    a, b = _simplified(a, needed | set(b.labels)), _simplified(b, needed | set(a.labels))
    batch, summed = ([x for x in a.labels if x in b.labels and (x in needed) == kept] for kept in (True, False))
    left, right = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    if summed and not batch:
        axes = [[term.labels.index(label) for label in summed] for term in (a, b)]
        return _Term(op("tensordot", a.array, b.array, axes=axes), "".join(left + right))
    labels, count = "".join(batch + left + right), len(batch)
    if not summed:
        x = op("expand_dims", a.arranged(batch + left), axis=range(count + len(left), len(labels)))
        y = op("expand_dims", b.arranged(batch + right), axis=range(count, count + len(left)))
        return _Term(x * y, labels)
    x, y = a.arranged(batch + left + summed), b.arranged(batch + summed + right)
    stack, inner = x.shape[:count], a.size(summed)
    if left or right:
        result = shaped_as(x, (*stack, a.size(left), inner)) @ shaped_as(y, (*stack, inner, b.size(right)))
    else:
        result = op("vecdot", shaped_as(x, (*stack, inner)).conj(), shaped_as(y, (*stack, inner)))
    return _Term(shaped_as(result, (*stack, *map(a.size, left), *map(b.size, right))), labels)


def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Arr:
    """The order of the products is always chosen, whatever `optimize` is."""
    if unknown := kwargs.keys() - {"dtype", "order", "casting"}:
        raise DTypeError(f"einsum does not take {', '.join(sorted(unknown))}")
    text, given = _as_text(operands)
    arrays, casting = as_arrays(*given), kwargs.get("casting", "safe")
    labels, output, path = _plan(text, tuple([x.shape for x in arrays]))
    dtype = kwargs.get("dtype") or result_dtype(*[x.dtype for x in (*arrays, out) if x is not None])
    terms = [_Term(x.astype(dtype, casting=casting, copy=False), own) for x, own in zip(arrays, labels, strict=True)]
    terms = [_simplified(term, term.labels) for term in terms]
    for group in path:
        result, *others = [terms.pop(position) for position in sorted(group, reverse=True)][::-1]
        while others:
            other = others.pop(0)
            result = _product(result, other, {*output, *[x for term in terms + others for x in term.labels]})
        terms.append(result)
    array, own = _simplified(terms[0], output)
    order = [own.index(label) for label in output]
    return deliver(
        array.transpose(order) if len(arrays) == 1 and order else op("permute_dims", array, axes=order), out, casting
    )


def einsum_path(*operands: Any, optimize: Any = "greedy", einsum_call: bool = False) -> Any:
    shapes = [_stand_ins([x.shape])[0] if isinstance(x, Tensor) else x for x in operands]
    try:
        return np.einsum_path(*shapes, optimize=optimize)
    except (TypeError, ValueError) as error:
        raise translate(error) from None
