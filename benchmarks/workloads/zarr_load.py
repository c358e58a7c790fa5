"""Loading 1 GiB of compressed Zarr onto two single-threaded workers."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from benchmarks.job import Figure, Job
from benchmarks.peers import Array
from benchmarks.tools.memory import MIB, peak, resident
from benchmarks.tools.timing import expect, quickest, timed

_SIDE, _COLUMNS = 1024, 4096  # of a chunk, and of the array


def checksums(block: Array) -> Array:
    """One for each row of each chunk, so that the workers check every byte where it is."""
    return np.array([zlib.crc32(row) for row in block.reshape(-1, _SIDE)]).reshape(len(block), -1)


def write(path: Path, rows: int, seed: int) -> Array:
    """Temperatures to a hundredth of a degree, as a smooth field with noise. Gives their checksums."""
    store = zarr.create_array(path, shape=(rows, _COLUMNS), chunks=(_SIDE, _SIDE), dtype="float32")
    chance, sums = np.random.default_rng(seed), []
    for top in range(0, rows, _SIDE):
        field = 15 * np.outer(np.sin(np.arange(top, top + _SIDE) / 3000), np.cos(np.arange(_COLUMNS) / 700))
        strip = (285 + field + chance.normal(0, 0.3, field.shape)).round(2).astype(np.float32)
        store[top : top + _SIDE] = strip
        sums.append(checksums(strip))
    return np.concat(sums)


def on_farside(job: Job, path: Path, expected: Array) -> Iterator[Figure]:
    import farside as far
    from benchmarks.peers.farside_peer import WORKERS, connected

    received = []

    def measure() -> float:
        far.wait()  # for the last result to be freed
        before = context.traffic().bytes_received
        seconds, x = timed(far.load, path.name)
        received.append(context.traffic().bytes_received - before)
        expect(far.map_shards(checksums, x).numpy(), expected, "the checksums")
        return seconds

    with connected(2, threads=1, data_dir=path.parent) as (context, pids), far.Mesh():
        for worker in WORKERS:
            far.files.describe(path.name, device=worker)  # which imports zarr and its codecs
        idle = np.array([resident(pid) for pid in pids])
        yield quickest(job, "zarr", {"far.load": measure})
        peaks = np.array([peak(pid) for pid in pids])
    store = zarr.open_array(path)
    size, stored = store.nbytes / MIB, store.nbytes_stored() / MIB
    title, worst = f"Zarr of {size:,.0f} MiB", (peaks - idle).argmax()
    share, note = (peaks - idle)[worst] / (size / 2), f"{peaks[worst]:.0f} MiB, and {idle[worst]:.0f} MiB idle"
    yield Figure(f"{title}: a worker's peak above idle, against its share", "x", [share], note, at_most=1.3)
    note = f"the store takes {stored:.0f} MiB"
    yield Figure(f"{title}: sent to the client", "kB", [max(received) / 1e3], note, at_most=1000)


def on_dask(job: Job, path: Path, expected: Array) -> Iterator[Figure]:
    import dask.array as da

    from benchmarks.peers.dask_peer import UNQUEUED, await_release, tuned
    from benchmarks.programs.on_dask import computed

    def measure(chunks: tuple[int, int] | None) -> float:
        await_release(set())
        seconds, x = timed(lambda: computed(da.from_zarr(str(path), chunks=chunks)))
        shapes = (x.chunks[0], tuple(width // _SIDE for width in x.chunks[1]))
        expect(x.map_blocks(checksums, chunks=shapes, meta=expected[:0]).compute(), expected, "the checksums")
        return seconds

    heights = sorted({_SIDE, max(_SIDE, len(expected) // 16), len(expected) // 2})
    forms = {"the store's chunks": None} | {f"chunks of {h * _COLUMNS * 4 // MIB} MiB": (h, _COLUMNS) for h in heights}
    with tuned(UNQUEUED):
        yield quickest(job, "zarr", {name: partial(measure, chunks) for name, chunks in forms.items()})


def zarr_load(job: Job) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "temperatures.zarr")
        expected = write(path, job.size(64, 4) * _SIDE, job.seed)
        os.sync()  # or writing it back would overlap with the first loads
        yield from {"farside": on_farside, "dask": on_dask}[job.peer](job, path, expected)
