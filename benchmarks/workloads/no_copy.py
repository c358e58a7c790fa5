"""What a remote function costs in memory and traffic, on a large tensor that is already on its worker."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.memory import MIB, peak, reset_peak, resident
from benchmarks.tools.timing import expect

CASES = {
    "its sum": (lambda x: x.sum(), lambda x: far.TensorSpec((), x.dtype)),
    "an array as large": (lambda x: x + 1, lambda x: x),
}


def cost(job: Job, case: str) -> Iterator[Figure]:
    """On a new worker, which has no freed buffer that a copy could hide in."""
    size, (function, infer) = job.size(256, 32), CASES[case]
    remote, array = far.remote(infer=infer)(function), np.arange(size * MIB // 8)
    with connected(1) as (context, (worker,)):
        remote(far.arange(4, device=W0))
        x = far.arange(array.size, device=W0)
        far.wait()
        reset_peak(worker)
        held, before = resident(worker), context.traffic()
        result = remote(x)
        far.wait()
        growth, after = peak(worker) - held, context.traffic()
        expect(result.numpy(), expected := function(array), case)
    moved = after.bytes_sent - before.bytes_sent + after.bytes_received - before.bytes_received
    title, note = f"remote on {size} MiB, giving {case}", f"the peak grew by {growth:.1f} MiB in all"
    extra = max(0, growth - expected.nbytes / MIB)
    yield Figure(f"{title}: peak's growth less the result", "MiB", [extra], note, at_most=8)
    yield Figure(f"{title}: sent and received", "kB", [moved / 1e3], at_most=10)


def no_copy(job: Job) -> Iterator[Figure]:
    for case in CASES:
        yield from cost(job, case)
