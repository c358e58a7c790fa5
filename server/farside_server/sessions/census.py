"""Whose the memory of a worker is."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

from farside.ops.environment import Resource, buffer_of
from farside_protos import keeping_pb2 as kp
from farside_server.execution.leftovers import Leftover
from farside_server.execution.queue import Queue


def take_census(
    own: Iterable[Queue], others: Iterable[Queue], published: Iterable[tuple[str, Any]], total: int, most: int
) -> kp.Census:
    """`total` is all the bytes that are alive, and the client's `most` largest values are listed one by one."""
    census, seen = kp.Census(), set()

    def claim(buffer: int, nbytes: int) -> int:
        nonlocal total
        if buffer in seen:
            return 0
        seen.add(buffer)
        total -= nbytes
        return nbytes

    def add(share: kp.Census.Share, nbytes: int) -> None:
        share.count += bool(nbytes)
        share.nbytes += nbytes

    for name, value in published:
        add(census.published[name], claim(*_buffer(value)[1:]))
    held = sorted(_stored(own), key=lambda entry: (not entry[2], entry[1]))
    sizes = [(claim(buffer, size), queue, tensor, variable, buffer) for queue, tensor, variable, buffer, size in held]
    largest = heapq.nlargest(most, [entry for entry in sizes if entry[0]])
    if largest:
        census.sizes[:], census.queues[:], census.tensors[:], census.variables[:], _ = zip(*largest, strict=True)
    places = {entry[4]: place for place, entry in enumerate(largest)}
    listed = {(entry[1], entry[4]) for entry in largest}
    for queue, tensor, _, buffer, _ in held:
        if buffer in places and (queue, buffer) not in listed and len(census.twins) < most:
            listed.add((queue, buffer))
            census.twins.add(of=places[buffer], queue=queue, tensor=tensor)
    census.unlisted.count = sum(bool(entry[0]) for entry in sizes) - len(largest)
    census.unlisted.nbytes = sum(entry[0] for entry in sizes) - sum(census.sizes)
    for *_, buffer, nbytes in _stored(others):
        add(census.others, claim(buffer, nbytes))
    census.in_transit = max(0, total)
    return census


def _stored(queues: Iterable[Queue]) -> Iterator[tuple[int, int, bool, int, int]]:
    """It holds each value only for a moment, since a write that met another reference would have to make a copy."""
    for queue in queues:
        for tensor in list(queue.store):
            yield queue.id, tensor, *_buffer(queue.store.get(tensor))


def _buffer(value: Any) -> tuple[bool, int, int]:
    """Whether a value is a variable, and the id and size of its buffer."""
    buffer = buffer_of(value)
    return isinstance(value, Resource) and type(value) is not Leftover, id(buffer), int(getattr(buffer, "nbytes", 0))
