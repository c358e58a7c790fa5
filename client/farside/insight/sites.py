"""Which line issued each op of a profile, kept from the logs that the epochs drop as their ops finish."""

from __future__ import annotations

from collections import defaultdict
from types import CodeType
from typing import TypeAlias

from farside.core.call_site import format_site
from farside.insight.spans import Shapes
from farside.runtime import Definition, LogArchive

# For each task and queue, the line that issued each op id and the shapes of its outputs.
SitesByQueue: TypeAlias = dict[tuple[str, int], dict[int, tuple[str | None, Shapes]]]

MAX_LOG_ITEMS = 4 * 400_000  # for one worker, at four to an op: twice the ops whose events it keeps


def sites_by_queue(archive: LogArchive) -> SitesByQueue:
    sites: SitesByQueue = defaultdict(dict)
    known: dict[tuple[int, ...], tuple[str, Shapes]] = {}  # by id: equal code objects can be from different files

    def describe(definition: Definition, code: CodeType, offset: int) -> tuple[str, Shapes]:
        key = (id(definition), id(code), offset)
        if key not in known:
            known[key] = format_site(code, offset), tuple(spec.shape for spec in definition.outputs)
        return known[key]

    for worker, queue, log in archive.pieces():
        issued = map(describe, log[1::4], log[2::4], log[3::4])
        sites[worker.task, queue].update(zip(log[::4], issued, strict=True))
    return sites
