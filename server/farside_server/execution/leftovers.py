"""The last value of a tensor whose writes have failed or been discarded, kept for `farside.restore`."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.ops.environment import Resource

_NOTHING = np.empty(0)


class Remains:
    """A value, or None while it has yet to come from another queue."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Leftover(Resource):
    """It lies in the store under the id of the write that did not run, so that the release of that id frees it."""

    def __init__(self, remains: Remains, missed: int) -> None:
        self.remains = remains
        self.missed = missed  # how many writes

    @property
    def array(self) -> Any:
        return _NOTHING if self.remains.value is None else self.remains.value


def left_by(value: Any) -> Leftover:
    """What stands for a tensor after it has missed one more write."""
    if type(value) is Leftover:
        return Leftover(value.remains, value.missed + 1)
    return Leftover(Remains(np.array(value) if isinstance(value, np.generic) else value), 1)
