"""What all the queues of one executor share while ops are issued."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from farside.core.waiting import Signal

_JOINT_WRITES = 65536  # as many ops as may be in flight


class Sequencer:
    """Gives ops their ids, which rise in issue order across the executor, and counts what is in flight."""

    def __init__(self) -> None:
        # The executor's one lock, for these fields, its epochs and its queues' signatures. Nothing blocks under it.
        self.lock = threading.RLock()
        self.last_id = 0
        self.admitted = 0  # ids below this are within the bound on ops; 0 sends every op by the slow path
        self.waiting_until = 0  # ids below this come just after the client has waited for a scalar
        self.load = 0  # of the ops in flight, against the bound on bytes
        self.joints: dict[Any, Any] = {}  # the fast path's templates for ops on several devices; replaced to close it
        self.signal = Signal()  # ops have settled, or an error has come
        self.joint_writes: deque[int] = deque(maxlen=_JOINT_WRITES)  # the ids of the latest writes on several devices
