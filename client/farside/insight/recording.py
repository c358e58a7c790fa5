"""A profile's record of one context. Workers know when ops ran, and the client which lines issued them."""

from __future__ import annotations

import bisect
import functools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

from farside.core.protocol import split_queue_id
from farside.insight.spans import Kind, Shapes, Span
from farside.insight.worker_log import WorkerLog
from farside.ops.state import RECEIVE, TO_DEVICE
from farside.runtime.call_site import current_site, format_site
from farside.runtime.cluster import Cluster
from farside.runtime.lane import Lane
from farside.runtime.link import Link
from farside.runtime.queue import Plan
from farside.runtime.remote_handle import RemoteHandle
from farside.runtime.waiting import Deadline, in_background

_OWN_WAIT = "the profile"
_errand = threading.local()  # has `running` on the threads that talk to workers for a profile
MAX_CLIENT_SPANS = 200_000
_MAX_LOG_ITEMS = 4 * 400_000  # for one worker, at four to an op: twice the ops whose events it keeps


class _Sites:
    """The latest pieces of the lanes' logs, as they were cut off. They are sorted out only at the end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pieces: dict[Link, deque[tuple[int, list[Any]]]] = defaultdict(deque)
        self._sizes: dict[Link, int] = defaultdict(int)

    def add(self, lane: Lane, entries: list[Any]) -> None:
        if entries:
            with self._lock:
                pieces = self._pieces[lane.link]
                pieces.append((lane.queue.id, entries))
                self._sizes[lane.link] += len(entries)
                while self._sizes[lane.link] > _MAX_LOG_ITEMS:
                    self._sizes[lane.link] -= len(pieces.popleft()[1])

    def by_queue(self) -> dict[tuple[str, int], dict[int, tuple[str | None, Shapes]]]:
        """For each task and queue, the line that issued each op id and the shapes of its outputs."""
        sites: dict[tuple[str, int], dict[int, tuple[str | None, Shapes]]] = defaultdict(dict)
        known: dict[tuple[int, ...], tuple[str, Shapes]] = {}  # by id: equal code objects can be from different files

        def describe(plan: Plan, code: CodeType, offset: int) -> tuple[str, Shapes]:
            key = (id(plan), id(code), offset)
            if key not in known:
                known[key] = format_site(code, offset), tuple(spec.shape for spec in plan.outputs)
            return known[key]

        with self._lock:
            for link, pieces in self._pieces.items():
                for queue, log in pieces:
                    issued = map(describe, log[1::4], log[2::4], log[3::4])
                    sites[link.task, queue].update(zip(log[::4], issued, strict=True))
        return sites


class Recording:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._logs: dict[Link, WorkerLog] = {}
        self._sites = _Sites()
        self._moves: deque[tuple[Span, Link, int, int]] = deque(maxlen=MAX_CLIENT_SPANS)  # with its queue and tensor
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
        self._moves.append((span, lane.link, lane.queue.id, handle.id))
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
        sites = self._sites.by_queue()
        spans: list[Span] = []
        ends: dict[tuple[Link, int], list[tuple[int, float]]] = defaultdict(
            list
        )  # each queue's op ids, with their ends
        for link, log in self._logs.items():
            sends: list[Span] = []
            for form, events in log.events():
                executor, index = split_queue_id(form.queue)
                after, through = self._before.get(executor, 0), self._through.get(executor, 0)
                shapes = tuple(tuple(None if size < 0 else size for size in spec.shape) for spec in form.shapes)
                kind, name, nbytes, failed = Kind.TRANSFER, form.name, form.nbytes, form.kind == "failed"
                if form.kind == "send":
                    name, track = f"send to {name}", f"{link.task} sends"
                else:
                    device = link.welcome.devices[index]
                    track = f"{link.task}/device:{device.kind}:{device.index}"
                    ends[link, form.queue] += [(op_id, end) for op_id, _, end in events]
                    if name == TO_DEVICE.name and nbytes:  # its input rode in its instruction
                        name = "upload"
                    elif name != RECEIVE.name:
                        kind = Kind.OP
                issued = sites[form.name if form.kind == "send" else link.task, form.queue]
                for op_id, start, end in events:
                    if after < op_id <= through:
                        site, outputs = issued.get(op_id, (None, ()))
                        if kind is Kind.TRANSFER:
                            span = Span(
                                kind, name, link.task, track, start, end, site, shapes or outputs, nbytes, failed
                            )
                        else:
                            span = Span(kind, name, link.task, track, start, end, site, shapes, 0, failed, outputs)
                        (sends if form.kind == "send" else spans).append(span)
            spans += _unparcel(sends)
        for queue_ends in ends.values():
            queue_ends.sort()
        for span, link, queue, tensor in list(self._moves):
            if span.name == "download" and tensor > self._before.get(split_queue_id(queue)[0], 0):
                # It starts when the tensor has been computed, which may be long after it was asked for.
                ran = ends[link, queue]
                if (maker := bisect.bisect_left(ran, (tensor,))) < len(ran):
                    span = span._replace(start=min(max(span.start, ran[maker][1]), span.end))
            spans.append(span)
        return spans


def _unparcel(sends: list[Span]) -> Iterator[Span]:
    """Small tensors travel together, and start at the same moment. Give each an equal share of their time."""
    parcels: dict[tuple[str, float], list[Span]] = defaultdict(list)
    for span in sends:
        parcels[span.name, span.start].append(span)
    for (_, start), parcel in parcels.items():
        parcel.sort(key=lambda span: span.end)
        share = (parcel[0].end - start) / len(parcel)
        for place, span in enumerate(parcel):
            yield span._replace(start=start + place * share, end=start + (place + 1) * share)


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
