"""Putting a worker's census of its memory together with the lines that made the tensors."""

from __future__ import annotations

import gc
import linecache
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat, starmap, tee
from operator import attrgetter
from types import CodeType
from typing import Any, TypeAlias

from farside.core.call_site import format_site
from farside.core.units import format_bytes
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.queue import Queue
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.execution.row import Row
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import keeping_pb2 as kp

Sites: TypeAlias = dict[tuple[Queue, int], tuple[CodeType, int]]  # by queue and tensor

_FIELDS = attrgetter("epoch", "epochs", "id", "code", "at")
_LONGEST_SOURCE = 60


@dataclass(frozen=True)
class Holding:
    """Memory on one worker that has one reason to be there."""

    worker: str
    kind: str  # "tensor", "variable", "kept copy", "published", "other clients" or "in transit"
    where: str  # "file:line", or the name that it is published under; empty if it has neither
    count: int  # of buffers
    nbytes: int

    @property
    def source(self) -> str:
        """The text of the line."""
        file, _, line = self.where.rpartition(":")
        text = linecache.getline(file, int(line)).strip() if file and self.kind != "published" else ""
        return text if len(text) <= _LONGEST_SOURCE else text[: _LONGEST_SOURCE - 3] + "..."


def known_sites(epochs: Iterable[Epoch]) -> Sites:
    """Where the tensors that are alive were made, and those that the worker may not have freed yet."""
    sites: Sites = {}
    for epoch in epochs:
        for op_id, definition, code, offset in epoch.notable_ops():
            ids = range(op_id - len(definition.outputs) + 1, op_id + 1)
            sites.update({(epoch.queue, tensor): (code, offset) for tensor in ids})
    for own, several, tensor, code, offset in list(_live_handles()):
        sites.update({(epoch.queue, tensor): (code, offset) for epoch in several or (own,)})
    return sites


def _live_handles() -> Iterator[Any]:
    """To be used up in one C call, since a write on another thread that found its handle held would make a copy."""
    kinds = (RemoteHandle, *Row.__subclasses__())
    found: Any = chain.from_iterable(starmap(gc.get_referrers, [kinds]))
    tests: Any = ((isinstance, kinds), (hasattr, "at"))
    for test, argument in tests:
        items, tested = tee(found)
        found = compress(items, map(test, tested, repeat(argument)))
    return map(_FIELDS, found)


def holdings(worker: RemoteWorker, encoded: bytes, epochs: Iterable[Epoch], sites: Sites) -> list[Holding]:
    """Largest first."""
    census = kp.Census.FromString(encoded)
    queues = {epoch.queue.id: epoch.queue for epoch in epochs if epoch.queue.session is worker.session}
    for twin in census.twins:  # A copy within the worker takes no memory beside its source.
        first = queues.get(census.queues[twin.of])
        if first is not None and census.tensors[twin.of] in first.kept:
            census.queues[twin.of], census.tensors[twin.of] = twin.queue, twin.tensor
    counts: Counter[Any] = Counter()
    sizes: Counter[Any] = Counter()
    places: dict[Any, str] = {None: ""}
    for number, tensor, size, variable in zip(
        census.queues, census.tensors, census.sizes, census.variables, strict=True
    ):
        queue: Any = queues.get(number)
        if (site := sites.get((queue, tensor))) not in places:
            places[site] = format_site(*site)  # type: ignore[misc]
        key = "variable" if variable else "kept copy" if queue and tensor in queue.kept else "tensor", places[site]
        counts[key] += 1
        sizes[key] += size
    shares = {("published", name): share for name, share in census.published.items()}
    for key, share in {**shares, ("tensor", ""): census.unlisted, ("other clients", ""): census.others}.items():
        counts[key] += share.count
        sizes[key] += share.nbytes
    sizes["in transit", ""] = census.in_transit
    rows = [Holding(worker.task, x[0], x[1], counts[x], size) for x, size in sizes.items() if size or x in shares]
    return sorted(rows, key=lambda row: (-row.nbytes, row.kind, row.where))


def largest(rows: list[Holding]) -> str:
    """For the end of an error's message."""

    def describe(row: Holding) -> str:
        if row.kind == "published":
            return f"published as {row.where!r}"
        line = f"{row.where}: {row.source}" if row.source else row.where
        return f"made at {line}" if row.kind == "tensor" and line else f"{row.kind}, {line}" if line else row.kind

    named = [f"{format_bytes(row.nbytes)} ({describe(row)})" for row in rows[:3]]
    return f". It holds {', '.join(named)}; context.memory() lists all" if named else ""
