"""Each system's way of doing the shared workloads. A module here is imported only in its own environment."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

Array = np.ndarray[Any, Any]
# Ways of doing a thing a given number of times, by name. Each gives the last result as an array on the client.
Forms = Mapping[str, Callable[[int], Any]]

ZERO = np.zeros(4, np.float32)
STEP = np.array([1, 2, 4, 8], np.float32)  # its multiples are exact in float32, up to 16 million


class Peer(Protocol):
    """A client and two worker processes. Every method returns only when the workers have finished.

    A peer needs only the methods of the workloads that `runner.catalog` gives it.
    """

    def worker_pids(self) -> list[int]:
        """Process ids, for which both workers must have answered."""

    def chains(self) -> Forms:
        """Add STEP to ZERO on the first worker again and again, the client issuing each add, then fetch the sum."""

    def round_trips(self) -> Forms:
        """Add STEP to ZERO on the first worker and fetch the sum, again and again."""

    def upload(self, array: Array) -> Any:
        """Give a handle to a copy on the first worker."""

    def plus_one(self, handle: Any, worker: int) -> Any:
        """Compute a new value, so that the next transfer has no earlier copy to use."""

    def across(self, handle: Any) -> Any:
        """Give a handle to a copy on the second worker."""

    def download(self, handle: Any) -> Array: ...

    def close(self) -> None: ...


def start(peer: str) -> contextlib.closing[Peer]:
    """Start a peer's workers. `torch-tcp` is the function `start_tcp` of `torch_peer`."""
    system, _, variant = peer.partition("-")
    variant = variant.replace("-", "_")
    module = importlib.import_module(f"benchmarks.peers.{system}_peer")
    return contextlib.closing(getattr(module, f"start_{variant}" if variant else "start")())
