"""Running a small op whose signature is open: its inputs may have any sizes, and may be cuts of tensors.

NumPy checks that the shapes agree, so all that is left to check is that the op is small. Taking a cut's words apart in
a loop would cost more than most kernels, so each form of op has a function made for it. Nothing goes into its text but
fixed phrases and numbers that are counted here.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.core.dtypes import DType
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import MAX_RANK
from farside.core.wire.codec import cached_spec
from farside.core.wire.protocol import CUT_WORDS, MAX_OPEN_ELEMENTS, WORD
from farside.ops.binding import is_exclusive
from farside.ops.indexing import compact
from farside.ops.shapes import elements
from farside.ops.table import Kernel, Op

QUICK_ELEMENTS = 1024  # An op on so few is sure to take only microseconds.

# Where its words begin, the dtype of a number that rides in the instruction, and the cut.
_Input: TypeAlias = tuple[int, DType | None, str]


class Unusual(Exception):
    """The op has done nothing, because it may be large or has to copy what it writes to."""


def _operand(name: str, tensor: str, at: int, inline: bool, cut: str) -> str:
    if inline:
        return f"{name} = ndarray((), {name}_dtype, code, (p + {at}) * {WORD})"
    items = []
    for letter in cut:
        positions = [f"w[p + {at + 1 + n}]" for n in range(CUT_WORDS[letter])]
        items.append(":".join(positions) or ("None" if letter == "n" else ":"))
        at += len(positions)
    return f"{name} = {tensor}" + (f"[{', '.join(items)}, ...]" if cut else "")


@functools.lru_cache(maxsize=512)
def _maker(forms: tuple[tuple[int, bool, str], ...], in_place: bool) -> Any:
    """`run(store, w, p, code, most)` raises `Unusual` unless each array has at most so many elements."""
    names, lines = "ab"[: len(forms)], []
    if in_place:
        lines += ["whole = [store[w[p + 2]]]", "if not is_exclusive(whole): raise Unusual"]
    for name, (at, inline, cut) in zip(names, forms, strict=True):
        lines.append(_operand(name, "whole[0]" if in_place and name == "a" else f"store[w[p + {at}]]", at, inline, cut))
    sized = [name for name, (_, inline, _) in zip(names, forms, strict=True) if not inline]
    if len(sized) == 2:
        lines.append(
            "if not (0 < a.size * b.size <= most or (a.shape == b.shape and a.size <= most)): check(a, b, most)"
        )
    else:
        lines += [f"if {name}.size > most: raise Unusual" for name in sized]
    call = f"kernel({', '.join(names)})"
    lines += [call, "return whole[0]"] if in_place else [f"return {call}"]
    body = "".join(f"\n        {line}" for line in lines)
    scope = {"ndarray": np.ndarray, "is_exclusive": is_exclusive, "Unusual": Unusual}
    exec(
        f"def make(kernel, check, a_dtype, b_dtype=None):\n    def run(store, w, p, code, most):{body}\n    return run",
        scope,
    )
    return scope["make"]


def _assign(target: Any, value: Any) -> None:
    target[...] = value if value.ndim or value.dtype is target.dtype else value.astype(target.dtype)


def _select(view: Any) -> Any:
    return compact(view) if view.ndim else view.copy()


class OpenOp:
    def __init__(self, op: Op, kernel: Kernel, inputs: Sequence[_Input], in_place: bool) -> None:
        if any(len(cut) > 2 * MAX_RANK or (dtype and cut) for _, dtype, cut in inputs) or (in_place and inputs[0][1]):
            raise InvalidArgumentError(f"the inputs of {op.name} do not suit an open signature")
        self._op, self.in_place = op, in_place
        own: Any = {"getitem": _select, "setitem": _assign}.get(op.name, op.inplace if in_place else kernel)
        make = _maker(tuple([(at, dtype is not None, cut) for at, dtype, cut in inputs]), in_place)
        self.run = make(own, functools.partial(_check, op, in_place), *[dtype for _, dtype, _ in inputs])

    def run_with_care(self, store: dict[int, Any], words: Any, position: int, code: bytes, env: Any) -> Any:
        """For an op that was `Unusual`."""
        try:
            if self.in_place:
                tensor = words[position + 2]
                if not is_exclusive([store[tensor]]):
                    env.reserve(store[tensor].nbytes)
                    store[tensor] = store[tensor].copy("K")  # as the op's own, since the client has no more use for it
                    env.hold(store[tensor])
            return self.run(store, words, position, code, MAX_OPEN_ELEMENTS)
        except Unusual:
            raise InvalidArgumentError(f"{self._op.name} is too large for an open signature") from None
        finally:
            env.leave()


def _check(op: Op, in_place: bool, a: Any, b: Any, most: int) -> None:
    if a.size + b.size > most or (not in_place and _result_size(op, a.shape, a.dtype, b.shape, b.dtype) > most):
        raise Unusual


@functools.lru_cache(maxsize=1024)
def _result_size(op: Op, first: Any, first_dtype: DType, second: Any, second_dtype: DType) -> int:
    return elements(op.infer(cached_spec(first, first_dtype), cached_spec(second, second_dtype)))  # type: ignore[arg-type]
