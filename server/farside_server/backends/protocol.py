"""What the worker asks of the array library that computes on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from farside.core.errors import ResourceExhaustedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Attrs, Kernel, Op


class DeviceFullError(ResourceExhaustedError):
    """A device has refused memory that the budget had allowed. `wanted` is how much, or 0 if it does not say."""

    def __init__(self, message: str, wanted: int = 0) -> None:
        super().__init__(message)
        self.wanted = wanted


# Calls a function that has raised that error again and again, with more memory freed each time, and gives its result.
Retry: TypeAlias = Callable[[Callable[[], Any]], Any]


class DeviceMemory(Protocol):
    """The memory of a device that does not use the host's."""

    place: str  # its name, which each buffer in it has as its own `place`

    @property
    def size(self) -> int: ...

    def release(self) -> None:
        """Let other processes have all that was freed."""

    def tidy(self) -> None:
        """The same, if it has lain idle for a while. Called a few times a second."""


class Backend(Protocol):
    """Computes on a device. Several threads may call it at once.

    A value on the device is an ndarray, as uploads and transfers arrive, or a `DeviceValue` of the back end's own.
    Every function that a back end returns must take both.
    """

    # Whether an op on a few kilobytes is sure to take only microseconds. If so, the worker may run it on the thread
    # that received it, which reads no other message meanwhile.
    small_ops_are_quick: bool
    # Whether its values are all ndarrays, and its kernels the op table's, so that ops can be run in blocks.
    fuses: bool
    # That of the torch with which it runs the ops of `farside.torch`. Empty if it does not run them.
    torch_version: str

    @property
    def memory(self) -> DeviceMemory | None:
        """None if its values are in the host's memory."""

    def retrying(self, retry: Retry) -> Backend:
        """The same back end for one queue, whose kernels turn to `retry` when the device is full."""

    def bind(
        self, op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool
    ) -> Kernel:
        """The function that runs `op` on values with these specs, under the contract of `farside.ops.binding.bind`."""

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> Kernel | None:
        """`Op.inplace` for values with these specs. If it raises, it has written nothing. None means a new value."""

    def demand(self, op: Op) -> Callable[..., int] | None:
        """`Op.demand` for this back end's values. With None, the op's outputs are counted only after it has run."""

    def accept(self, value: Any) -> Any:
        """A value from any device of this worker, in a form that this back end takes. It may wait for a copy.

        A `Resource` never leaves its device, and is returned as it is.
        """
