"""Joining what the workers recorded and what the client knows into spans."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from farside.core.wire.protocol import split_queue_id
from farside.insight.sites import SitesByQueue
from farside.insight.spans import Kind, Span
from farside.insight.worker_log import WorkerLog
from farside.ops.state import RECEIVE, TO_DEVICE
from farside.runtime import RemoteWorker
from farside_protos import insight_pb2 as pb


class Move(NamedTuple):
    """An upload or a download, as the client timed it."""

    span: Span
    worker: RemoteWorker
    queue: int
    tensor: int


class Timeline:
    """Of each executor's ops it holds those with ids above `before` and up to `through`."""

    def __init__(self, sites: SitesByQueue, before: Mapping[int, int], through: Mapping[int, int]) -> None:
        self._sites, self._before, self._through = sites, before, through
        self._ends: dict[tuple[RemoteWorker, int], list[tuple[int, float]]] = defaultdict(list)  # by queue: op id, end

    def spans(self, logs: Iterable[WorkerLog], moves: Iterable[Move]) -> list[Span]:
        spans: list[Span] = []
        for log in logs:
            sends: list[Span] = []
            for form, events in log.events():
                if form.kind == "send":
                    sends += self._of_form(log.worker, form, events)
                else:
                    spans += self._of_form(log.worker, form, events)
                    self._ends[log.worker, form.queue] += [(op_id, end) for op_id, _, end in events]
            spans += _unparcel(sends)
        for ends in self._ends.values():
            ends.sort()
        return [*spans, *map(self._of_move, moves)]

    def _of_form(
        self, worker: RemoteWorker, form: pb.EventPage.Form, events: list[tuple[int, float, float]]
    ) -> Iterator[Span]:
        executor, index = split_queue_id(form.queue)
        after, through = self._before.get(executor, 0), self._through.get(executor, 0)
        shapes = tuple(tuple(None if size < 0 else size for size in spec.shape) for spec in form.shapes)
        kind, name, nbytes, failed = Kind.TRANSFER, form.name, form.nbytes, form.kind == "failed"
        if form.kind == "send":  # its name is the receiver, whose queue and op id it has
            name, track, issued = f"send to {name}", f"{worker.task} sends", self._sites[name, form.queue]
        else:
            device = worker.welcome.devices[index]
            track, issued = f"{worker.task}/device:{device.kind}:{device.index}", self._sites[worker.task, form.queue]
            if name == TO_DEVICE.name and nbytes:  # its input rode in its instruction
                name = "upload"
            elif name != RECEIVE.name:
                kind = Kind.OP
        group = f"{executor}.{form.group}" if form.group else ""
        for op_id, start, end in events:
            if after < op_id <= through:
                site, outputs = issued.get(op_id, (None, ()))
                if kind is Kind.TRANSFER:
                    yield Span(kind, name, worker.task, track, start, end, site, shapes or outputs, nbytes, failed)
                else:
                    yield Span(kind, name, worker.task, track, start, end, site, shapes, 0, failed, outputs, group)

    def _of_move(self, move: Move) -> Span:
        """A download starts when its tensor has been computed, which may be long after it was asked for."""
        span, worker, queue, tensor = move
        if span.name == "download" and tensor > self._before.get(split_queue_id(queue)[0], 0):
            ran = self._ends[worker, queue]
            if (maker := bisect.bisect_left(ran, (tensor,))) < len(ran):
                return span._replace(start=min(max(span.start, ran[maker][1]), span.end))
        return span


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
