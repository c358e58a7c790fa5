"""The parallel device on more and more workers: bytes that a reduction sends, the client's cost, and the speed-up."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator, Mapping

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers import STEP, ZERO
from benchmarks.peers.farside_peer import connected
from benchmarks.tools.memory import MIB
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed
from benchmarks.workloads.small_ops import check_chain

_MOST_MICROSECONDS = {2: 15, 32: 60}  # of the client's CPU time for an op, by the number of workers


def bytes_sent(job: Job) -> Iterator[Figure]:
    size = job.size(64, 8) * MIB
    with connected(8) as (context, _):
        for count in (2, 4, 8):
            devices = context.devices()[:count]
            group = far.ParallelDevice(devices)
            x = group.pack([far.arange(size // 4, dtype=far.int32, device=d) + i for i, d in enumerate(devices)])
            far.wait()
            before = np.array([context.worker_status(device).peer_bytes_sent for device in devices])
            total = far.all_reduce(x)
            for component in group.unpack(total):
                expect(component.numpy(), count * np.arange(size // 4) + sum(range(count)), "the sum")
            sent = np.array([context.worker_status(device).peer_bytes_sent for device in devices]) - before
            shares = sent / (2 * (count - 1) / count * size)
            yield Figure(
                f"all_reduce on {count} workers: bytes sent against 2(n-1)/n",
                "x",
                [max(shares.tolist(), key=lambda share: abs(share - 1))],
                f"the worker furthest off; each sent {sent.min() / MIB:.1f} to {sent.max() / MIB:.1f} MiB",
                at_least=0.9,
                at_most=1.1,
            )


def client_cost(job: Job) -> Iterator[Figure]:
    """In the client's CPU time, since 32 workers on a few cores make its wall time mostly theirs."""
    counts = job.size((2, 8, 32), (2, 8))
    with connected(counts[-1]) as (context, _):
        devices = context.devices()
        yield from _costs(job, context, "a parallel device", {n: far.ParallelDevice(devices[:n]) for n in counts})
        yield from _costs(job, context, "a mesh", {n: far.Mesh(devices[:n]) for n in counts})


def _costs(
    job: Job, context: far.Context, kind: str, groups: Mapping[int, far.ParallelDevice | far.Mesh]
) -> Iterator[Figure]:
    batching: dict[int, float] = {}

    def measure(count: int) -> float:
        group = groups[count]
        join, parts = (group.join, far.shards) if isinstance(group, far.Mesh) else (group.pack, group.unpack)
        x, step = (join([far.asarray(array, device=d) for d in context.devices()[:count]]) for array in (ZERO, STEP))
        far.wait()
        ops, messages = 0, context.traffic().messages_sent
        began, end = time.process_time(), time.monotonic() + job.seconds / 2
        with group:
            while time.monotonic() < end:
                x = x + step
                ops += 1
        far.wait()
        seconds = time.process_time() - began
        batching[count] = ops * count / (context.traffic().messages_sent - messages)
        for component in parts(x):
            check_chain(ops, component.numpy())
        return 1e6 * seconds / ops

    samples = in_turns(1 + job.repeats, *(functools.partial(measure, count) for count in groups))
    costs = {count: taken[1:] for count, taken in zip(groups, samples, strict=True)}
    for count, cost in costs.items():
        title, note = f"Client's CPU time for an op on {kind} of {count}", f"{batching[count]:.1f} ops a message"
        yield Figure(title, "µs", cost, note, at_most=_MOST_MICROSECONDS.get(count))
    for few, many in itertools.combinations(groups, 2):
        title = f"Its growth from {kind} of {few} to one of {many}"
        yield Figure(title, "x", ratios(costs[many], costs[few]), at_most=many / few)


def speed_up(job: Job) -> Iterator[Figure]:
    """Layers of `tanh(x @ w)` on the rows of one matrix: all on one worker, or split between two."""
    chance, layers = np.random.default_rng(job.seed), job.size(24, 2)
    rows = chance.standard_normal((2048, 1024), np.float32)
    weights = chance.standard_normal((1024, 1024), np.float32) / 32
    expected = rows
    for _ in range(layers):
        expected = np.tanh(expected @ weights)

    def forward(x: far.Tensor, w: far.Tensor) -> far.Tensor:
        for _ in range(layers):
            x = far.tanh(x @ w)
        far.wait()
        return x

    def measure(count: int) -> float:
        group = far.ParallelDevice(devices[:count])
        x = group.split(far.asarray(rows))
        w = group.pack([far.asarray(weights, device=device) for device in devices[:count]])
        far.wait()
        with group:
            seconds, result = timed(forward, x, w)
        expect(np.concat([part.numpy() for part in group.unpack(result)]), expected, "the last layer", tolerance=1e-3)
        return seconds

    with connected(2, threads=1) as (context, _):
        devices = context.devices()
        measure(2)
        one, two = in_turns(job.repeats, lambda: measure(1), lambda: measure(2))
    note = middle_turn(two, one, "{:.2f} s")
    yield Figure("Speed-up on two single-threaded workers", "x", ratios(one, two), note, at_least=1.7)
