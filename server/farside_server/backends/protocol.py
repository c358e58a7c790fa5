"""What the worker asks of the array library that computes on a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from farside.core.tensor_spec import TensorSpec
from farside.ops.table import Attrs, Kernel, Op


class Backend(Protocol):
    """Computes on a device. Several threads may call it at once.

    A value on the device is an ndarray, as uploads and transfers arrive, or an object of the back end's own with
    `shape`, a NumPy `dtype`, `nbytes` and `__array__`. Every function that a back end returns must take both.
    """

    # Whether an op on a few kilobytes is sure to take only microseconds. If so, the worker may run it on the thread
    # that received it, which reads no other message meanwhile.
    small_ops_are_quick: bool
    # Whether its values are all ndarrays, and its kernels the op table's, so that ops can be run in blocks.
    fuses: bool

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
