"""The bytes that each line moves. A worker knows what it sent for which op, and the client which line issued that."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections import OrderedDict
from operator import attrgetter
from typing import Any

from farside.core.call_site import current_site
from farside.core.errors import FarsideError
from farside.core.waiting import Deadline
from farside.core.wire.protocol import split_queue_id
from farside.insight.dashboard.feed import Watch
from farside.insight.dashboard.names import site_of
from farside.insight.dashboard.records import Tally
from farside.runtime import ContextState, Handle, RemoteWorker, ask_insight, tell_insight
from farside_protos.insight_pb2 import InsightRequest

_MAX_OPS = 100_000
_ANSWER_SECONDS = 5.0


class Movement:
    def __init__(self, context: ContextState) -> None:
        self.bytes: Tally[tuple[str, str]] = Tally()  # by site and route
        self._context = context
        self._lock = threading.Lock()  # guards the next two, whose keys are an executor and an op id
        self._sites: OrderedDict[tuple[int, int], str] = OrderedDict()  # of the latest ops with peers that settled
        self._early: OrderedDict[tuple[int, int], int] = OrderedDict()  # bytes sent to ops that have not
        self._asked: dict[RemoteWorker, list[tuple[bytes, int]]] = {}  # its session and sum at the last two questions
        self._watching = False

    def start(self, watch: Watch) -> None:
        services = self._context.executors.services
        services.on_transfer.append(self._on_transfer)
        watch.at_end(functools.partial(services.on_transfer.remove, self._on_transfer))
        services.on_settled.append(self._on_settled)
        watch.at_end(functools.partial(services.on_settled.remove, self._on_settled))
        self._watching = True
        watch.at_end(self._stop)
        for worker in self._context.roster.workers:
            tell_insight(worker, InsightRequest.SENDS)

    def _stop(self) -> None:
        self._watching = False
        for worker in self._context.roster.workers:
            tell_insight(worker, InsightRequest.STOP_SENDS)
        with self._lock:
            for table in (self._sites, self._early, self._asked):
                table.clear()

    def collect(self, worker: RemoteWorker, sent: int) -> None:
        """Ask a worker for its sends, if `sent`, the sum of all its clients' sends, has changed.

        It is asked twice for each change, since it adds a send to the sum just before it notes it.
        """
        mark, asked = (worker.session.id, sent), self._asked.get(worker, [])
        if not self._watching or asked == [mark, mark]:
            return
        self._asked[worker] = [*asked[-1:], mark]
        with contextlib.suppress(FarsideError):  # It is down, or of the first release.
            sends = ask_insight(worker, InsightRequest.SENDS, Deadline(_ANSWER_SECONDS)).sends
            for queue, op_id, nbytes in zip(sends.queue, sends.op_id, sends.nbytes, strict=False):
                key = (split_queue_id(queue)[0], op_id)
                with self._lock:
                    if site := self._sites.get(key):
                        self.bytes.add((site, "between workers"), nbytes)
                    else:
                        _put(self._early, key, self._early.get(key, 0) + nbytes)
        if not self._watching:  # The question may have followed the order to stop.
            tell_insight(worker, InsightRequest.STOP_SENDS)

    def _on_transfer(self, name: str, handle: Handle, began: float) -> None:
        self.bytes.add((current_site(), name), handle.spec.nbytes or 0)

    def _on_settled(self, worker: RemoteWorker, queue: int, log: list[Any]) -> None:
        executor = split_queue_id(queue)[0]
        for start in itertools.compress(itertools.count(0, 4), map(attrgetter("moves"), log[1::4])):
            op_id, definition, code, offset = log[start : start + 4]
            site = site_of(code, offset)
            self.bytes.add((site, "upload"), definition.carried)
            with self._lock:
                _put(self._sites, (executor, op_id), site)
                self.bytes.add((site, "between workers"), self._early.pop((executor, op_id), 0))


def _put(table: OrderedDict[tuple[int, int], Any], key: tuple[int, int], value: object) -> None:
    table[key] = value
    if len(table) > _MAX_OPS:
        table.popitem(last=False)
