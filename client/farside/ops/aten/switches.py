"""The switches that choose among torch's kernels. Each holds for a whole process, and clients share a worker's."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch

_backends = torch.backends

# Whether each is away from its default. The old names for TF32 set the new ones, and raise if read after those are set.
_SWITCHES: dict[str, Callable[[], bool]] = {
    "torch.use_deterministic_algorithms(True)": torch.are_deterministic_algorithms_enabled,
    "torch.backends.cudnn.deterministic": lambda: _backends.cudnn.deterministic,
    "torch.backends.cudnn.benchmark": lambda: _backends.cudnn.benchmark,
    "turning cuDNN off": lambda: not _backends.cudnn.enabled,
    "turning TF32 off for cuDNN": lambda: _backends.cudnn.conv.fp32_precision != "tf32",
    "a lower precision for float32 matmul": lambda: (
        not {_backends.cuda.matmul.fp32_precision, _backends.mkldnn.matmul.fp32_precision} <= {"none", "ieee"}
    ),
}


def warn_of_switches() -> None:
    """Python shows each warning once, since all come from one line."""
    for name, is_set in _SWITCHES.items():
        if is_set():
            warnings.warn(f"{name} has no effect on the device 'farside': workers keep torch's defaults", stacklevel=1)
