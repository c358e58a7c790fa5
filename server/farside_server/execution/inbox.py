"""Values that have come, or are coming, for ops that have not taken them yet."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from farside.core.dtypes import Array, DType
from farside.core.errors import InvalidArgumentError
from farside.core.wire.codec import decode_layout
from farside.transport.chunks import write_at
from farside_protos import worker_pb2 as pb


class Arrival:
    """A value or a failure. A large tensor fills its buffer over one or more `Put` calls before it is `complete`."""

    def __init__(self, value: Any = None, failure: pb.Failure | None = None) -> None:
        self.value = value
        self.failure = failure
        self.complete = value is not None or failure is not None
        self._held = 0
        self._writer: object = None
        self._lock = threading.Lock()

    def open(self, spec: pb.Spec, writer: object, allocate: Callable[[tuple[int, ...], DType], Array]) -> int:
        """Make `writer` the one call that may fill this, and give the offset at which it starts."""
        shape, dtype, nbytes = decode_layout(spec)
        with self._lock:
            if self.complete:
                return nbytes
            if self.value is None:
                self.value = allocate(shape, dtype)
            elif (self.value.shape, self.value.dtype) != (shape, dtype):
                raise InvalidArgumentError("a transfer was resumed with another shape or dtype")
            self._writer = writer
            self.complete = nbytes == 0
            return self._held

    def write(self, writer: object, offset: int, data: memoryview) -> int | None:
        """Gives the bytes held, or None if another call has taken over."""
        with self._lock:
            if writer is not self._writer or self.complete:
                return None
            end = offset + len(data)
            if offset != self._held or end > self.value.nbytes:
                raise InvalidArgumentError(
                    f"a chunk covers bytes {offset} to {end}, but the next of {self.value.nbytes} is {self._held}"
                )
            write_at(self.value, offset, data)
            self._held = end
            self.complete = end == self.value.nbytes
            return end


class Inbox:
    """Arrivals by op id and slot. The owner's lock guards it."""

    def __init__(self) -> None:
        self._by_op: dict[int, dict[int, Arrival]] = {}

    def slot(self, op_id: int, slot: int) -> Arrival:
        return self._by_op.setdefault(op_id, {}).setdefault(slot, Arrival())

    def find(self, op_id: int, slot: int) -> Arrival | None:
        slots = self._by_op.get(op_id)
        return None if slots is None else slots.get(slot)

    def put(self, op_id: int, slot: int, arrival: Arrival) -> None:
        """The first complete arrival wins, so a delivery that is repeated does no harm."""
        slots = self._by_op.setdefault(op_id, {})
        if slot not in slots or not slots[slot].complete:
            slots[slot] = arrival

    def drop(self, op_id: int) -> None:
        self._by_op.pop(op_id, None)

    def clear(self) -> None:
        self._by_op.clear()

    def values(self) -> Iterator[Any]:
        for slots in list(self._by_op.values()):
            for arrival in list(slots.values()):
                if (value := arrival.value) is not None:
                    yield value
