"""Recognising that torch has run out of memory."""

from __future__ import annotations

import re

import torch

from farside.core.errors import FarsideError
from farside_server.backends.protocol import DeviceFullError

# From the CPU's allocator, the CUDA runtime and driver, and libraries such as cuBLAS, which allocate for themselves.
_SIGNS = ("can't allocate memory", "error: out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
_REQUEST = re.compile(r"ried to allocate (?:more than )?([0-9]+(?:\.[0-9]+)?) ?([KMGE]?)")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "E": 1 << 60}


def exhaustion(error: Exception, device: torch.device) -> DeviceFullError | None:
    """Our error for one of torch's that means a lack of memory."""
    text = str(error).partition("\n")[0]
    exhausted = isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _SIGNS)
    if isinstance(error, FarsideError) or not exhausted:
        return None
    wanted = int(float(request[1]) * _UNITS[request[2]]) if (request := _REQUEST.search(text)) else 0
    return DeviceFullError(f"{device} is out of memory; drop some tensors. torch says: {text}", wanted)
