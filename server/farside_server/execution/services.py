"""All that a queue's runner knows of the session that it belongs to."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from farside_protos import worker_pb2 as pb
from farside_server.config import Config
from farside_server.execution.accounts import Event
from farside_server.execution.memory import MemoryBudget
from farside_server.execution.outflow import Item
from farside_server.execution.printing import Printed


@dataclass
class Services:
    session_id: bytes
    config: Config
    budget: MemoryBudget
    notify: Callable[[], None]  # has the client told of what has changed
    reject: Callable[[Exception], None]  # ends the session over instructions that make no sense
    # Starts an item on its way from a queue, by id, to another. Says whether it has yet to be delivered.
    send: Callable[[int, pb.Endpoint, Item], bool]
    printed: Printed
    events: deque[Event] | None = None  # set, and bounded, while the client is profiling
