"""Devices that compute with PyTorch. Nothing imports torch until `offer` is called."""

from __future__ import annotations

import logging
import os
import sys

from farside.core.errors import FailedPreconditionError
from farside_server.backends.protocol import Backend

_log = logging.getLogger("farside.worker")


def offer(cpu_devices: int, on_cpu: bool, max_gpus: int | None = None) -> list[tuple[str, int, Backend]]:
    """The kind, index and back end of CUDA's first `max_gpus` GPUs, and with `on_cpu` of the CPU devices."""
    if "torch" not in sys.modules:  # Idle threads that spin would take the cores from those that bring the next ops.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        import torch
    except Exception as error:
        problem = f"torch cannot be imported ({type(error).__name__}: {error}); pip install torch"
        if on_cpu:
            raise FailedPreconditionError(f"the torch back end is not available: {problem}") from error
        _log.warning("serving no GPU: %s", problem)
        return []
    from farside_server.backends.torch.backend import TorchBackend

    offered: list[tuple[str, int, Backend]] = []
    if on_cpu:
        backend = TorchBackend(torch.device("cpu"))
        offered += [("CPU", index, backend) for index in range(cpu_devices)]
    if max_gpus != 0 and torch.cuda.is_available():
        for index in range(torch.cuda.device_count())[:max_gpus]:
            _log.info("GPU:%d is %s", index, torch.cuda.get_device_name(index))
            offered.append(("GPU", index, TorchBackend(torch.device("cuda", index))))
    elif not on_cpu:
        _log.warning("serving no GPU: this machine has an NVIDIA driver, but torch %s finds none", torch.__version__)
    return offered
