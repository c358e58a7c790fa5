"""Small ops beside much that has nothing to do with them: a nearly full worker, and the queues of dead executors."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0
from benchmarks.tools.children import daemon
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed

_ELEMENTS = 512
_TENSOR_BYTES = 8 * _ELEMENTS + 200  # as the limit counts one


def _chain(device: str, count: int, *, fetch_each: bool) -> float:
    """Seconds for each add."""
    step = far.ones(_ELEMENTS, device=device)

    def run() -> far.Tensor:
        x = step
        for _ in range(count):
            x = x + step
            if fetch_each:
                x.numpy()
        return x.wait()

    seconds, x = timed(run)
    expect(x.numpy(), [count + 1] * _ELEMENTS, "the sum")
    return seconds / count


def _nearly_full(job: Job) -> Figure:
    live = job.size(20_000, 2_000)
    limit = ("--memory-limit", str(int(live * _TENSOR_BYTES / 0.97)))
    with daemon("127.0.0.1:0", *limit) as one, daemon("127.0.0.1:0", *limit) as other:
        with far.connect([one.address, other.address]) as context:
            tensors = [far.ones(_ELEMENTS, device=W0) for _ in range(live)]
            tensors[-1].wait()
            chain = functools.partial(_chain, count=job.size(50_000, 2_000), fetch_each=False)
            full, empty = in_turns(job.repeats, *[functools.partial(chain, str(d)) for d in context.devices()])
        note = middle_turn([1 / seconds for seconds in full], [1 / seconds for seconds in empty], "{:,.0f} ops/s")
    return Figure(f"Rate kept at 97% of the limit, with {live:,} live tensors", "x", ratios(empty, full), note)


def _dead_executors(job: Job) -> Figure:
    dead = job.size(1000, 100)

    def round_trip(address: str, count: int) -> float:
        with far.connect(address) as context:
            for executor in [far.Executor() for _ in range(count)]:
                with executor:
                    far.ones(1, device=W0)
            context.wait()
            return 1000 * _chain(W0, job.size(2000, 100), fetch_each=True)

    with daemon("127.0.0.1:0") as worker:
        after, fresh = in_turns(job.repeats, *[functools.partial(round_trip, worker.address, n) for n in (dead, 0)])
    note = middle_turn(after, fresh, "{:.3f} ms")
    return Figure(f"Round trip after {dead:,} dead executors, against none", "x", ratios(after, fresh), note)


def crowded(job: Job) -> Iterator[Figure]:
    yield _nearly_full(job)
    yield _dead_executors(job)
