"""Loading a safetensors file of 1 GiB on a worker, beside the safetensors library in the client's process."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.peers.farside_peer import W0, connected
from benchmarks.tools.memory import MIB, peak, resident
from benchmarks.tools.timing import expect, in_turns, middle_turn, ratios, timed

_TENSORS = 16
_FILE = "weights.safetensors"


def _touch_memory(mebibytes: int) -> None:
    """A virtual machine may take back idle pages, and whichever side touched them first would pay to get them again."""
    np.ones(3 * mebibytes * MIB, np.uint8)


def load(job: Job) -> Iterator[Figure]:
    size = job.size(1024, 64)
    chance = np.random.default_rng(job.seed)
    arrays = {f"layer{i}": chance.random(size * MIB // _TENSORS // 4, np.float32) for i in range(_TENSORS)}
    peaks: list[float] = []
    received: list[int] = []

    def load_remotely() -> dict[str, far.Tensor]:
        tensors = far.load(_FILE, device=W0)
        far.wait()
        assert isinstance(tensors, dict)
        return tensors

    def on_worker() -> float:
        """On a new worker each time, whose peak is then that of one load."""
        with connected(1, data_dir=folder) as (context, (worker,)):
            idle, before = resident(worker), context.traffic().bytes_received
            _touch_memory(size)
            seconds, tensors = timed(load_remotely)
            received.append(context.traffic().bytes_received - before)
            peaks.append((peak(worker) - idle) / size)
            for name, array in arrays.items():
                expect(tensors[name].numpy(), array, name)
        return seconds

    def with_library() -> float:
        _touch_memory(size)
        seconds, loaded = timed(safetensors.numpy.load_file, Path(folder, _FILE))
        for name, array in arrays.items():
            expect(loaded[name], array, name)
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(arrays, Path(folder, _FILE))
        with Path(folder, _FILE).open("rb") as file:
            os.fsync(file.fileno())  # or writing it back would overlap with the first loads
        with_library()
        ours, library = in_turns(job.repeats, on_worker, with_library)
    title, note = f"Loading {size:,} MiB", middle_turn(ours, library, "{:.3f} s")
    yield Figure(f"{title}: time against safetensors", "x", ratios(ours, library), note, at_most=1.2)
    yield Figure(f"{title}: worker's peak above idle, against the data", "x", [max(peaks)], at_most=1.2)
    yield Figure(f"{title}: sent to the client", "kB", [max(received) / 1e3], at_most=1000)
