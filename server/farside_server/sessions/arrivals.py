"""Tensors that come to a session, from its client or from other workers: room for each, and the op that it is for."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from farside.core.dtypes import Array, DType
from farside.core.errors import FarsideError, InvalidArgumentError, ResourceExhaustedError, translate
from farside.core.wire.codec import decode_value, detached, encode_failure
from farside_protos import worker_pb2 as pb
from farside_server.execution.inbox import Arrival
from farside_server.execution.memory import TENSOR_OVERHEAD, MemoryBudget
from farside_server.sessions.runners import Runners

MAX_UPLOADS = 4096


class Arrivals:
    """`until` is how long a tensor may wait for memory, on the monotonic clock."""

    def __init__(self, session_id: bytes, runners: Runners, budget: MemoryBudget) -> None:
        self._session_id = session_id
        self._runners = runners
        self._budget = budget
        self._uploads: dict[int, Arrival] = {}  # by the number that the client gave each, until an op adopts it
        self._adopted: deque[int] = deque(maxlen=MAX_UPLOADS)
        self._lock = threading.Lock()  # guards those two

    def values(self) -> Iterator[Any]:
        return (value for upload in list(self._uploads.values()) if (value := upload.value) is not None)

    def _patience(self, place: pb.Delivery | pb.PutHeader, until: float) -> Callable[[], bool]:
        """A tensor for which there is no room waits while its op is not ready for it, or sends may make room."""
        queue, outflow = self._runners.queue(place.queue) if place.op_id else None, self._budget.outflow

        def patience() -> bool:
            early = queue is not None and queue.is_early(place.op_id, place.slot)
            wanted = not self._runners.closed and (queue is None or queue.done < place.op_id)
            return wanted and time.monotonic() < until and (early or outflow.nbytes > 0)

        return patience

    def deliver(self, delivery: pb.Delivery, until: float = 0.0) -> None:
        """Take in a small tensor or a failure."""
        queue, value, budget = self._runners.queue(delivery.queue), delivery.value, self._budget
        charge = value.ByteSize() + TENSOR_OVERHEAD
        try:
            if value.HasField("failure"):
                arrival = Arrival(failure=detached(value.failure))
            else:
                budget.reserve(charge, self._session_id, patience=self._patience(delivery, until))
                budget.settle(charge)
                arrival = Arrival(decode_value(value))
                budget.hold(arrival.value)
        except (FarsideError, ValueError) as error:
            arrival = Arrival(failure=encode_failure(translate(error)))
        queue.deliver(delivery.op_id, delivery.slot, arrival)

    def expect(self, header: pb.PutHeader) -> Arrival | None:
        """The arrival that a `Put` fills, or None if nothing wants it any more."""
        if not header.ticket:
            return self._runners.queue(header.queue).expect(header.op_id, header.slot)
        with self._lock:
            if header.ticket in self._adopted or self._runners.closed:
                return None
            if header.ticket not in self._uploads and len(self._uploads) >= MAX_UPLOADS:
                raise ResourceExhaustedError(f"a client may have {MAX_UPLOADS} uploads under way")
            return self._uploads.setdefault(header.ticket, Arrival())

    def allocate(self, header: pb.PutHeader, until: float, shape: tuple[int, ...], dtype: DType) -> Array:
        """A buffer for a tensor that is about to arrive."""
        budget, charge = self._budget, math.prod(shape) * dtype.itemsize + TENSOR_OVERHEAD
        budget.reserve(charge, self._session_id, patience=self._patience(header, until))
        array = None
        try:
            array = budget.empty(shape, dtype)
            return array
        except (MemoryError, ValueError) as error:
            raise translate(error) from None
        finally:
            budget.settle(charge, [array])

    def adopt(self, adopt: pb.Adopt) -> None:
        with self._lock:
            upload = self._uploads.pop(adopt.ticket, None)
            self._adopted.append(adopt.ticket)
        if adopt.op_id:
            if upload is None or not upload.complete:
                upload = Arrival(failure=encode_failure(InvalidArgumentError("an upload is missing or incomplete")))
            self._runners.queue(adopt.queue).deliver(adopt.op_id, 0, upload)

    def close(self) -> None:
        """Once the runners are closed."""
        with self._lock:
            self._uploads.clear()
