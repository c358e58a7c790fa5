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
from farside.core.tensor_spec import MAX_RANK, TensorSpec
from farside.core.wire.codec import cached_spec
from farside.core.wire.protocol import CUT_WORDS, MAX_OPEN_ELEMENTS, WORD
from farside.ops.binding import is_exclusive
from farside.ops.environment import Resource
from farside.ops.indexing import compact
from farside.ops.shapes import elements
from farside.ops.table import Kernel, Op, ignores_strides

QUICK_ELEMENTS = 1024  # An op on so few is sure to take only microseconds.

# Where its words begin, the dtype of a number that rides in the instruction, and the cut.
_Input: TypeAlias = tuple[int, DType | None, str]


class Unusual(Exception):
    """The op has done nothing, because it may be large or has to copy what it writes to."""


# On NumPy's scalars these take a twentieth of a ufunc's time, and give the same bits.
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">", "equal": "=="}


def _index(at: int, cut: str) -> str:
    items = []
    for letter in cut:
        positions = [f"w[p + {at + 1 + n}]" for n in range(CUT_WORDS[letter])]
        items.append(":".join(positions) or ("None" if letter == "n" else ":"))
        at += len(positions)
    return f"[{', '.join(items)}]" if cut else ""


@functools.lru_cache(maxsize=512)
def _maker(forms: tuple[tuple[int, bool, str], ...], in_place: bool, last: str, grows: bool) -> Any:
    """`run(store, w, p, code, most)` raises `Unusual` unless each array has at most so many elements."""
    names, lines = "ab"[: len(forms)], []
    if in_place:
        lines += [
            "whole = [store[w[p + 2]]]",
            "if isinstance(whole[0], generic): whole[0] = array(whole[0])",
            "elif not is_exclusive(whole): raise Unusual",
        ]
    for name, (at, inline, cut) in zip(names, forms, strict=True):
        tensor = "whole[0]" if in_place and name == "a" else f"store[w[p + {at}]]"
        number = f"ndarray((), {name}_dtype, code, (p + {at}) * {WORD})"
        lines.append(f"{name} = {number if inline else tensor + _index(at, cut)}")
    sized = [name for name, (_, inline, _) in zip(names, forms, strict=True) if not inline]
    if len(sized) == 2:
        alike = "" if grows else " or (a.shape == b.shape and a.size <= most)"
        lines.append(f"if not (0 < a.size * b.size <= most{alike}): check(a, b, most)")
    else:
        lines += [f"if {name}.size > most: raise Unusual" for name in sized]
    last = last.format(index=_index(2, forms[0][2]) or "[...]", second=forms[-1][0])
    body = "".join(f"\n        {line}" for line in [*lines, last, "return whole[0]"])
    text = (
        f"def make(kernel, check, a_dtype, b_dtype=None):\n    def run(store, w, p, code, most):{body}\n    return run"
    )
    scope = {
        "ndarray": np.ndarray,
        "array": np.array,
        "generic": np.generic,
        "is_exclusive": is_exclusive,
        "Unusual": Unusual,
        "compact": compact,
    }
    exec(text, scope)
    return scope["make"]


def _last_line(op: Op, specs: Sequence[TensorSpec], cuts: Sequence[str], in_place: bool) -> str:
    """A result with no dimensions stays one of NumPy's scalars, until an op of another kind takes it."""
    if op.name == "setitem" and specs[1].ndim:  # NumPy misses the overlap of vectors whose steps differ.
        return "whole[0]{index} = b.copy() if w[p + {second}] == w[p + 2] else b"
    if op.name == "setitem":  # NumPy would refuse a single number that does not fit.
        return "whole[0]{index} = b" + ("" if specs[0].dtype == specs[1].dtype else ".astype(a.dtype)")
    if in_place:
        return f"kernel({', '.join('ab'[: len(specs)])})"
    if op.name in ("getitem", "gather"):
        return "return a[b]" if op.name == "gather" else "return compact(a)" if specs[0].ndim else "return a"
    if op.name in _OPERATORS and all(not spec.ndim and spec.dtype.char in "bhilqBHILQfd" for spec in specs):
        return f"return a {_OPERATORS[op.name]} b"
    # A cut that was taken by an op of its own might have been copied, and the bits must not depend on which it was.
    plain = ignores_strides(op, specs)  # A result with more dimensions follows its inputs' order in memory.
    copied = [cut and spec.ndim > plain for spec, cut in zip(specs, cuts, strict=True)]
    return f"return kernel({', '.join(f'compact({x})' if own else x for x, own in zip('ab', copied, strict=False))})"


class OpenOp:
    def __init__(
        self, op: Op, kernel: Kernel, specs: Sequence[TensorSpec], inputs: Sequence[_Input], in_place: bool
    ) -> None:
        if any(len(cut) > 2 * MAX_RANK or (dtype and cut) for _, dtype, cut in inputs) or (in_place and inputs[0][1]):
            raise InvalidArgumentError(f"the inputs of {op.name} do not suit an open signature")
        self._op, self.in_place = op, in_place
        forms = tuple([(at, dtype is not None, cut) for at, dtype, cut in inputs])
        last = _last_line(op, specs, [cut for _, _, cut in inputs], in_place)
        make = _maker(forms, in_place, last, op.name == "gather")
        own = op.inplace if in_place else op.kernel if isinstance(op.kernel, np.ufunc) else kernel
        self.run = make(own, functools.partial(_check, op, in_place), *[dtype for _, dtype, _ in inputs])

    def run_with_care(self, store: dict[int, Any], words: Any, position: int, code: bytes, env: Any) -> Any:
        """For an op that was `Unusual`."""
        try:
            if self.in_place:
                tensor = words[position + 2]
                if not is_exclusive([store[tensor]]):
                    if isinstance(store[tensor], Resource):
                        raise Unusual
                    env.reserve(store[tensor].nbytes)
                    store[tensor] = np.array(store[tensor])  # as the op's own, since the client has no more use for it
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
    result: Any = op.infer(cached_spec(first, first_dtype), cached_spec(second, second_dtype))
    return 0 if result.nbytes is None else elements(result)  # A mask selects no more than there is.
