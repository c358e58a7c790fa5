"""The order in which large tensors leave for one other worker. There is no I/O here, and no lock."""

from __future__ import annotations

import heapq
import itertools

from farside_server.execution.outflow import Item

AT_ONCE = 4
_MUCH_LARGER = 4  # times; such a transfer does not count against a smaller one


class Schedule:
    """Several go at once, and a tensor never waits for one that is much larger, unless its queue needs that one first.

    Those for one queue find room on the receiver in the order of their ops. Otherwise a later one could take the memory
    that an earlier one needs, and keep it until the earlier one has been refused.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, list[tuple[int, int, Item]]] = {}  # heaps, by queue
        self._sizes: dict[Item, int] = {}  # of those under way
        self._without_room: set[Item] = set()
        self._order = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._sizes)

    def add(self, item: Item) -> None:
        heapq.heappush(self._waiting.setdefault(item.queue, []), (item.op_id, next(self._order), item))

    def start_next(self) -> Item | None:
        """Take the one that has waited longest, of those that may start now."""
        for _, _, item in sorted((heap[0] for heap in self._waiting.values()), key=lambda entry: entry[1]):
            size = 0 if item.value is None else item.value.nbytes
            if any(other.queue == item.queue and other.op_id <= item.op_id for other in self._without_room):
                continue
            if sum(other < _MUCH_LARGER * size for other in self._sizes.values()) < AT_ONCE:
                self._sizes[item] = size
                self._without_room.add(item)
                heapq.heappop(self._waiting[item.queue])
                if not self._waiting[item.queue]:
                    del self._waiting[item.queue]
                return item
        return None

    def found_room(self, item: Item) -> None:
        self._without_room.discard(item)

    def finish(self, item: Item) -> None:
        self._without_room.discard(item)
        del self._sizes[item]

    def withdraw(self) -> list[Item]:
        """Take all that have not started."""
        waiting, self._waiting = self._waiting, {}
        return [item for heap in waiting.values() for _, _, item in heap]
