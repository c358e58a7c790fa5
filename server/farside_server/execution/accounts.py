"""What a worker counts always, and what it records while a client is profiling."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from farside.core.tensor_spec import Shape


@dataclass
class Totals:
    ops: Counter[str] = field(default_factory=Counter)  # that ran, by name
    failures: Counter[str] = field(default_factory=Counter)
    discards: int = 0
    kernel_seconds: float = 0.0  # spent running instructions, less the waits for other queues
    queue_depth: int = 0  # ops that have arrived and not settled

    def add(self, other: Totals) -> None:
        self.ops.update(dict(other.ops))
        self.failures.update(dict(other.failures))
        self.discards += other.discards
        self.kernel_seconds += other.kernel_seconds
        self.queue_depth += other.queue_depth


class Event(NamedTuple):
    kind: str  # "op", "failed" or "send"
    name: str  # the op's, or for a send the receiving task's
    queue: int  # for a send, the receiving queue
    op_id: int  # for a send, the receiving op
    start: float  # on `time.perf_counter`
    end: float
    shapes: tuple[Shape, ...]  # of an op's inputs, or of the tensor that moved
    nbytes: int = 0  # sent, or carried in the op's instruction
    group: int = 0  # of an op that was fused with others: the id of the first of them
