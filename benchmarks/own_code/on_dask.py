"""Tasks on Dask distributed. Every task has a new key, so that no result is reused."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator

import distributed

from benchmarks.own_code import Incrementer, Tasks, halves, increment, increment_all
from benchmarks.peers.dask_peer import UNQUEUED, await_release, tuned


@contextlib.contextmanager
def start() -> Iterator[Tasks]:
    with tuned(UNQUEUED) as client:
        actors = [client.submit(Incrementer, workers=[w], actor=True, pure=False).result() for w in client.nthreads()]

        def submit(number: int) -> distributed.Future:
            return client.submit(increment, number, pure=False)

        def graph(numbers: range) -> list[int]:
            name = f"increment-{uuid.uuid4().hex}"
            tasks = {(name, n): (increment, n) for n in numbers}
            return client.get(tasks, list(tasks))

        def on_actors(numbers: range) -> list[int]:
            return [call.result() for call in [actors[n % 2].increment(n) for n in numbers]]

        def in_halves(numbers: range) -> list[int]:
            first, second = client.gather(client.map(increment_all, halves(numbers), pure=False))
            return first + second

        yield Tasks(
            mapped={
                "client.map": lambda numbers: client.gather(client.map(increment, numbers, pure=False)),
                "client.map with batch_size": lambda numbers: client.gather(
                    client.map(increment, numbers, pure=False, batch_size=500)
                ),
                "one graph": graph,
                "actor calls": on_actors,
            },
            batched={"two tasks": in_halves},
            submitted={
                "client.submit": lambda numbers: client.gather(list(map(submit, numbers))),
                "actor calls": on_actors,
            },
            one_by_one={
                "client.submit": lambda numbers: [submit(n).result() for n in numbers],
                "actor call": lambda numbers: [actors[0].increment(n).result() for n in numbers],
            },
            settle=lambda: await_release({actor.key for actor in actors}),
        )
