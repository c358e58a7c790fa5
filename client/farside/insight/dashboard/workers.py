"""The part of a dashboard that concerns the whole cluster: what each task says of itself, with its history."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.insight.dashboard.feed import Watch
from farside.insight.dashboard.names import short
from farside.insight.dashboard.records import HISTORY_SECONDS, Cursor, Journal, Tally, clock
from farside.insight.observer import LightObserver, Report, State
from farside_protos.insight_pb2 import Description

if TYPE_CHECKING:
    from farside.transport.grpc.channels import Dialer

_MIN_SECONDS = 1.0  # between two questions to a task
_TASKS_A_SECOND = 32  # each question costs this process about 2 ms, so a larger cluster is asked less often
_MAX_OPS = 12


class Task(NamedTuple):
    job: str
    number: int
    address: str


class _Meter:
    """One task's latest figures."""

    def __init__(self, task: Task, dialer: Dialer) -> None:
        self.name = f"{task.job} {task.number}"
        self.observer = LightObserver(*task, dialer)
        self.report: Report | None = None
        self.last: Description | None = None  # kept while it is down
        self._framed: Description | None = None
        self._rates = [0.0, 0.0, 0.0]

    def rates(self) -> list[float]:
        """Of ops, bytes sent and bytes received, since the last frame. So a late answer is in the next one."""
        before, now = self._framed, self.last
        if now is not before or (self.report is not None and self.report.state is not State.UP):
            self._framed, self._rates = now, [0.0, 0.0, 0.0]
            if before is not None and now is not None and (seconds := now.clock - before.clock) > 0:
                self._rates = [round(gain / seconds, 1) for gain in _gained(before, now) or self._rates]
        return self._rates


def _gained(before: Description, now: Description) -> list[int] | None:
    """Ops, bytes sent and bytes received. None if the task was restarted."""
    gained = [
        now.status.ops_executed - before.status.ops_executed,
        now.bytes_sent - before.bytes_sent,
        now.bytes_received - before.bytes_received,
    ]
    return gained if min(gained) >= 0 else None


class Workers:
    """`verdict` gives a task's state and its reason if a client knows better. `on_answer` is told of each answer."""

    def __init__(
        self,
        dialer: Dialer,
        tasks: Callable[[], Sequence[Task]],
        verdict: Callable[[Task], tuple[str, str | None] | None] = lambda task: None,
        on_answer: Callable[[Task, Description], None] = lambda task, description: None,
    ) -> None:
        self._dialer, self._tasks, self._verdict, self._on_answer = dialer, tasks, verdict, on_answer
        self._meters: dict[Task, _Meter] = {}  # replaced, never changed
        self._frames = Journal(HISTORY_SECONDS)
        self._pairs: Tally[tuple[str, str]] = Tally()
        self._ops: Tally[str] = Tally()

    def start(self, watch: Watch) -> None:
        self._meters, self._pairs, self._ops = {}, Tally(), Tally()  # The workers' own totals fill these again.
        self._enrol(watch)
        watch.repeat(functools.partial(self._take_frame, watch))

    def read(self, cursor: Cursor) -> dict[str, Any]:
        first, frames = self._frames not in cursor, self._frames.unread(cursor)
        news = {"workers": [self._row(task, meter) for task, meter in self._meters.items()], "frames": frames}
        if first or frames:
            places = {meter.name: place for place, meter in enumerate(self._meters.values())}
            pairs = {
                span: [(places[a], places[b], nbytes) for (a, b), nbytes in sums.items() if a in places and b in places]
                for span, sums in self._pairs.read().items()
            }
            ops = {span: Counter(sums).most_common(_MAX_OPS) for span, sums in self._ops.read().items()}
            return news | {"pairs": {"names": list(places), **pairs}, "ops": ops}
        return news

    @property
    def _period(self) -> float:
        return max(_MIN_SECONDS, len(self._meters) / _TASKS_A_SECOND)

    def _until(self, phase: float) -> float:
        """All tasks are asked at the start of a period, and a frame is taken in its middle."""
        return self._period - (time.monotonic() - phase * self._period) % self._period

    def _enrol(self, watch: Watch) -> None:
        old = self._meters
        self._meters = {task: old.get(task) or _Meter(task, self._dialer) for task in self._tasks()}
        for task, meter in self._meters.items():
            if task not in old:
                watch.at_end(meter.observer.close)
                watch.repeat(functools.partial(self._ask, task, meter), meter.observer.close)

    def _ask(self, task: Task, meter: _Meter) -> float | None:
        if self._meters.get(task) is not meter:
            return None
        report, before, now = meter.observer.look(), meter.last, meter.observer.description
        if now is not None and now is not before:
            self._count(meter, before, now)
            meter.last = now
            self._on_answer(task, now)
        meter.report = report
        return self._until(0)

    def _count(self, meter: _Meter, before: Description | None, now: Description) -> None:
        def gains(old: Mapping[str, int], new: Mapping[str, int]) -> list[tuple[str, int]]:
            return [(key, count - old.get(key, 0)) for key, count in new.items()]

        base = before if before is not None and _gained(before, now) else Description()
        for other, nbytes in gains(base.delivered, now.delivered):
            self._pairs.add((meter.name, short(other)), nbytes, recent=before is not None)
        for op, count in gains(base.ops, now.ops):
            self._ops.add(op, count, recent=before is not None)

    def _take_frame(self, watch: Watch) -> float:
        self._enrol(watch)
        rows = {
            meter.name: [now.status.live_bytes, now.status.memory_limit, now.queue_depth, *meter.rates()]
            for meter in self._meters.values()
            if (now := meter.observer.description) is not None
        }
        if any(meter.report for meter in self._meters.values()):
            self._frames.add({"time": clock(), "period": self._period, "rows": rows})
        return self._until(0.5)

    def _row(self, task: Task, meter: _Meter) -> dict[str, Any]:
        report, last = meter.report, meter.last
        state, reason = ("asking", None) if report is None else (report.state.value, report.reason)
        if (verdict := self._verdict(task)) is not None:
            if verdict[0] != "up":
                state, reason = verdict
            elif state in ("down", "refused"):  # The client has not given up on it yet.
                state = "silent"
        row = {"name": meter.name, "address": task.address, "state": state, "reason": reason}
        if last is None:
            return row
        return row | {
            "version": last.version,
            "devices": [f"{device.kind}:{device.index}" for device in last.devices],
            "clients": last.status.clients,
            "tensors": last.status.live_tensors,
            "failures": dict(last.failures),
            "discards": last.discards,
            # A worker of the first release gives only the sum of what it has sent to all the others.
            "old": bool(last.status.ops_executed and not last.ops),
        }
