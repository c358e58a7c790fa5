"""A lane is one queue between two clearings of an error. It says what became of each op issued in that time.

Once a queue halts, it runs nothing more until the error is cleared. So the fate of every handle follows from a few
numbers, and nothing is stored for each: ids up to `good` ran, the op `failed` failed, and the rest were discarded.
Clearing starts a new lane. A handle of the old one then misses the fast path, which needs no test for failed inputs,
and the old lane's record lives exactly as long as a handle might need it.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Hashable
from types import CodeType
from typing import TYPE_CHECKING, Any

from farside.core.call_site import format_site
from farside.core.errors import FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.protocol import NEVER
from farside.runtime.incident import Cause, Incident, IssuedOp
from farside.runtime.queue import Plan, Queue

if TYPE_CHECKING:
    from farside.runtime.pipeline import Pipeline

_ENTRY = 4  # items of the log for each op: its id, its plan, and the code object and offset that issued it


class Lane:
    """Changed only under the pipeline's lock."""

    def __init__(self, pipeline: Pipeline, queue: Queue, epoch: int = 0, done: int = 0) -> None:
        self.pipeline = pipeline
        self.queue = queue
        self.device = queue.device
        self.link = queue.link
        self.code = queue.code
        self.append = queue.code.extend
        self.epoch = epoch
        self.done = done

        # Ops not yet known to have run. The log is flat so that issuing leaves no object for the collector to track.
        self.log: list[Any] = []
        self.writes: deque[tuple[int, tuple[Any, ...]]] = deque()  # op id, variables
        # Op id, and its share of the bound on bytes in flight. Each of an op's lanes pops one number off the list when
        # it is done, and only the last gets more than 0.
        self.loads: deque[tuple[int, list[int]]] = deque()

        self.told_to_halt = False
        self.good = NEVER
        self.failed = 0
        self.cut_off = False  # the worker was lost with ops pending, and what it reports of this lane no longer counts
        self.fate_unknown = False
        self.cause: Cause | None = None  # if an op of this lane failed
        self.incident: Incident | None = None

        # The fast path's permit: in this scope and thread, an op whose inputs are all in this lane belongs here.
        self.scope: object = None
        self.thread: object = None
        self.shortcuts: dict[Hashable, tuple[int, Callable[..., bytes], TensorSpec, Plan]] = {}
        self.caller: CodeType | None = None  # known to lie outside the library

    def revoke(self) -> None:
        """Send every op by the slow path, until that grants a new permit."""
        self.scope = self.thread = None
        self.shortcuts = {}

    @property
    def last(self) -> int:
        """The id of the last op issued. Needs no lock."""
        entry = self.log[-_ENTRY:]
        return max(entry[0], self.done) if entry else self.done

    @property
    def busy(self) -> bool:
        return self.last > self.done

    @property
    def in_flight(self) -> int:
        return len(self.log) // _ENTRY

    def advance(self, done: int) -> int:
        """Note that ops up to `done` have settled. Gives the load that this takes off the executor."""
        self.done = max(self.done, done)
        ran = min(self.done, self.good)
        self.forget(_index_after(self.log, ran))
        while self.writes and self.writes[0][0] <= ran:
            self.writes.popleft()
        relief = 0
        while self.loads and self.loads[0][0] <= self.done:
            relief += self.loads.popleft()[1].pop()
        return relief

    def forget(self, end: int) -> None:
        """Drop the log up to an index."""
        for observer in self.device.cluster.log_observers:
            observer(self, self.log[:end])
        del self.log[:end]
        self.queue.forgotten += end // _ENTRY

    def count_after(self, op_id: int) -> int:
        return sum(plan.counted for plan in self.log[_index_after(self.log, op_id) + 1 :: _ENTRY])

    def ops_after(self, op_id: int) -> list[IssuedOp]:
        starts = range(_index_after(self.log, op_id), len(self.log), _ENTRY)
        return [self._describe(self.log, start) for start in starts if self.log[start + 1].counted]

    def first_after(self, op_id: int, *, counted: bool = False) -> tuple[int, IssuedOp] | None:
        """The id and description of the next op in the log. Needs no lock."""
        log = self.log[:]
        for start in range(_index_after(log, op_id), len(log), _ENTRY):
            if log[start + 1].counted or not counted:
                return log[start], self._describe(log, start)
        return None

    def _describe(self, log: list[Any], start: int) -> IssuedOp:
        _, plan, code, offset = log[start : start + _ENTRY]
        return IssuedOp(plan.name, self.device.name, format_site(code, offset))

    def state_of(self, tensor: int) -> str:
        if tensor > self.good:
            return "lost" if self.fate_unknown else "failed" if tensor <= self.failed else "discarded"
        if self.queue.session.lost is not None or self.link.down is not None:
            return "lost"
        return "ready" if tensor <= self.done else "pending"

    def explain(self, tensor: int) -> FarsideError:
        """The error for using a tensor whose id is above `good`."""
        assert self.incident is not None
        cause = self.cause or self.incident.root
        cause.seen = True
        error = cause.error()
        error.message += {
            "lost": "; this tensor failed, because it was still pending",
            "failed": "; this tensor failed with that error",
            "discarded": "; this tensor was discarded because of that error",
        }[self.state_of(tensor)]
        error.args = (error.message,)
        return error


def _index_after(log: list[Any], op_id: int) -> int:
    return _ENTRY * bisect.bisect_right(range(0, len(log), _ENTRY), op_id, key=log.__getitem__)
