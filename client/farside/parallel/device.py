"""The parallel device: each op runs once on each of its components."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from farside.array_api.by_name import execute
from farside.array_api.tensor import Tensor
from farside.core.errors import AxisError, DTypeError, InvalidArgumentError
from farside.parallel.custom import CustomDevice

if TYPE_CHECKING:
    from farside.array_api.tensor import TensorLike
    from farside.parallel.operation import Operation
    from farside.runtime import DeviceLike

_NUMBERS = itertools.count()


class ParallelDevice(CustomDevice):
    """One device made of several. A tensor on it has a component on each, and an op on it runs once on each.

    It is a scope, and can be given wherever a device can. An ordinary tensor is replicated when an op on it needs one.
    """

    def __init__(self, devices: Iterable[DeviceLike]) -> None:
        if devices is None:
            raise DTypeError("a parallel device takes a list of devices or of their names, not None")
        super().__init__(f"/device:PARALLEL:{next(_NUMBERS)}", devices=devices)
        if type(self).execute is ParallelDevice.execute and type(self).copy_on is ParallelDevice.copy_on:
            self._passes_ops_on()

    def __repr__(self) -> str:
        return f"ParallelDevice({[str(device) for device in self.devices]})"

    @property
    def device_ids(self) -> Tensor:
        """The scalar that is 0 on the first component, 1 on the second, and so on."""
        ids: Tensor = execute("component_index", device=self)
        return ids

    def split(self, t: TensorLike, axis: int = 0) -> Tensor:
        """Cut a tensor along `axis` into consecutive pieces, one for each component, and `pack` them.

        If the length does not divide evenly, the first pieces are longer by one: 7 rows on 3 devices give 3, 2 and 2.
        """
        whole, count = t if isinstance(t, Tensor) else np.asarray(t), len(self.devices)
        try:
            axis = operator.index(axis)
        except TypeError:
            raise DTypeError(f"axis must be an integer, not {axis!r}") from None
        if not -whole.ndim <= axis < whole.ndim:
            raise AxisError(f"axis {axis} is out of range for a tensor of {whole.ndim} dimensions")
        length = whole.shape[axis]
        if length is None:
            raise InvalidArgumentError(f"axis {axis} of shape {whole.shape} has no one length to split")
        on_each = isinstance(whole, Tensor) and whole.device is self
        sources: Sequence[Any] = self.unpack(whole) if on_each else [whole] * count
        before, (size, extra) = (slice(None),) * (axis % whole.ndim), divmod(length, count)
        runs = itertools.pairwise([n * size + min(n, extra) for n in range(count + 1)])
        return self.pack([source[(*before, slice(*run))] for source, run in zip(sources, runs, strict=True)])

    # The protocol

    def execute(self, op: Operation, inputs: list[list[Tensor]]) -> Sequence[Sequence[Tensor]]:
        return op.run(inputs, self.devices)

    def copy_on(self, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor] * len(self.devices)  # each device fetches it as it would any input, and keeps its copy

    def copy_off(self, parts: list[Tensor]) -> Tensor:
        raise InvalidArgumentError(
            f"a tensor on {self} has a value for each component, so it cannot be read or used on another device; "
            "take its components with unpack(), as in tensor.device.unpack(tensor)[0]"
        )
