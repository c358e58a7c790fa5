"""The remote object of the peers whose remote calls are Python methods."""

from __future__ import annotations

import os
from typing import Any


class Shelf:
    """Keeps its operands on the worker, so that a call to add them carries no data."""

    def __init__(self, zero: Any, step: Any) -> None:
        self._zero = self._held = zero
        self._step = step

    def pid(self) -> int:
        return os.getpid()

    def reset(self) -> None:
        self._held = self._zero

    def advance(self) -> None:
        self._held = self._held + self._step

    def plus_step(self, x: Any) -> Any:
        return x + self._step

    def one_sum(self) -> Any:
        return self._zero + self._step

    def one_sum_bytes(self) -> bytes:
        """Some peers send bytes much faster than they pickle an array."""
        return bytes(self.one_sum().data)

    def hold(self, value: Any) -> None:
        self._held = value

    def hold_plus_one(self) -> None:
        self._held = self._held + 1

    def held(self) -> Any:
        return self._held
