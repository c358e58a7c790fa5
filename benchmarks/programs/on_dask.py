"""The programs on dask.array, with two single-threaded worker processes. It has no sort."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import distributed
import numpy as np

from benchmarks import programs
from benchmarks.job import Figure, Job
from benchmarks.peers import Array
from benchmarks.peers.dask_peer import await_release, tuned
from benchmarks.programs import Forms, Problem, blocks
from benchmarks.tools.timing import timed


def measure(job: Job, problem: Problem) -> Figure:
    with tuned({"distributed.scheduler.work-stealing": False}) as client:  # blocks stay where they were put
        forms = globals()[problem.program.__name__](*problem.arrays, *problem.counts)
        inputs = set(client.cluster.scheduler.tasks)

        def afresh(form: Callable[[], Any]) -> tuple[float, Any]:
            await_release(inputs)
            return timed(form)

        return programs.measure(job, problem, forms, np.asarray, afresh)


def _halves(array: Array) -> list[Any]:
    """Futures of the two halves of the rows, one on each worker. A copy is aligned, unlike a message's buffer."""
    client, halves = distributed.get_client(), []
    for half, worker in zip(np.array_split(array, 2), sorted(client.nthreads()), strict=True):
        (sent,) = client.scatter([half], workers=[worker], direct=True, hash=False)
        halves.append(client.submit(np.copy, sent, workers=[worker]))
    distributed.wait(halves)
    return halves


def _spread(array: Array, rows: int | None = None) -> Any:
    """A persisted array with half of its rows on each worker, in one chunk or in chunks of so many rows."""
    halves = zip(_halves(array), np.array_split(array, 2), strict=True)
    parts = [da.from_delayed(future, half.shape, half.dtype) for future, half in halves]
    return computed(da.concatenate([part.rechunk({0: rows or -1}) for part in parts]))


def computed(array: Any) -> Any:
    array = array.persist()
    distributed.wait(array)
    return array


class _Holder:
    """An actor that keeps a worker's half of the data. Calls go straight to it, past the scheduler."""

    def __init__(self, *half: Array) -> None:
        self._half = half

    def apply(self, function: Callable[..., Any], value: Array) -> Any:
        return function(*self._half, value)


class _Actors:
    """Arrays whose halves are held by an actor on each worker."""

    def __init__(self, *arrays: Array) -> None:
        client = distributed.get_client()
        placed = zip(sorted(client.nthreads()), *map(_halves, arrays), strict=True)
        self._actors = [client.submit(_Holder, *half, actor=True, workers=[at]).result() for at, *half in placed]

    def apply(self, function: Callable[..., Array], value: Array) -> list[Array]:
        calls = [actor.apply(function, value) for actor in self._actors]
        return [call.result() for call in calls]

    def __matmul__(self, vector: Array) -> Array:
        return np.concat(self.apply(operator.matmul, vector))


def black_scholes(*arrays: Array) -> Forms:
    """Fastest: `map_blocks` on one chunk for each worker, which it goes through in strips."""
    halves, chunks = [_spread(array) for array in arrays], [_spread(array, 250_000) for array in arrays]

    def in_strips(rows: int) -> Any:
        return computed(da.map_blocks(partial(blocks.black_scholes, np, rows), *halves, dtype=np.float64))

    return {
        "fused array ops": lambda: computed(programs.black_scholes(da, *chunks)),
        **{f"map_blocks, strips of {rows:,}": partial(in_strips, rows) for rows in (16_384, 65_536)},
    }


def jacobi(grid: Array, steps: int) -> Forms:
    """Fastest: one `map_overlap` that is deep enough for all the sweeps, in place and in strips."""
    halves = _spread(grid)

    def overlapped(depth: int, rows: int) -> Any:
        u = halves
        for _ in range(steps // depth):
            u = u.map_overlap(partial(blocks.sweeps, np, rows, depth), {0: depth}, "none", meta=grid[:0, :0])
        return computed(u)

    return {
        "map_overlap for each sweep": partial(overlapped, 1, 16),
        **{f"one deep map_overlap, strips of {rows}": partial(overlapped, steps, rows) for rows in (100, 200)},
    }


def conjugate_gradients(a: Array, b: Array, steps: int) -> Forms:
    """Actors for the products, and the vectors on the client. Delayed tasks are slower, and array ops far slower."""
    return {"actors": partial(programs.conjugate_gradients, np, _Actors(a), b, steps)}


def logistic(x: Array, y: Array, steps: int) -> Forms:
    """Actors that take both products of a strip while it is cached. Delayed tasks and array ops are slower."""
    actors = _Actors(x, y)

    def in_strips(rows: int) -> Array:
        w = np.zeros(x.shape[1])
        for _ in range(steps):
            w = w - programs.LEARNING_RATE / len(x) * sum(actors.apply(partial(blocks.logistic_gradient, np, rows), w))
        return w

    return {f"actors, strips of {rows:,}": partial(in_strips, rows) for rows in (2048, 8192)}


def k_means(x: Array, centres: Array, steps: int) -> Forms:
    """Actors that label and add up their points in strips. Delayed tasks are a little slower."""
    actors = _Actors(x)

    def in_strips(rows: int) -> Array:
        found = centres
        for _ in range(steps):
            totals = np.add(*actors.apply(partial(blocks.cluster_totals, np, rows), found))
            found = totals[:, :-1] / totals[:, -1:]
        return found

    return {f"actors, strips of {rows:,}": partial(in_strips, rows) for rows in (1024, 4096)}


def singular_values(x: Array) -> Forms:
    """Fastest: `map_blocks` of a QR in strips, which unlike `tsqr` forms no Q."""
    halves, chunks, width = _spread(x), _spread(x, 10_000), x.shape[1]

    def in_strips(rows: int) -> Any:
        triangles = halves.map_blocks(partial(blocks.triangle, np, rows), chunks=(width, width), meta=x[:0, :0])
        return np.linalg.svdvals(triangles.compute())

    return {
        "tsqr": lambda: da.linalg.tsqr(chunks, compute_svd=True)[1].compute(),
        **{f"map_blocks, strips of {rows:,}": partial(in_strips, rows) for rows in (1024, 2048)},
    }


def small_ops(x: Array, step: Array, steps: int) -> Forms:
    """One chunk, persisted now and then, since an op costs more as the graph grows. Each add is an op."""
    first, addend = (computed(da.from_array(array)) for array in (x, step))

    def in_batches(adds: int) -> Any:
        total = first
        for start in range(0, steps, adds):
            total = programs.small_ops(da, total, addend, min(adds, steps - start)).persist()
        return computed(total)

    return {"persisted every 50 adds": partial(in_batches, 50)}
