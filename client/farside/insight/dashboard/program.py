"""The part of a dashboard that concerns one context: what its program is doing, and which lines cost the most."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from farside.core.errors import FarsideError, UnimplementedError
from farside.insight.dashboard.activity import FOR_DATA, Activity
from farside.insight.dashboard.failures import Failures
from farside.insight.dashboard.feed import Watch
from farside.insight.dashboard.movement import Movement
from farside.insight.dashboard.names import Lines
from farside.insight.dashboard.records import Cursor
from farside.insight.dashboard.workers import Task, Workers
from farside.runtime import Context, RemoteWorker
from farside_protos.insight_pb2 import Description

_MAX_LINES = 6
_MAX_PARTS = 3
_SILENCE_SECONDS = 4.0  # after which a worker is shown as silent, although the client waits longer for it
_MEMORY_SECONDS = 3.0
_MEMORY_SHARE = 0.01  # of the client's time, at most, goes to scanning its heap


class Program:
    def __init__(self, context: Context) -> None:
        self._context, self._state = context, context._state
        self._lines = Lines()
        self._activity = Activity(self._state, self._lines)
        self._movement = Movement(self._state)
        self._failures = Failures(self._state, self._lines)
        self._memory: dict[str, Any] | None = None
        self._members: dict[Task, RemoteWorker] = {}
        dialer = self._state.dialer
        dialer = dialer.with_heartbeat(min(dialer.heartbeat_timeout, _SILENCE_SECONDS))
        self.workers = Workers(dialer, self._tasks, self._verdict, self._on_answer)

    def start(self, watch: Watch) -> None:
        self._memory = None
        self._activity.start(watch)
        self._movement.start(watch)
        watch.repeat(self._measure_memory)
        watch.at_end(self._failures.forget)

    def read(self, cursor: Cursor) -> dict[str, Any]:
        moved = {
            span: {(self._lines.number(site), route): nbytes for (site, route), nbytes in sums.items()}
            for span, sums in self._movement.bytes.read().items()
        }
        return self._activity.read(cursor) | {
            "errors": self._failures.read(),
            "costs": {
                "time": {span: _ranking(sums) for span, sums in self._activity.time.read().items()},
                "movement": {span: _ranking(sums) for span, sums in moved.items()},
                "memory": self._memory,
            },
            "lines": self._lines.unread(cursor),  # last, so that it has every line that the rest names
        }

    def _tasks(self) -> list[Task]:
        self._members = {Task(w.job, w.index, w.address): w for w in self._state.roster.workers}
        return list(self._members)

    def _verdict(self, task: Task) -> tuple[str, str | None] | None:
        if (worker := self._members.get(task)) is None:
            return None
        status = worker.status
        state = status.state.name.lower()
        reason = status.reason and status.reason.removeprefix(worker.describe("")).removeprefix("is down: ")
        return state if state in ("up", "draining", "refused") else "down", reason

    def _on_answer(self, task: Task, description: Description) -> None:
        if (worker := self._members.get(task)) is not None:
            self._movement.collect(worker, sum(description.delivered.values()))

    def _measure_memory(self) -> float:
        began = time.thread_time()
        try:
            rows = self._context.memory(timeout=_MEMORY_SECONDS).rows
        except UnimplementedError as error:
            self._memory = {"total": 0, "rows": [], "why": error.message}
            return _MEMORY_SECONDS
        except FarsideError:  # A worker is busy or has just been lost, so the last figures stay.
            return _MEMORY_SECONDS
        sums: Counter[tuple[int, str]] = Counter()
        for row in rows:
            line = self._lines.number(row.where or row.kind, name=row.kind == "published" or not row.where)
            sums[line, row.kind if row.where else ""] += row.nbytes
        self._memory = _ranking(sums)
        return max(_MEMORY_SECONDS, (time.thread_time() - began) / _MEMORY_SHARE)


def _ranking(sums: Mapping[tuple[int, str], int]) -> dict[str, Any]:
    """The lines with the largest sums, each with its largest parts and the part that was a wait for data."""
    lines: dict[int, Counter[str]] = defaultdict(Counter)
    for (line, part), amount in sums.items():
        if amount:
            lines[line][part] += amount
    ranked = sorted(lines.items(), key=lambda pair: -pair[1].total())[:_MAX_LINES]
    rows = [
        (line, parts.total(), [part for part, _ in parts.most_common(_MAX_PARTS)], parts[FOR_DATA])
        for line, parts in ranked
    ]
    return {"total": sum(sums.values()), "rows": rows}
