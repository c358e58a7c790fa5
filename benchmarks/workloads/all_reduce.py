"""The time to sum 64 MiB over two processes: Farside's `all_reduce`, and Gloo's. Run as a module, Gloo's rank 1."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from benchmarks import peers
from benchmarks.job import Figure, Job
from benchmarks.tools.memory import MIB
from benchmarks.tools.ports import free_addresses
from benchmarks.tools.timing import expect, timed

_WARM_UPS = 2


def all_reduce(job: Job) -> Iterator[Figure]:
    length, rounds = job.size(64, 8) * MIB // 4, _WARM_UPS + job.size(9, 1)
    if job.peer == "torch":
        (address,) = free_addresses(1)
        with subprocess.Popen([sys.executable, "-m", __name__, address, str(length), str(rounds)]):
            times, form = _on_gloo(0, address, length, rounds), "Gloo, in place"
    else:
        times, form = _on_farside(job.peer, length, rounds), "into a new tensor"
    yield Figure("all_reduce", "ms", [1000 * seconds for seconds in times[_WARM_UPS:]], form)


def _part(rank: int, length: int) -> peers.Array:
    return np.random.default_rng(rank).random(length, np.float32)


def _on_farside(name: str, length: int, rounds: int) -> list[float]:
    import farside as far
    from benchmarks.peers.farside_peer import WORKERS

    def reduce(x: far.Tensor) -> far.Tensor:
        total: far.Tensor = far.all_reduce(x)
        far.wait()
        return total

    parts, times = [_part(rank, length) for rank in range(2)], []
    with peers.start(name):
        both = far.ParallelDevice(WORKERS)
        x = both.pack([far.asarray(part, device=device) for part, device in zip(parts, WORKERS, strict=True)])
        far.wait()
        for _ in range(rounds):
            seconds, total = timed(reduce, x)
            times.append(seconds)
            for component in both.unpack(total):
                expect(component.numpy(), parts[0] + parts[1], "the sum")
            del total, component
            far.wait()
    return times


def _on_gloo(rank: int, address: str, length: int, rounds: int) -> list[float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    from torch import distributed

    def reduce(x: torch.Tensor) -> None:
        distributed.all_reduce(x)
        distributed.barrier()  # both ranks have their sums

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))
    distributed.init_process_group("gloo", init_method=f"tcp://{address}", rank=rank, world_size=2)
    parts, times = [_part(each, length) for each in range(2)], []
    for _ in range(rounds):
        x = torch.from_numpy(parts[rank].copy())
        distributed.barrier()
        times.append(timed(reduce, x)[0])
        expect(x.numpy(), parts[0] + parts[1], "the sum")
    distributed.destroy_process_group()
    return times


if __name__ == "__main__":
    _on_gloo(1, sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
