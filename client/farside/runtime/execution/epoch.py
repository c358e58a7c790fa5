"""An epoch is one queue between two clearings of an error. It says what became of each op issued in that time.

Once a queue halts, it runs nothing more until the error is cleared. So the fate of every handle follows from a few
numbers, and nothing is stored for each: ids up to `good` ran, the op `failed` failed, and the rest were discarded.
Clearing starts a new epoch. A handle of the old one then misses the fast path, which needs no test for failed inputs,
and the old epoch's record lives exactly as long as a handle might need it.
"""

from __future__ import annotations

import bisect
import enum
from collections import deque
from collections.abc import Hashable
from itertools import compress
from operator import attrgetter
from types import CodeType
from typing import Any

from farside.core.call_site import format_site
from farside.core.errors import FarsideError
from farside.core.wire.protocol import NEVER
from farside.runtime.execution.errors import LOST_WRITES, Cause, ErrorState, IssuedOp
from farside.runtime.execution.queue import Queue
from farside.runtime.execution.sequencer import Sequencer
from farside.runtime.execution.services import Services

_ENTRY = 4  # items of the log for each op: its id, its definition, and the code object and offset that issued it
_IS_NOTABLE = attrgetter("notable")


class Phase(enum.Enum):
    RUNNING = enum.auto()
    HALTING = enum.auto()  # the worker has been told to halt the queue, but may yet run all that it has
    HALTED = enum.auto()  # the worker has said where the queue stopped
    CUT_OFF = enum.auto()  # it had halted, and then the worker was lost before it had discarded the rest
    LOST = enum.auto()  # the worker was lost with ops pending, which may or may not have run


class Event(enum.Enum):
    HALT_ORDERED = enum.auto()
    HALT_REPORTED = enum.auto()
    WORKER_LOST = enum.auto()  # with ops pending


# An event that is not listed for a phase leaves it as it is.
MOVES: dict[tuple[Phase, Event], Phase] = {
    (Phase.RUNNING, Event.HALT_ORDERED): Phase.HALTING,
    (Phase.RUNNING, Event.HALT_REPORTED): Phase.HALTED,
    (Phase.RUNNING, Event.WORKER_LOST): Phase.LOST,
    (Phase.HALTING, Event.HALT_REPORTED): Phase.HALTED,
    (Phase.HALTING, Event.WORKER_LOST): Phase.LOST,
    (Phase.HALTED, Event.WORKER_LOST): Phase.CUT_OFF,
}
_MAY_RUN = (Phase.RUNNING, Phase.HALTING)
_DEAF = (Phase.CUT_OFF, Phase.LOST)


