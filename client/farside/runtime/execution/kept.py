"""Implicit copies, which are kept for their source's next use until it dies or their worker needs the memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.remote_handle import RemoteHandle


class Kept:
    """A source's claim on a copy. The copy's queue owns the handle, so that it can let go of it alone."""

    __slots__ = ("__del__", "_copies", "_id")  # the finaliser is a C callable; see `RemoteHandle`

    __del__: Callable[[], object]

    def __init__(self, copy: RemoteHandle) -> None:
        queue = copy.epoch.queue
        self._copies, self._id, copy.last_use = queue.kept, copy.id, copy.id
        self.__del__ = functools.partial(queue.kept.pop, copy.id, None)
        queue.kept[copy.id] = copy

    def get(self) -> RemoteHandle | None:
        copy: RemoteHandle | None = self._copies.get(self._id)
        return copy


def is_spare(copy: RemoteHandle, epoch: Epoch) -> bool:
    """Whether every op that uses a kept copy has settled. `epoch` is the present one of its queue."""
    return min(copy.last_use, epoch.last) <= epoch.done


def _references(holder: list[Any]) -> int:
    return sys.getrefcount(holder[0])


_ALONE = _references([object()])  # measured, because it differs between Python versions


def give_up(epoch: Epoch) -> Iterator[tuple[int, int]]:
    """Let go of spare copies, least recently used first. Gives the id and bytes of each that may be freed now."""
    kept = epoch.queue.kept
    for _, tensor in sorted([(copy.last_use, copy.id) for copy in list(kept.values()) if is_spare(copy, epoch)]):
        holder: list[Any] = [kept.pop(tensor, None)]
        # A thread that has taken it meanwhile is about to use it, or has. Then its release keeps its place in line.
        if _references(holder) == _ALONE and is_spare(holder[0], epoch):
            yield tensor, holder[0].spec.nbytes or 0
