"""The bytes that a mesh's workers send each other for a stencil, a matmul and a sort, against the least possible."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers import Array
from benchmarks.peers.farside_peer import connected
from benchmarks.programs import Problem, jacobi, sort
from benchmarks.tools.timing import expect


def mesh_bytes(job: Job) -> Iterator[Figure]:
    chance, side = np.random.default_rng(job.seed), job.size(1024, 512)
    a, b = chance.random((2, side, side))
    values: Array = chance.random(4 * side * side)
    cases: dict[str, tuple[Problem, Callable[[int], float], str]] = {
        "A Jacobi sweep": (
            Problem(jacobi, (a,), (1,)),
            lambda n: 2 * (n - 1) * (side - 2) * a.itemsize,
            "2(n-1) rows less their ends, one each way at each boundary",
        ),
        "A square matmul": (
            Problem(lambda xp, left, right: left @ right, (a, b)),
            lambda n: (n - 1) * b.nbytes,
            "n-1 times one matrix, if both operands and the result are split by rows and each worker computes its own",
        ),
        "A sort": (
            Problem(sort, (values,)),
            lambda n: (n - 1) / n * values.nbytes,
            "(n-1)/n of the array, the share of random values that belong on another worker",
        ),
    }
    with connected(8) as (context, _):
        for title, (problem, least, formula) in cases.items():
            for count in (2, 4, 8):
                sent = _sent(context, far.Mesh(context.devices()[:count]), problem)
                note = f"{sent:,} bytes against {least(count):,.0f}: {formula}"
                yield Figure(f"{title} on {count} workers: bytes against the least", "x", [sent / least(count)], note)


def _sent(context: far.Context, mesh: far.Mesh, problem: Problem) -> int:
    """By all the workers together, for inputs that are split by rows."""

    def so_far() -> int:
        far.wait()
        return sum(context.worker_status(device).peer_bytes_sent for device in mesh.devices)

    with mesh:
        arrays = [far.shard(far.asarray(array), mesh, axis=0) for array in problem.arrays]
        before = so_far()
        result = problem.solve(far, *arrays)
        sent = so_far() - before
    expect(far.layout(result).axis, 0, "the axis that the result is split along")
    expect(result.numpy(), problem.solve(np, *problem.arrays), "the result", tolerance=1e-9)
    return sent
