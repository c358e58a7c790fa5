"""What each device is running and each thread is waiting for, found by looking many times a second.

The first op in an epoch's log is the one that its queue is running. Nothing is done for each op, so a program runs as
fast as it does unwatched. Each look stands for the time since the one before.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from farside.core.errors import FarsideError
from farside.core.waiting import WAITING, Deadline
from farside.insight.dashboard.feed import Watch
from farside.insight.dashboard.names import Lines, short, site_of
from farside.insight.dashboard.records import Cursor, Journal, Tally, clock
from farside.ops.state import RECEIVE, TO_DEVICE
from farside.runtime import ContextState, Definition, RemoteWorker
from farside_protos.worker_pb2 import Query

FOR_DATA = "waiting for data"  # in place of an op's name, for the time of a transfer
_MIN_SECONDS = 0.025  # between looks at one worker
_SECONDS_PER_WORKER = 0.004  # so that there are 250 looks a second at most, however many are at work
_PING_SECONDS = 0.25
_IDLE_SECONDS = 1.0
_LATE_PERIODS = 4
_MAX_SPANS = 60_000
_TRANSFERS = ("all_gather", "all_reduce", "broadcast", "reduce_scatter", "reduce_to", TO_DEVICE.name)
_jitter = random.Random()  # The program's own stream of numbers is left alone.


class Sight(NamedTuple):
    """What one queue or thread is doing."""

    lane: str
    kind: str  # "op", "transfer", "wait" or "halted"
    name: str
    line: int
    instance: Hashable  # tells one op or wait from the next
    began: float | None = None  # if that is known


@dataclass
class _Span:
    sight: Sight
    row: int  # within its lane, as the queues of several executors can share a device
    start: float
    end: float
    since: float  # of the latest of the short ops that it stands for
    earlier: bool  # it had begun before the first look

    def encode(self) -> list[Any]:
        lane, kind, name, line = self.sight[:4]
        return [lane, self.row, clock(self.start), clock(self.end), kind, name, line, self.since > self.start]


class _Track:
    """Turns the looks of one thread into spans. `looked` is when there was last nothing to see, if ever."""

    def __init__(self, closed: Journal, looked: float | None = None) -> None:
        self.open: dict[Hashable, _Span] = {}  # by queue or thread; replaced, never changed
        self.looked = looked
        self.last_seen = time.perf_counter()  # anything
        self._closed = closed

    def advance(self, sights: dict[Hashable, Sight], period: float) -> list[tuple[Sight, float]]:
        """Gives the seconds that each sight stands for."""
        now, first = time.perf_counter(), self.looked is None
        before, self.looked = self.looked or now, now
        spans: dict[Hashable, _Span] = {}
        for key, span in self.open.items():
            sight = sights.get(key)
            brief = span.end - span.since < 2 * period  # A run of brief ops that are alike is one span.
            if brief and sight is not None and sight != span.sight and sight[:4] == span.sight[:4]:
                span.sight, span.since, span.earlier = sight, before, False
            if sight == span.sight:
                span.end, spans[key] = now, span
            else:
                self._closed.add(span.encode())
        for key, sight in sights.items():
            if key not in spans:
                taken = {span.row for span in spans.values() if span.sight.lane == sight.lane}
                row = next(row for row in itertools.count() if row not in taken)
                # A look that comes very late says little about the time before it.
                start = sight.began or max(before, now - _LATE_PERIODS * period)
                spans[key] = _Span(sight, row, start, now, start, first and not sight.began)
        self.open, self.last_seen = spans, now if spans else self.last_seen
        return [(span.sight, now - max(before, span.start)) for span in spans.values()]

    def end(self) -> None:
        self.advance({}, 0)


class Activity:
    def __init__(self, context: ContextState, lines: Lines) -> None:
        self.time: Tally[tuple[int, str]] = Tally()  # microseconds, by line and op
        self._context, self._lines = context, lines
        self._closed = Journal(_MAX_SPANS)
        # Only a worker that has work has a track, and a thread that looks at it. None has the client's threads.
        self._tracks: dict[RemoteWorker | None, _Track] = {}

    def start(self, watch: Watch) -> None:
        track = _Track(self._closed)
        self._tracks = {None: track}
        watch.repeat(functools.partial(self._look_at_client, watch, track), track.end)

    def read(self, cursor: Cursor) -> dict[str, Any]:
        closed = self._closed.unread(cursor)
        spans = [span for track in list(self._tracks.values()) for span in track.open.values()]
        return {
            "devices": [(short(device.name), short(device.worker.task)) for device in self._context.devices],
            "spans": closed,
            "running": [[*span.encode(), round(span.end - span.since, 3), span.earlier] for span in spans],
        }

    @property
    def _period(self) -> float:
        return max(_MIN_SECONDS, _SECONDS_PER_WORKER * (len(self._tracks) - 1))

    def _look_at_client(self, watch: Watch, track: _Track) -> float:
        for executor in self._context.executors.all:
            for epoch in executor.epochs.values() if executor.errors is None or executor.standing_errors else ():
                if epoch.log and (worker := epoch.worker) not in self._tracks and not worker.status.outage:
                    new = self._tracks[worker] = _Track(self._closed, track.looked)
                    watch.repeat(functools.partial(self._look_at_worker, worker, new), new.end)
        track.advance(self._waits(), _MIN_SECONDS)
        return _vary(_MIN_SECONDS)

    def _waits(self) -> dict[Hashable, Sight]:
        sights: dict[Hashable, Sight] = {}
        for thread in threading.enumerate() if WAITING else ():
            if thread.ident is None or thread.name.startswith("farside") or not (wait := WAITING.get(thread.ident)):
                continue
            what, began, code, offset = wait
            moving = what in ("the upload", "the download")
            kind, name = ("transfer", what.removeprefix("the ")) if moving else ("wait", f"wait for {short(what)}")
            line = self._lines.number(site_of(code, offset))
            sights[thread.ident] = Sight(f"client {thread.name}", kind, name, line, began, began)
        return sights

    def _look_at_worker(self, worker: RemoteWorker, track: _Track) -> float | None:
        if worker.status.outage or (track.looked is not None and track.looked > track.last_seen + _IDLE_SECONDS):
            self._tracks.pop(worker, None)
            return None
        devices = [device for device in self._context.devices if device.worker is worker]
        queues = [(x, epoch) for x in self._context.executors.all for d in devices if (epoch := x.epochs.get(d))]
        if any(epoch.may_run and epoch.in_flight > 1 for _, epoch in queues):
            # A worker does not report each op that it finishes, but every answer of its says how far it has got.
            with contextlib.suppress(FarsideError):
                worker.query(Query.PING, Deadline(_PING_SECONDS))
        sights: dict[Hashable, Sight] = {}
        for executor, epoch in queues:
            lane, entry = short(epoch.device.name), epoch.log[:4]
            if not epoch.may_run:
                if (errors := executor.standing_errors) is not None:
                    line = self._lines.number(errors.root.call_site)
                    sights[epoch.queue] = Sight(lane, "halted", "halted by an error", line, epoch.number)
            elif entry:
                op_id, definition, code, offset = entry
                line = self._lines.number(site_of(code, offset))
                sights[epoch.queue] = Sight(lane, _kind(definition), definition.name, line, op_id)
        for sight, seconds in track.advance(sights, self._period):
            if sight.kind != "halted":
                self.time.add((sight.line, sight.name if sight.kind == "op" else FOR_DATA), round(1e6 * seconds))
        return _vary(self._period)


def _vary(seconds: float) -> float:
    """So that the looks do not fall in step with a loop."""
    return seconds * _jitter.uniform(0.7, 1.3)


def _kind(definition: Definition) -> str:
    exchange = definition.step and not definition.carried
    moving = definition.moves and (exchange or definition.name in (RECEIVE.name, *_TRANSFERS))
    return "transfer" if moving else "op"
