"""Scalars of a worker whose values the client has, so that a loop which branches on them need not wait for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.wire.codec import cached_spec
from farside.ops.table import EXACT_OPS, OPS, Op
from farside.runtime.handles import Handle

_KERNELS = {OPS[name]: np.errstate(all="ignore")(OPS[name].kernel) for name in EXACT_OPS}
_NUMBERS = frozenset({bool, int, float, *[np.dtype(code).type for code in "?bhilqBHILQfd"]})


class Known(Handle):
    """No op has made it. It rides in the instructions that use it, and is uploaded if a real handle is wanted."""

    __slots__ = ("home", "value")

    stands_in = True

    def __init__(self, value: Any, home: Any) -> None:
        self.spec, self.copies = cached_spec((), value.dtype), None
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
    if op not in _KERNELS or not _NUMBERS.issuperset(map(type, values)):
        return None
    try:
        return Known(_KERNELS[op](*values), home)
    except (TypeError, OverflowError):  # The slow path says what is wrong.
        return None
