"""A profile's record of one context. Workers know when ops ran, and the client which lines issued them."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from farside.core.call_site import current_site
from farside.core.waiting import Deadline, in_background
from farside.insight.sites import Sites
from farside.insight.spans import Kind, Span
from farside.insight.timeline import Move, Timeline
from farside.insight.worker_log import WorkerLog
from farside.runtime.cluster import Cluster
from farside.runtime.link import Link
from farside.runtime.remote_handle import RemoteHandle

_OWN_WAIT = "the profile"
_errand = threading.local()  # has `running` on the threads that talk to workers for a profile
MAX_CLIENT_SPANS = 200_000


class Recording:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._logs: dict[Link, WorkerLog] = {}
        self._sites = Sites()
        self._moves: deque[Move] = deque(maxlen=MAX_CLIENT_SPANS)
        self._move_count = 0
        self._before = self._last_ids()  # the profile holds the ops after these, by executor
        self._through: dict[int, int] = {}

    def _last_ids(self) -> dict[int, int]:
        return {pipeline.index: pipeline.last_id for pipeline in self.cluster.pipelines}

    def start(self, patience: float | None) -> None:
        """Have every task record. Calling this again takes in those that have joined since."""
        cluster = self.cluster
        if not self._logs:
            cluster.log_observers += (self._sites.add,)
            cluster.transfer_observers += (self._on_transfer,)
        joined = [WorkerLog(link) for link in cluster.links if link not in self._logs]
        for log in joined:
            self._logs[log.link] = log
            log.start()
        _together(functools.partial(log.begin, patience) for log in joined)

    def mark_end(self) -> None:
        """Leave out the ops that are issued from now on."""
        self._through = self._last_ids()

    def finish(self, patience: float | None) -> None:
        """Fetch the workers' events, and stop recording whatever happens."""
        cluster = self.cluster
        try:
            _together(functools.partial(log.collect, patience) for log in self._logs.values())
            for pipeline in cluster.pipelines:
                with pipeline.lock:
                    for lane in pipeline.lanes.values():
                        self._sites.add(lane, lane.log[:])
        finally:
            self.abandon()

    def abandon(self) -> None:
        cluster = self.cluster
        cluster.log_observers = tuple(other for other in cluster.log_observers if other != self._sites.add)
        cluster.transfer_observers = tuple(other for other in cluster.transfer_observers if other != self._on_transfer)
        for log in self._logs.values():
            log.stop()

    def _on_transfer(self, name: str, handle: RemoteHandle, began: float) -> None:
        lane, spec, now = handle.lane, handle.spec, time.perf_counter()
        task = lane.link.task
        span = Span(
            Kind.TRANSFER, name, task, f"{task} {name}s", began, now, current_site(), (spec.shape,), spec.nbytes or 0
        )
        self._moves.append(Move(span, lane.link, lane.queue.id, handle.id))
        self._move_count += 1

    def notes(self) -> Iterator[str]:
        """What is missing, and why."""
        for log in self._logs.values():
            if log.gap is not None:
                yield f"Events of {log.link.task} are missing: {log.gap}."
            if log.dropped:
                yield f"The first {log.dropped:,} events of {log.link.task} were dropped; profile a shorter stretch."
        if self._move_count > MAX_CLIENT_SPANS:
            yield f"The first {self._move_count - MAX_CLIENT_SPANS:,} uploads and downloads were dropped."

    def spans(self) -> list[Span]:
        timeline = Timeline(self._sites.by_queue(), self._before, self._through)
        return timeline.spans(self._logs.values(), list(self._moves))


def _together(jobs: Iterable[Callable[[], None]]) -> None:
    def run(job: Callable[[], None]) -> None:
        _errand.running = True
        try:
            job()
        finally:
            _errand.running = False

    for promise in [in_background(functools.partial(run, job)) for job in jobs]:
        promise.result(Deadline(None), _OWN_WAIT)


def is_own_wait(what: str) -> bool:
    """Whether a wait on this thread was the profiler's, and not the program's."""
    return what == _OWN_WAIT or getattr(_errand, "running", False)
