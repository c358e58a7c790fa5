"""What a stateful kernel can reach beyond its inputs."""

from __future__ import annotations

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any, Protocol

import numpy as np

from farside.core.dtypes import Array, DType
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Attrs, Kernel, Op


class Resource:
    """A value that is not a tensor and may change, such as a variable.

    It has an id and a lifetime like any tensor, and queues of its own device share it, but it never leaves the device.
    """

    array: Any  # what it holds now, for the worker's memory accounts

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        return self.array.dtype  # type: ignore[no-any-return]


def census(values: Iterable[Any]) -> tuple[int, int]:
    """How many distinct tensors these are, and how many bytes they keep allocated."""
    tensors = {id(value): value for value in values}
    buffers = {}
    for value in tensors.values():
        array = value.array if isinstance(value, Resource) else value
        while isinstance(getattr(array, "base", None), np.ndarray):
            array = array.base
        buffers[id(array)] = array.nbytes
    return len(tensors), sum(buffers.values())


class Environment(Protocol):
    """The surroundings of the op that is running. `peer` indexes the devices that the op was issued to together."""

    @property
    def device_name(self) -> str: ...

    @property
    def shared(self) -> MutableMapping[str, Any]:
        """Resources by name, for all clients of this device. An entry lives while something else refers to it."""

    @property
    def data_dir(self) -> str | None: ...

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        """Another op's kernel on this device, as `farside.ops.binding.bind` gives it for NumPy."""

    def join(self) -> tuple[int, int, int]:
        """This op's own index among its peers, their number, and how many times it has called this before."""

    def send(self, peer: int, slot: int, value: Array) -> None:
        """Start a value on its way to the same op on a peer. Never blocks. The value must not change afterwards."""

    def receive(self, peer: int, slot: int) -> Any:
        """Wait for what a peer sent to this slot. Each slot is used once, whichever peer fills it."""

    def reserve(self, nbytes: int) -> None:
        """Raise ResourceExhaustedError unless this much more memory may be allocated."""

    def check_cancelled(self) -> None:
        """Raise if the op should stop. A loop calls this between iterations."""
