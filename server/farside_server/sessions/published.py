"""The tensors that a worker keeps under names, for no client in particular."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from farside.core.errors import InvalidArgumentError, ResourceExhaustedError
from farside.core.wire import protocol
from farside.core.wire.codec import detached
from farside.ops.environment import Resource
from farside_protos import keeping_pb2 as kp
from farside_server.execution.memory import MemoryBudget
from farside_server.execution.queue import Queue

_MAX_PARTS = 16384
_MAX_PART_BYTES = protocol.MAX_NAME_BYTES + 768  # so that a list of them all fits in a message


class Published:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._parts: dict[tuple[str, int, int], tuple[kp.Part, Any]] = {}  # by name, version and index
        self._lock = threading.Lock()

    def values(self) -> list[tuple[str, Any]]:
        with self._lock:
            return [(part.name, value) for part, value in self._parts.values()]

    def clear(self) -> None:
        with self._lock:
            self._parts.clear()

    def run(self, errand: kp.Errand, queue: Callable[[int], Queue], lend: Callable[[int, Any], None]) -> list[kp.Part]:
        """`queue` finds one of the client's queues, and `lend` leaves it a value as an upload."""
        part = errand.part
        key = (part.name, part.version, part.index)
        if errand.kind == kp.Errand.KEEP:
            return [self._keep(key, detached(part), queue(errand.queue), errand.tensor)]
        with self._lock:
            if errand.kind == kp.Errand.LIST:
                return [own for own, _ in self._parts.values() if part.name in ("", own.name)]
            if errand.kind == kp.Errand.WITHDRAW:
                keys = [own for own in self._parts if own[0] == part.name and errand.oldest <= own[1] <= part.version]
                return [self._parts.pop(own)[0] for own in keys]
            found = self._parts.get(key)
        if found is None or errand.kind != kp.Errand.BORROW:
            return []
        lend(errand.ticket, found[1])
        return [found[0]]

    def _keep(self, key: tuple[str, int, int], part: kp.Part, queue: Queue, tensor: int) -> kp.Part:
        value = queue.computed(tensor)
        if value is None or isinstance(value, Resource):
            raise InvalidArgumentError(f"there is no computed tensor with id {tensor} to publish")
        part.device, part.shape[:], part.dtype = protocol.split_queue_id(queue.id)[1], value.shape, value.dtype.name
        if not part.name or part.ByteSize() > _MAX_PART_BYTES or part.index >= part.count:
            raise InvalidArgumentError("a published part needs a name of a fit length, and a place among the others")
        self._budget.hold(value)
        with self._lock:
            if len(self._parts) >= _MAX_PARTS:
                raise ResourceExhaustedError(f"a worker keeps {_MAX_PARTS} published tensors; unpublish some")
            self._parts[key] = part, value
        return part
