"""What CUDA needs beyond the kernels."""

from __future__ import annotations

import contextlib
import functools
import threading
import time

import torch

_LINGER_SECONDS = 5.0
_FIRST_CALL = threading.Lock()
_linalg_is_loaded = False


def load_linalg(device: torch.device) -> None:
    """torch loads its CUDA solvers at the first call of one, and fails a second that comes meanwhile."""
    global _linalg_is_loaded
    if _linalg_is_loaded:
        return
    with _FIRST_CALL:
        if not _linalg_is_loaded:
            matrix = torch.ones((1, 1), device=device)
            with contextlib.suppress(
                RuntimeError
            ):  # Loading comes first. What else is wrong concerns only their users.
                torch.linalg.cholesky_ex(matrix)
            _linalg_is_loaded = True


class CudaMemory:
    """A GPU's memory. torch keeps what is freed for its next tensors, and no other process can use it meanwhile."""

    def __init__(self, device: torch.device) -> None:
        self.place = str(device)
        self._device = device
        self._due = 0.0
        self._turnover = 0  # the bytes allocated in all, at the last look
        self._stuck = 0  # what the last release had to leave, as it shares blocks with live tensors

    @functools.cached_property
    def size(self) -> int:
        return int(torch.cuda.get_device_properties(self._device).total_memory)

    def _read(self) -> tuple[int, int]:
        """The bytes that lie idle in torch's cache, and those that have been allocated in all."""
        stats = torch.cuda.memory_stats(self._device)
        idle = stats.get("reserved_bytes.all.current", 0) - stats.get("allocated_bytes.all.current", 0)
        return idle, stats.get("allocated_bytes.all.allocated", 0)

    def release(self) -> None:
        with contextlib.suppress(RuntimeError):  # After some faults every call of CUDA's raises, as the ops will show.
            if self._read()[0]:  # Selecting a GPU that has never been used would take memory there.
                with torch.cuda.device(self._device):
                    torch.cuda.empty_cache()
            self._stuck = self._read()[0]

    def tidy(self) -> None:
        """A cache that is larger than all that was allocated lately is not earning its keep."""
        if (now := time.monotonic()) < self._due:
            return
        idle, turnover = self._read()
        lately, self._turnover, self._due = turnover - self._turnover, turnover, now + _LINGER_SECONDS
        if idle > lately and idle != self._stuck:
            self.release()
