"""What a stateful kernel can reach beyond its inputs."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager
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


class DeviceValue:
    """A tensor in the form of a back end other than NumPy's. `__array__` brings it to the host."""

    __slots__ = ()

    shape: tuple[int, ...]
    dtype: DType
    nbytes: int

    def buffer(self) -> Any:
        """One object for all that share its memory. It has that memory's `nbytes`, and lives as long as that does."""
        raise NotImplementedError

    def is_writable(self, ordered: bool) -> bool:
        """Whether it may be written to, as no other object can see its memory. If `ordered`, it must be in C order."""
        raise NotImplementedError


class Borrowed:
    """The base of an array whose memory goes back to its owner when that array and all its views have gone."""

    def __init__(self, memory: Array, shape: tuple[int, ...], dtype: DType, give_back: Callable[[Array], None]) -> None:
        self._memory, self._give_back = memory, give_back
        data = memory.__array_interface__["data"]
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "typestr": dtype.str}

    def __del__(self) -> None:
        self._give_back(self._memory)


def buffer_of(value: Any) -> Any:
    """The object that owns the memory which a value keeps allocated."""
    array = value.array if isinstance(value, Resource) else value
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array.buffer() if isinstance(array, DeviceValue) else array


class Environment(Protocol):
    """The surroundings of the op that is running. `peer` indexes the devices that the op was issued to together."""

    is_the_clients: bool  # The op runs on the user's own thread, where Ctrl-C is the user's.

    @property
    def device_name(self) -> str: ...

    @property
    def threads(self) -> int:
        """How many an op may keep busy."""

    @property
    def shared(self) -> MutableMapping[str, Any]:
        """Resources by name, for all clients of this device. An entry lives while something else refers to it."""

    @property
    def data_dir(self) -> str | None: ...

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        """Another op's kernel on this device, as `farside.ops.binding.bind` gives it for NumPy."""

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> Kernel | None:
        """Another op's `inplace` on this device, if it has one there for inputs with these specs."""

    def join(self) -> tuple[int, int, int]:
        """This op's own index among its peers, their number, and how many times it has called this before."""

    def send(self, peer: int, slot: int, value: Array) -> None:
        """Start a value on its way to the same op on a peer. The value must not change afterwards.

        It may wait for the network, but never for the peer's op.
        """

    def receive(self, peer: int, slot: int) -> Any:
        """Wait for what a peer sent to this slot. Each slot is used once, whichever peer fills it."""

    def aim(self, slot: int, into: Array) -> None:
        """Offer an array for a slot's value to be written to as it comes. `receive` may still give another."""

    def preview(self, peer: int, slot: int, nbytes: int) -> Any:
        """Wait for the first bytes of what `receive` will give, and give that while the rest is still being written."""

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """As `numpy.empty`, for memory that has been reserved. It may be some that a freed tensor had."""

    def reserve(self, nbytes: int) -> None:
        """Raise ResourceExhaustedError unless this much more memory may be allocated."""

    def hold(self, value: Array) -> None:
        """Count a value that outlives the op without being its output, as one that a variable is given does."""

    def running_code(self) -> AbstractContextManager[None]:
        """Raise unless a client's code may run here. In the block, what this thread prints goes to that client."""

    def check_cancelled(self) -> None:
        """Raise if the op should stop. A loop calls this between iterations."""
