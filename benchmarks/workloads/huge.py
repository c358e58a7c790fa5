"""2.2 GiB, more than a protobuf or a signed 32-bit size can hold, up, across and down, with each process's peak."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator

import numpy as np

from benchmarks import peers
from benchmarks.job import Figure, Job
from benchmarks.tools.memory import GIB, MIB, peak
from benchmarks.tools.timing import expect, timed


def huge(job: Job) -> Iterator[Figure]:
    size = int(job.size(2.2, 0.1) * GIB) // 8 * 8
    title = f"{size / GIB:.1f} GiB"
    array = np.random.default_rng(job.seed).bit_generator.random_raw(size // 8).view(np.uint8)
    digest = hashlib.sha256(array.data).hexdigest()
    with peers.start(job.peer) as peer:
        up, first = timed(peer.upload, array)
        del array  # so that each process holds one tensor at most
        across, second = timed(peer.across, first)
        down, result = timed(peer.download, second)
        expect(hashlib.sha256(result.data).hexdigest(), digest, "the download's SHA-256")
        for way, seconds in (("up", up), ("worker to worker", across), ("down", down)):
            yield Figure(f"{title} {way}, byte-exact", "GiB/s", [size / GIB / seconds])
        processes = ("client", "first worker", "second worker")
        for name, pid in zip(processes, [os.getpid(), *peer.worker_pids()], strict=True):
            yield Figure(f"{title}: peak of the {name}", "MiB", [peak(pid)], at_most=1.2 * size / MIB + 150)