class Epoch:
    """Changed only under the sequencer's lock."""

    def __init__(self, queue: Queue, sequencer: Sequencer, services: Services, number: int = 0, done: int = 0) -> None:
        self.queue = queue
        self.sequencer = sequencer
        self.services = services
        self.device = queue.device
        self.worker = queue.worker
        self.code = queue.code
        self.append = queue.code.extend
        self.number = number
        self.done = done  # ops up to this id have run, failed or been discarded

        # Ops not yet known to have run. The log is flat so that issuing leaves no object for the collector to track.
        self.log: list[Any] = []
        self.writes: deque[tuple[int, tuple[Any, ...]]] = deque()  # op id, variables
        # Op id, and its share of the bound on bytes in flight. Each of an op's epochs pops one number off the list when
        # it is done, and only the last gets more than 0.
        self.loads: deque[tuple[int, list[int]]] = deque()

        self.last_write = 0  # the id of the last result that has replaced a tensor's value

        self.phase = Phase.RUNNING
        # These are set once, when the epoch stops running.
        self.good = NEVER
        self.failed = 0
        self._cause: Cause | None = None  # if an op of this epoch failed
        self._errors: ErrorState | None = None

        # The fast path is open in this scope and thread, where an op whose inputs are all in this epoch belongs here.
        self.scope: object = None
        self.thread: object = None
        # For an operator and its operands: the opcode, what packs the instruction, the output's spec, the definition.
        # An empty one says that no open signature can serve them.
        self.templates: dict[Hashable, Any] = {}
        self.caller: CodeType | None = None  # known to lie outside the library

    def close_fast_path(self) -> None:
        """Send every op by the slow path, until that opens it again."""
        self.scope = self.thread = None
        self.drop_templates()

    def drop_templates(self) -> None:
        self.templates, self.sequencer.joints = {}, {}

    def successor(self) -> Epoch:
        return Epoch(self.queue, self.sequencer, self.services, self.number + 1, self.done)

    # ---- Its phase ----

    @property
    def may_run(self) -> bool:
        """Whether it has not stopped, as far as the client knows."""
        return self.phase in _MAY_RUN

    @property
    def lost_writes(self) -> bool:
        """Whether a write to a tensor has failed or been discarded."""
        return self.last_write > self.good and self.phase not in _DEAF

    def hears(self, number: int) -> bool:
        """Whether the worker's report on this epoch of the queue counts."""
        return number == self.number and self.phase not in _DEAF

    def on_halt_ordered(self) -> None:
        self._move(Event.HALT_ORDERED)

    def on_halted(self, errors: ErrorState, good: int, failed: int = 0, cause: Cause | None = None) -> None:
        if failed and (user := self.first_after(failed - 1, counted=True)):
            failed = user[0]  # when a receive fails, so does the op that it was for
        self._stop(Event.HALT_REPORTED, errors, good, failed, cause)

    def on_worker_lost(self, errors: ErrorState, cause: Cause | None) -> None:
        self._stop(Event.WORKER_LOST, errors, self.done, 0, cause)

    def _stop(self, event: Event, errors: ErrorState, good: int, failed: int, cause: Cause | None) -> None:
        stopping = self.may_run
        self._move(event)
        if stopping:
            self._errors, self._cause, self.failed = errors, cause, failed
            errors.lost_writes |= self.last_write > good and self.phase not in _DEAF
            self.good = good  # last, since a handle reads it without the lock, and then the others

    def _move(self, event: Event) -> None:
        self.phase = MOVES.get((self.phase, event), self.phase)

    # ---- Its ops ----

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

    def has_only_small_ops(self) -> bool:
        """Whether all that is pending will be done in a moment. Needs no lock."""
        return all(definition.small for definition in self.log[1::_ENTRY])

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
        if (archive := self.services.archive) is not None:
            archive.add(self.worker, self.queue.id, self.log[:end])
        if self.queue.moves:
            for on_settled in self.services.on_settled:
                on_settled(self.worker, self.queue.id, self.log[:end])
        if (notable := self.queue.notable) is not None:
            starts = compress(range(0, end, _ENTRY), map(_IS_NOTABLE, self.log[1:end:_ENTRY]))
            notable.extend([tuple(self.log[start : start + _ENTRY]) for start in starts])
        del self.log[:end]
        self.queue.forgotten += end // _ENTRY

    def notable_ops(self) -> list[tuple[Any, ...]]:
        """The log's entries for what is pending, and for the latest large ops before that. Needs no lock."""
        log = self.log[:]
        return [*(self.queue.notable or ()), *zip(*[log[item::_ENTRY] for item in range(_ENTRY)], strict=True)]

    def count_between(self, after: int, last: int) -> int:
        """Needs no lock."""
        log = self.log[:]
        return max(0, _index_after(log, last) - _index_after(log, after)) // _ENTRY

    def count_after(self, op_id: int) -> int:
        return sum(definition.counted for definition in self.log[_index_after(self.log, op_id) + 1 :: _ENTRY])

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

    def is_step(self, op_id: int) -> bool:
        start = _index_after(self.log, op_id - 1)
        return start < len(self.log) and bool(self.log[start + 1].step)

    def _describe(self, log: list[Any], start: int) -> IssuedOp:
        _, definition, code, offset = log[start : start + _ENTRY]
        return IssuedOp(definition.name, self.device.name, format_site(code, offset))

    def state_of(self, tensor: int) -> str:
        if tensor > self.good:
            return "lost" if self.phase is Phase.LOST else "failed" if tensor <= self.failed else "discarded"
        if not self.queue.reachable:
            return "lost"
        return "ready" if tensor <= self.done else "pending"

    def explain(self, tensor: int, restorable: bool = False) -> FarsideError:
        """The error for using a tensor whose id is above `good`."""
        assert self._errors is not None
        cause = self._cause or self._errors.root
        cause.seen = True
        error = cause.error()
        error.message += {
            "lost": "; this tensor failed, because it was still pending",
            "failed": "; this tensor failed with that error",
            "discarded": "; this tensor was discarded because of that error",
        }[self.state_of(tensor)]
        if restorable:
            error.message += "; to go back to its last computed value, call farside.restore(tensor)"
        elif self.lost_writes:
            error.add_note(LOST_WRITES)
        error.args = (error.message,)
        return error


def _index_after(log: list[Any], op_id: int) -> int:
    return _ENTRY * bisect.bisect_right(range(0, len(log), _ENTRY), op_id, key=log.__getitem__)
