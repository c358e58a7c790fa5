"""Scalars of a worker whose values the client has, so that a loop which branches on them need not wait for each."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from farside.core.wire.codec import cached_spec
from farside.ops.table import EXACT_OPS, OPS, Op
from farside.runtime.handles import Handle

_KERNELS = {OPS[name]: np.errstate(all="ignore")(OPS[name].kernel) for name in EXACT_OPS}
# Operators on NumPy's scalars take a tenth of the time. These raise no floating-point flag, unless to cast to float32.
_QUIET = {
    OPS[name]: getattr(operator, symbol)
    for name, symbol in {
        "bitwise_and": "and_",
        "bitwise_left_shift": "lshift",
        "bitwise_or": "or_",
        "bitwise_right_shift": "rshift",
        "bitwise_xor": "xor",
        "equal": "eq",
        "greater": "gt",
        "greater_equal": "ge",
        "less": "lt",
        "less_equal": "le",
        "not_equal": "ne",
    }.items()
}
_SPECS = {np.dtype(code).type: cached_spec((), np.dtype(code)) for code in "?bhilqBHILQfd"}
_NUMBERS = frozenset({bool, int, float, *_SPECS})


class Known(Handle):
    """No op has made it. It rides in the instructions that use it, and is uploaded if a real handle is wanted."""

    __slots__ = ("home", "value")

    stands_in = True

    def __init__(self, value: Any, home: Any) -> None:
        self.spec, self.copies = _SPECS.get(type(value)) or cached_spec((), value.dtype), None
        self.value, self.home = value, home  # one of NumPy's scalars, and the epoch that it counts as being in

    @property
    def device(self) -> Any:
        return self.home.device

    def read(self, timeout: float | None = None) -> Any:
        return np.array(self.value)


def can_be_known(kind: type) -> bool:
    return kind in _NUMBERS


def worked_out(op: Op, values: tuple[Any, ...], home: Any) -> Known | None:
    """An op's result, if the client can be sure what the worker's would be."""
    first, last = type(values[0]), type(values[-1])
    if op not in _KERNELS or first not in _NUMBERS or last not in _NUMBERS:
        return None
    try:
        return Known(((np.float32 not in (first, last) and _QUIET.get(op)) or _KERNELS[op])(*values), home)
    except (TypeError, OverflowError):  # The slow path says what is wrong.
        return None
