"""Values that have come, or are coming, for ops that have not taken them yet."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from farside.core.dtypes import Array, DType
from farside.core.errors import InvalidArgumentError
from farside.core.wire.codec import decode_layout
from farside.transport.pipes import Sink
from farside_protos import worker_pb2 as pb


class Arrival:
    """A value or a failure. A large tensor fills its buffer over one or more `Put` calls before it is `complete`."""

    def __init__(self, value: Any = None, failure: pb.Failure | None = None) -> None:
        self.value = value
        self.failure = failure
        self.complete = value is not None or failure is not None
        self.leftover: Any = None  # beside a failure from another queue of the worker
        self.target: Array | None = None  # memory of the op's own, to fill instead of a new buffer if it fits
        self._sink: Sink | None = None
        self._stops: list[Callable[[], None]] = []  # of the call that is filling it, and of those that wait to
        self._turn = threading.Lock()  # held for the whole of a call's filling

    @property
    def held(self) -> int:
        """The bytes at the front of a large tensor that are final."""
        return 0 if self._sink is None else self._sink.held

    @contextlib.contextmanager
    def filling(
        self, spec: pb.Spec, stop: Callable[[], None], allocate: Callable[[tuple[int, ...], DType], Array]
    ) -> Iterator[Sink | None]:
        """Take over from any earlier call, which is stopped and waited for. Gives None if nothing is missing."""
        shape, dtype, _ = decode_layout(spec)
        earlier = self._stops[:]
        self._stops.append(stop)
        try:
            for stop_earlier in earlier:
                stop_earlier()
            with self._turn:
                if self.complete:
                    yield None
                    return
                if self.value is None:
                    self.value = self._take_target(shape, dtype)
                if self.value is None:
                    self.value = allocate(shape, dtype)
                elif (self.value.shape, self.value.dtype) != (shape, dtype):
                    raise InvalidArgumentError("a transfer was resumed with another shape or dtype")
                sink = self._sink = Sink(self.value, self.held)
                try:
                    yield sink
                finally:
                    sink.close()
                    self.complete = sink.full
        finally:
            self._stops.remove(stop)

    def _take_target(self, shape: tuple[int, ...], dtype: DType) -> Array | None:
        target, self.target = self.target, None
        fits = target is not None and (target.shape, target.dtype) == (shape, dtype) and target.flags.c_contiguous
        return target if fits else None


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
