"""Ray, with an actor for each worker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import ray

from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.peers.shelf import Shelf


class Ray:
    def __init__(self) -> None:
        # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
        # A job's home is its scratch folder.
        (Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        ray.init(
            address="local",
            num_cpus=2,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=2 << 30,
            _node_ip_address="127.0.0.1",
        )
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


start = Ray
