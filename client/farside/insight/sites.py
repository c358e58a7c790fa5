"""Which line issued each op of a profile, kept from the logs that the lanes drop as their ops finish."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from types import CodeType
from typing import Any, TypeAlias

from farside.core.call_site import format_site
from farside.insight.spans import Shapes
from farside.runtime.lane import Lane
from farside.runtime.link import Link
from farside.runtime.queue import Plan

# For each task and queue, the line that issued each op id and the shapes of its outputs.
SitesByQueue: TypeAlias = dict[tuple[str, int], dict[int, tuple[str | None, Shapes]]]

_MAX_LOG_ITEMS = 4 * 400_000  # for one worker, at four to an op: twice the ops whose events it keeps


class Sites:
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

    def by_queue(self) -> SitesByQueue:
        sites: SitesByQueue = defaultdict(dict)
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
