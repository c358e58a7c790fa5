"""Tasks on Ray, with task events off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import ray
from ray.util.joblib import register_ray

from benchmarks.own_code import Incrementer, Tasks, halves, increment, increment_all
from benchmarks.peers.ray_peer import start_nodes


@contextlib.contextmanager
def start() -> Iterator[Tasks]:
    start_nodes(apart=False)
    register_ray()
    remote = ray.remote(enable_task_events=False)
    task, batch = remote(increment), remote(increment_all)
    actors = [remote(Incrementer).remote() for _ in range(2)]
    methods = [actor.increment for actor in actors]

    def in_halves(numbers: range) -> list[int]:
        first, second = ray.get([batch.remote(half) for half in halves(numbers)])
        return first + second

    many = {
        "tasks": lambda numbers: ray.get([task.remote(n) for n in numbers]),
        "actor calls": lambda numbers: ray.get([methods[n % 2].remote(n) for n in numbers]),
    }
    one_by_one = {
        "task": lambda numbers: [ray.get(task.remote(n)) for n in numbers],
        "actor call": lambda numbers: [ray.get(methods[0].remote(n)) for n in numbers],
    }
    yield Tasks(many, {"two tasks": in_halves}, many, one_by_one)
    ray.shutdown()
