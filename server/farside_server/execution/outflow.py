"""The values that are on their way to other workers, which an op may wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.ops.environment import buffer_of
from farside_protos import worker_pb2 as pb

_POLL = 0.05  # how soon a waiting op notices a halt


@dataclass(slots=True, eq=False)
class Item:
    """A value or a failure for a slot of an op on another worker. It lets go of its value when it is done."""

    queue: int
    op_id: int
    slot: int
    value: Array | None
    failure: pb.Failure | None
    to_host: Callable[[Any], Array] = np.asarray  # for a value that has to leave the process

    def delivery(self, value: pb.Value) -> pb.Delivery:
        return pb.Delivery(queue=self.queue, op_id=self.op_id, slot=self.slot, value=value)


class Outflow:
    """An item is delivered or given up in the end, whatever any op does, so a wait for one cannot deadlock."""

    def __init__(self) -> None:
        self.nbytes = 0  # at most this much is freed when all have gone
        self.rounds = 0  # how many times some have gone
        self._items: dict[Item, int] = {}
        self._changed = threading.Condition(threading.Lock())

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item) -> None:
        with self._changed:
            self._items[item] = 0 if item.value is None else buffer_of(item.value).nbytes
            self.nbytes += self._items[item]

    def done(self, items: list[Item]) -> None:
        with self._changed:
            for item in items:
                item.value = None
                self.nbytes -= self._items.pop(item, 0)
            self.rounds += 1
            self._changed.notify_all()

    def wait_until(self, ready: Callable[[], bool], check: Callable[[], None]) -> None:
        """`check` raises if the op should stop."""
        with self._changed:
            while not ready():
                check()
                self._changed.wait(_POLL)

    def wait_for_all(self, check: Callable[[], None]) -> None:
        """Those that are added meanwhile are not waited for."""
        items = list(self._items)
        self.wait_until(lambda: not any(item in self._items for item in items), check)

    def next_round(self, seen: int, check: Callable[[], None]) -> int:
        self.wait_until(lambda: self.rounds != seen, check)
        return self.rounds
