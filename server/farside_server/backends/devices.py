"""Devices, and the array library that computes on each."""

from __future__ import annotations

import importlib.util
import os
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

from farside_server.backends.numpy import NumpyBackend
from farside_server.backends.protocol import Backend
from farside_server.backends.torch import offer


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    backend: Backend
    shared: MutableMapping[str, Any] = field(default_factory=weakref.WeakValueDictionary)


def make_devices(cpu_count: int, backend: str | None, max_gpus: int | None = None) -> list[Device]:
    """The CPU devices, then any GPUs. With no back end named, torch is imported only where there may be a GPU."""
    default = NumpyBackend()
    devices = {("CPU", index): Device("CPU", index, default) for index in range(cpu_count)}
    if backend == "torch" or (
        backend is None and max_gpus != 0 and os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")
    ):
        for kind, index, offered in offer(cpu_count, backend == "torch", max_gpus):
            devices[kind, index] = Device(kind, index, offered)
    return list(devices.values())
