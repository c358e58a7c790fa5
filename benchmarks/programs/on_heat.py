"""The programs on Heat. Run as a module, this is one of two MPI ranks, of which the first prints the figure."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any
from unittest import mock

import torch
from mpi4py import MPI

from benchmarks import programs
from benchmarks.job import Job
from benchmarks.peers import Array
from benchmarks.programs import Forms, blocks
from benchmarks.tools.timing import timed

# Heat imports torchvision for its image data sets alone, and PyPI's does not load beside a CPU build of torch.
sys.modules.update(dict.fromkeys(("torchvision", "torchvision.transforms"), mock.MagicMock()))
import heat as ht  # noqa: E402

_WORLD = ht.MPI_WORLD


def _split(array: Array) -> Any:
    return ht.array(array, split=0)


def _like(array: Any, local: torch.Tensor) -> Any:
    return ht.DNDarray(local, array.shape, array.dtype, array.split, array.device, array.comm, balanced=True)


def _summed(local: torch.Tensor) -> torch.Tensor:
    _WORLD.Allreduce(MPI.IN_PLACE, local, MPI.SUM)
    return local


def _stacked(local: torch.Tensor) -> torch.Tensor:
    whole = local.new_empty((_WORLD.size * len(local), *local.shape[1:]))
    _WORLD.Allgather(local.contiguous(), whole)
    return whole


def black_scholes(*arrays: Array) -> Forms:
    """Fastest: torch on each rank's `larray`, in strips."""
    split = [_split(array) for array in arrays]

    def in_strips(rows: int) -> Any:
        return _like(split[0], blocks.black_scholes(torch, rows, *(array.larray for array in split)))

    return {
        "DNDarray ops": lambda: programs.black_scholes(ht, *split),
        **{f"larray, strips of {rows:,}": partial(in_strips, rows) for rows in (16_384, 65_536)},
    }


def jacobi(grid: Array, steps: int) -> Forms:
    """Fastest: one halo that is deep enough for all the sweeps, which run in place and in strips."""
    split = _split(grid)

    def with_halos(depth: int, rows: int) -> Any:
        u = split
        for _ in range(steps // depth):
            u.get_halo(depth)
            first = 0 if u.halo_prev is None else depth
            u = _like(u, blocks.sweeps(torch, rows, depth, u.array_with_halos)[first : first + u.lshape[0]])
        return u

    return {
        "a halo for each sweep": partial(with_halos, 1, 16),
        **{f"one deep halo, strips of {rows}": partial(with_halos, steps, rows) for rows in (100, 200)},
    }


def conjugate_gradients(a: Array, b: Array, steps: int) -> Forms:
    """Fastest: the product on `larray` and an `Allgather`. `linalg.cg` cannot stop after a number of steps."""
    split, vector = _split(a), _split(b)

    class Rows:
        def __matmul__(self, p: torch.Tensor) -> torch.Tensor:
            return _stacked(split.larray @ p)

    return {
        "DNDarray ops": lambda: programs.conjugate_gradients(ht, split, vector, steps),
        "larray and Allgather": lambda: programs.conjugate_gradients(torch, Rows(), torch.from_numpy(b), steps),
    }


def logistic(x: Array, y: Array, steps: int) -> Forms:
    """Fastest: both products of a strip of `larray` while it is in the cache, and an `Allreduce`."""
    points, labels = _split(x), _split(y)

    def in_strips(rows: int) -> Any:
        w = torch.zeros(x.shape[1], dtype=torch.float64)
        for _ in range(steps):
            gradient = _summed(blocks.logistic_gradient(torch, rows, points.larray, labels.larray, w))
            w -= programs.LEARNING_RATE / len(x) * gradient
        return w

    return {
        "DNDarray ops": lambda: programs.logistic(ht, points, labels, steps),
        **{f"larray, strips of {rows:,}": partial(in_strips, rows) for rows in (2048, 8192)},
    }


def k_means(x: Array, centres: Array, steps: int) -> Forms:
    """`index_add_` on strips of `larray`, and an `Allreduce`. `cluster.KMeans` takes about ten times as long."""
    points = _split(x)

    def in_strips(rows: int) -> Any:
        found = torch.from_numpy(centres)
        for _ in range(steps):
            totals = _summed(blocks.cluster_totals(torch, rows, points.larray, found))
            found = totals[:, :-1] / totals[:, -1:]
        return found

    return {f"larray, strips of {rows:,}": partial(in_strips, rows) for rows in (4096, 16_384)}


def singular_values(x: Array) -> Forms:
    """Fastest: a QR of `larray` in strips, and an `Allgather` of the triangles."""
    split = _split(x)

    def in_strips(rows: int) -> Any:
        return torch.linalg.svdvals(_stacked(blocks.triangle(torch, rows, split.larray)))

    return {
        "linalg.svd": lambda: ht.linalg.svd(split, compute_uv=False),
        **{f"larray, strips of {rows:,}": partial(in_strips, rows) for rows in (2048, 8192)},
    }


def sort(x: Array) -> Forms:
    """A sample sort on `larray`. Heat's own `sort` visits every element in a loop of Python, to order the indices."""
    split = _split(x)

    def by_sample() -> Any:
        local = split.larray
        low = local < _stacked(local[:1000]).median()
        kept, leaving = (local[low], local[~low]) if _WORLD.rank == 0 else (local[~low], local[low])
        other = 1 - _WORLD.rank
        mine = local.new_empty(len(kept) + MPI.COMM_WORLD.sendrecv(len(leaving), other, source=other))
        mine[: len(kept)] = kept
        sending = _WORLD.Isend(leaving, other)
        _WORLD.Recv(mine[len(kept) :], other)
        sending.Wait()
        return ht.array(mine.sort().values, is_split=0, copy=False)

    return {"sample sort on larray": by_sample}


def small_ops(x: Array, step: Array, steps: int) -> Forms:
    """Fastest: replicated arrays. Each add is an op of Heat, since a loop on `larray` would be local torch alone."""

    def in_place(total: Any, addend: Any) -> Any:
        total = total.copy()
        for _ in range(steps):
            total += addend
        return total

    layouts = {"split": (_split(x), _split(step)), "replicated": (ht.array(x), ht.array(step))}
    return {
        **{f"x + step, {name}": partial(programs.small_ops, ht, *both, steps) for name, both in layouts.items()},
        **{f"x += step, {name}": partial(in_place, *both) for name, both in layouts.items()},
    }


def _on_both(form: Callable[[], Any]) -> tuple[float, Any]:
    """The slower rank's time, so that both choose the same form."""
    MPI.COMM_WORLD.Barrier()
    seconds, result = timed(form)
    return MPI.COMM_WORLD.allreduce(seconds, MPI.MAX), result


def main(name: str, settings: str) -> None:
    torch.set_default_dtype(torch.float64)  # else Heat rounds Python's scalars to float32
    job = Job(**json.loads(settings))
    problem = programs.pose(name, job)
    with torch.inference_mode():
        forms = globals()[name](*problem.arrays, *problem.counts)
        figure = programs.measure(job, problem, forms, lambda result: result.numpy(), _on_both)
    if _WORLD.rank == 0:
        print(json.dumps(asdict(figure)))


if __name__ == "__main__":
    main(*sys.argv[1:])
