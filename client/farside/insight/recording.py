"""A profile's record of one context. Workers know when ops ran, and the client which lines issued them."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from farside.core.call_site import current_site
from farside.core.waiting import Deadline, in_background
from farside.insight.sites import MAX_LOG_ITEMS, sites_by_queue
from farside.insight.spans import Kind, Span
from farside.insight.timeline import Move, Timeline
from farside.insight.worker_log import WorkerLog
from farside.runtime import ContextState, Handle, LogArchive, RemoteHandle, RemoteWorker

_OWN_WAIT = "the profile"
_own_thread = threading.local()  # has `running` on the threads that talk to workers for a profile
MAX_CLIENT_SPANS = 200_000


class Recording:
    def __init__(self, context: ContextState) -> None:
        self.context = context
        self._logs: dict[RemoteWorker, WorkerLog] = {}
        self._archive = LogArchive(MAX_LOG_ITEMS)
        self._moves: deque[Move] = deque(maxlen=MAX_CLIENT_SPANS)
        self._move_count = 0
        self._before = self._last_ids()  # the profile holds the ops after these, by executor
        self._through: dict[int, int] = {}

    def _last_ids(self) -> dict[int, int]:
        return {executor.index: executor.sequencer.last_id for executor in self.context.executors.all}

    def start(self, patience: float | None) -> None:
        """Have every task record. Calling this again takes in those that have joined since."""
        context, services = self.context, self.context.executors.services
        services.archive = self._archive
        if self._on_transfer not in services.on_transfer:
            services.on_transfer.append(self._on_transfer)
        for executor in self.context.executors.all:
            executor.close_fast_paths()  # since an open signature does not say what shapes an op has
        joined = [WorkerLog(worker) for worker in context.roster.workers if worker not in self._logs]
        for log in joined:
            self._logs[log.worker] = log
            log.start()
        _together(functools.partial(log.begin, patience) for log in joined)

    def mark_end(self) -> None:
        """Leave out the ops that are issued from now on."""
        self._through = self._last_ids()

    def finish(self, patience: float | None) -> None:
        """Fetch the workers' events, and stop recording whatever happens."""
        context = self.context
        try:
            _together(functools.partial(log.collect, patience) for log in self._logs.values())
            for executor in context.executors.all:
                with executor.sequencer.lock:
                    for epoch in executor.epochs.values():
                        self._archive.add(epoch.worker, epoch.queue.id, epoch.log[:])
        finally:
            self.abandon()

    def abandon(self) -> None:
        services = self.context.executors.services
        if services.archive is self._archive:
            services.archive = None
        if self._on_transfer in services.on_transfer:
            services.on_transfer.remove(self._on_transfer)
        for log in self._logs.values():
            log.stop()

    def _on_transfer(self, name: str, handle: Handle, began: float) -> None:
        assert isinstance(handle, RemoteHandle)
        epoch, spec, now = handle.epoch, handle.spec, time.perf_counter()
        task = epoch.worker.task
        span = Span(
            Kind.TRANSFER, name, task, f"{task} {name}s", began, now, current_site(), (spec.shape,), spec.nbytes or 0
        )
        self._moves.append(Move(span, epoch.worker, epoch.queue.id, handle.id))
        self._move_count += 1

    def notes(self) -> Iterator[str]:
        """What is missing, and why."""
        for log in self._logs.values():
            if log.gap is not None:
                yield f"Events of {log.worker.task} are missing: {log.gap}."
            if log.dropped:
                yield f"The first {log.dropped:,} events of {log.worker.task} were dropped; profile a shorter stretch."
        if self._move_count > MAX_CLIENT_SPANS:
            yield f"The first {self._move_count - MAX_CLIENT_SPANS:,} uploads and downloads were dropped."

    def spans(self) -> list[Span]:
        timeline = Timeline(sites_by_queue(self._archive), self._before, self._through)
        return timeline.spans(self._logs.values(), list(self._moves))


def _together(jobs: Iterable[Callable[[], None]]) -> None:
    def run(job: Callable[[], None]) -> None:
        with unprofiled():
            job()

    for promise in [in_background(functools.partial(run, job)) for job in jobs]:
        promise.result(Deadline(None), _OWN_WAIT)


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """The waits of this thread are an observer's, and not the program's."""
    _own_thread.running = True
    try:
        yield
    finally:
        _own_thread.running = False


def is_own_wait(what: str) -> bool:
    """Whether a wait on this thread was the profiler's, and not the program's."""
    return what == _OWN_WAIT or getattr(_own_thread, "running", False)
