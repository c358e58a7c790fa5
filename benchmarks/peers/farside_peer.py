"""Farside, with its defaults or held to one transport."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import farside as far
from benchmarks.peers import STEP, ZERO, Array, Forms
from benchmarks.tools import transports
from benchmarks.tools.ports import pid_at

W0, W1 = WORKERS = ("/job:worker/task:0", "/job:worker/task:1")


def add_chain(count: int, device: str = W0) -> Array:
    x, step = far.asarray(ZERO, device=device), far.asarray(STEP, device=device)
    for _ in range(count):
        x = x + step
    return x.numpy()


def pids_of(cluster: far.LocalCluster) -> list[int]:
    return [pid_at(address) for address in cluster.cluster["worker"].values()]


@contextlib.contextmanager
def connected(workers: int, **options: Any) -> Iterator[tuple[far.Context, list[int]]]:
    """A context on a new local cluster, and the workers' process ids."""
    with far.LocalCluster(workers, **options) as cluster, far.connect(cluster) as context:
        yield context, pids_of(cluster)


class Farside:
    def __init__(self, *flags: str | Path, tls: far.TLS | None = None) -> None:
        self._cluster = far.LocalCluster(2, flags=flags)
        self._context = far.connect(self._cluster, tls=tls)

    def worker_pids(self) -> list[int]:
        return pids_of(self._cluster)

    def chains(self) -> Forms:
        return {"x = x + step": add_chain}

    def round_trips(self) -> Forms:
        zero, step = far.asarray(ZERO, device=W0), far.asarray(STEP, device=W0)
        return {"(x + step).numpy()": lambda count: [(zero + step).numpy() for _ in range(count)]}

    def upload(self, array: Array) -> far.Tensor:
        return _ready(far.asarray(array, device=W0))

    def plus_one(self, handle: far.Tensor, worker: int) -> far.Tensor:
        return _ready(handle + 1)

    def across(self, handle: far.Tensor) -> far.Tensor:
        return _ready(handle.to_device(W1))

    def download(self, handle: far.Tensor) -> Array:
        return handle.numpy()

    def close(self) -> None:
        with self._cluster:
            self._context.close()


def _ready(tensor: far.Tensor) -> far.Tensor:
    tensor.wait()
    return tensor


start = Farside


def start_tcp() -> Farside:
    transports.use("farside-tcp")
    return Farside()


def start_tls() -> Farside:
    import tempfile  # the workload `start` would time these imports

    from benchmarks.tools import certificates

    transports.use("farside-tls")
    ca, cert, key = certificates.issue(Path(tempfile.mkdtemp()))  # in the job's scratch folder, which goes with it
    return Farside("--tls-cert", cert, "--tls-key", key, "--tls-ca", ca, tls=far.TLS(ca=ca))


def start_grpc() -> Farside:
    transports.use("farside-grpc")
    return Farside()
