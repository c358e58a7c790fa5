"""The last value of a tensor whose writes have failed or been discarded, kept for `farside.restore`."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.ops.environment import Resource

_NOTHING = np.empty(0)
_MOST_HOPS = 4096  # from queue to queue


class Remains:
    """A value, or another queue's leftover. It is None while that has yet to come."""

    def __init__(self, source: Any = None) -> None:
        self.source = source


class Leftover(Resource):
    """It lies in the store under the id of the write that did not run, so that the release of that id frees it."""

    def __init__(self, remains: Remains, missed: int) -> None:
        self.remains = remains
        self.missed = missed  # how many writes, in this queue

    def resolved(self) -> tuple[Any, int]:
        """The value or None, and all the writes that it lacks."""
        value, missed = self, 0
        for _ in range(_MOST_HOPS):
            if type(value) is not Leftover:
                return value, missed
            value, missed = value.remains.source, missed + value.missed
        return None, 0

    @property
    def array(self) -> Any:
        return _NOTHING if (value := self.resolved()[0]) is None else value


def left_by(value: Any) -> Leftover:
    """What stands for a tensor after it has missed one more write."""
    if type(value) is Leftover:
        return Leftover(value.remains, value.missed + 1)
    return Leftover(Remains(np.array(value) if isinstance(value, np.generic) else value), 1)
