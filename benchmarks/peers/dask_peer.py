"""Dask distributed, with one thread to a worker."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import time
from collections.abc import Iterator
from typing import Any

import dask
import distributed

from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.peers.shelf import Shelf

UNQUEUED = {"distributed.scheduler.worker-saturation": "inf"}  # a worker need not wait to be given its next task


def _same(value: Any) -> Any:
    return value


class Dask:
    def __init__(self) -> None:
        self._cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            memory_limit=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
        self._client = distributed.Client(self._cluster, direct_to_workers=True)
        self._workers = sorted(self._client.nthreads())

    def worker_pids(self) -> list[int]:
        return list(self._client.run(os.getpid).values())

    def chains(self) -> Forms:
        return {"sum kept in an actor": self._chain_of_calls, "futures": self._chain_of_futures}

    def round_trips(self) -> Forms:
        return {
            "actor call": lambda count: [self._actor.one_sum().result() for _ in range(count)],
            "futures": lambda count: [self._submit(0, operator.add, *self._operands).result() for _ in range(count)],
        }

    def upload(self, array: Array) -> Any:
        return self._client.scatter([array], workers=self._workers[:1], direct=True, hash=False)[0]

    def plus_one(self, handle: Any, worker: int) -> Any:
        return _ready(self._submit(worker, operator.add, handle, 1))

    def across(self, handle: Any) -> Any:
        return _ready(self._submit(1, _same, handle))

    def download(self, handle: Any) -> Array:
        array: Array = self._client.gather(handle, direct=True)
        return array

    def close(self) -> None:
        self._client.close()
        self._cluster.close()

    @functools.cached_property
    def _actor(self) -> Any:
        """Calls to an actor go straight to its worker, past the scheduler."""
        return self._submit(0, Shelf, ZERO, STEP, actor=True).result()

    @functools.cached_property
    def _operands(self) -> tuple[Any, Any]:
        return self.upload(ZERO), self.upload(STEP)

    def _submit(self, worker: int, *call: Any, **options: Any) -> Any:
        return self._client.submit(*call, workers=[self._workers[worker]], pure=False, **options)

    def _chain_of_calls(self, count: int) -> Any:
        self._actor.reset().result()
        for call in [self._actor.advance() for _ in range(count)]:
            call.result()
        return self._actor.held().result()

    def _chain_of_futures(self, count: int) -> Any:
        x, step = self._operands
        for _ in range(count):
            x = self._submit(0, operator.add, x, step)
        return x.result()


def _ready(future: Any) -> Any:
    distributed.wait(future)
    return future


start = Dask


@contextlib.contextmanager
def tuned(settings: dict[str, Any]) -> Iterator[distributed.Client]:
    """A client of two workers that keep freed memory and run no profiler."""
    from benchmarks.programs import PEER_ENVIRONMENT  # the workload `start` would time this import

    always = {"distributed.nanny.pre-spawn-environ": PEER_ENVIRONMENT, "distributed.worker.profile.enabled": False}
    with dask.config.set(always | settings), contextlib.closing(Dask()):
        yield distributed.get_client()


def await_release(kept: set[Any]) -> None:
    """Wait until only these keys are left. Dask would reuse an equal graph's results, if it still had them."""
    gc.collect()
    while not kept.issuperset(list(distributed.get_client().cluster.scheduler.tasks)):
        time.sleep(0.01)
