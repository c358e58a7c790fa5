"""Devices, and the array library that computes on each."""

from __future__ import annotations

import importlib.util
import os
import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.binding import bind
from farside.ops.table import Attrs, Kernel, Op


class Backend(Protocol):
    """Computes on a device.

    A value on the device is an ndarray, as uploads and transfers arrive, or an object of the back end's own with
    `shape`, a NumPy `dtype`, `nbytes` and `__array__`.
    """

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        """As `farside.ops.binding.bind`."""


class NumpyBackend:
    bind = staticmethod(bind)


NUMPY: Backend = NumpyBackend()


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    backend: Backend = NUMPY
    shared: MutableMapping[str, Any] = field(default_factory=weakref.WeakValueDictionary)


def make_devices(cpu_count: int, backend: str | None, max_gpus: int | None = None) -> list[Device]:
    """The CPU devices, then any GPUs. With no back end named, torch is imported only where there may be a GPU."""
    if backend not in (None, "numpy", "torch"):
        raise InvalidArgumentError(f"the back end is 'numpy' or 'torch', not {backend!r}")
    devices = {("CPU", index): Device("CPU", index) for index in range(cpu_count)}
    if backend == "torch" or (
        backend is None and max_gpus != 0 and os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")
    ):
        from farside_server.backends.torch import offer

        for kind, index, offered in offer(cpu_count, backend == "torch", max_gpus):
            devices[kind, index] = Device(kind, index, offered)
    return list(devices.values())
