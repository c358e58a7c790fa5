"""Ray, with an actor for each worker, called directly or through a compiled graph."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import numpy as np
import ray

from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.peers.shelf import Shelf

_IN_FLIGHT = 10  # the most that a compiled graph allows by default


def start_nodes(apart: bool) -> None:
    """With `apart`, the actors get a node and an object store of their own, which the client reaches over TCP."""
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    # A job's home is its scratch folder.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    node = {"include_dashboard": False, "object_store_memory": 2 << 30}
    client = {"log_to_driver": False, "_node_ip_address": "127.0.0.1"}
    if not apart:
        ray.init(address="local", num_cpus=2, **node, **client)
        return
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head, _ = (cluster.add_node(num_cpus=cores, node_ip_address="127.0.0.1", **node) for cores in (0, 2))
    ray.init(address=cluster.address, **client)
    if ray.get_runtime_context().get_node_id() != head.node_id:
        raise AssertionError("the client joined the actors' node, so it would share memory with them")


class Ray:
    def __init__(self) -> None:
        start_nodes(apart=False)
        actor = ray.remote(Shelf).options(enable_task_events=False)
        self._first, self._second = self._workers = [actor.remote(ZERO, STEP) for _ in range(2)]

    def worker_pids(self) -> list[int]:
        return list(ray.get([worker.pid.remote() for worker in self._workers]))

    def chains(self) -> Forms:
        return {"sum kept in the actor": self._chain_of_calls, "object refs": self._chain_of_references}

    def round_trips(self) -> Forms:
        return {"actor call": lambda count: [ray.get(self._first.one_sum.remote()) for _ in range(count)]}

    def upload(self, array: Array) -> None:
        ray.get(self._first.hold.remote(ray.put(array)))

    def plus_one(self, handle: None, worker: int) -> None:
        ray.get(self._workers[worker].hold_plus_one.remote())

    def across(self, handle: None) -> None:
        ray.get(self._second.hold.remote(self._first.held.remote()))

    def download(self, handle: None) -> Array:
        array: Array = ray.get(self._second.held.remote())
        return array

    def close(self) -> None:
        ray.shutdown()

    def _chain_of_calls(self, count: int) -> Any:
        self._first.reset.remote()
        advance = self._first.advance
        for _ in range(count):
            advance.remote()
        return ray.get(self._first.held.remote())

    def _chain_of_references(self, count: int) -> Any:
        x, plus_step = ZERO, self._first.plus_step
        for _ in range(count):
            x = plus_step.remote(x)
        return ray.get(x)


class _GraphShelf(Shelf):
    def call(self, method: bytes) -> Any:
        """A graph's channels carry bytes without pickling them, which they would do even to None."""
        result = getattr(self, method.decode())()
        return b"" if result is None else result


class CompiledGraph:
    """A graph of one call on the first actor, so that each `execute` is one add. Small ops only."""

    def __init__(self, apart: bool = False) -> None:
        from ray.dag import InputNode

        start_nodes(apart)
        actor = ray.remote(_GraphShelf).options(num_cpus=1, enable_task_events=False)
        self._workers = [actor.remote(ZERO, STEP) for _ in range(2)]
        self._pids = list(ray.get([worker.pid.remote() for worker in self._workers]))
        with InputNode() as method:
            call = self._workers[0].call.bind(method)
        self._graph = call.experimental_compile(_max_inflight_executions=_IN_FLIGHT)

    def worker_pids(self) -> list[int]:
        return self._pids

    def chains(self) -> Forms:
        return {"ten in flight, sliding": self._sliding_chain, "ten in flight, in batches": self._batched_chain}

    def round_trips(self) -> Forms:
        execute = self._graph.execute
        return {
            "execute": lambda count: [execute(b"one_sum").get().copy() for _ in range(count)],  # frees the channel
            "execute, as bytes": lambda count: [
                np.frombuffer(execute(b"one_sum_bytes").get(), STEP.dtype) for _ in range(count)
            ],
        }

    def close(self) -> None:
        self._graph.teardown()
        ray.shutdown()

    def _sliding_chain(self, count: int) -> Any:
        execute = self._graph.execute
        flying = collections.deque([execute(b"reset")])
        for _ in range(count):
            if len(flying) == _IN_FLIGHT:
                flying.popleft().get()
            flying.append(execute(b"advance"))
        for result in flying:
            result.get()
        return execute(b"held").get().copy()

    def _batched_chain(self, count: int) -> Any:
        execute = self._graph.execute
        execute(b"reset").get()
        for done in range(0, count, _IN_FLIGHT):
            for result in [execute(b"advance") for _ in range(min(_IN_FLIGHT, count - done))]:
                result.get()
        return execute(b"held").get().copy()


start = Ray
start_compiled = CompiledGraph


def start_compiled_tcp() -> CompiledGraph:
    return CompiledGraph(apart=True)
