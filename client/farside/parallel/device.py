"""The parallel device: a custom device like any other, whose three methods see only tensors and an `Operation`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from farside.array_api.by_name import execute
from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, plain, shaped
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.ops.collectives import check_equal_shapes, shares
from farside.ops.shapes import one_axis
from farside.parallel.by_copies import BY_COPIES
from farside.parallel.custom import CustomDevice
from farside.parallel.operation import Operation
from farside.parallel.parts import take_apart
from farside.runtime.devices import Device, DeviceLike, RemoteDevice
from farside.runtime.scopes import device as device_scope

_NUMBERS = itertools.count()


class ParallelDevice(CustomDevice):
    """One device made of several. A tensor on it has a component on each, and an op on it runs once on each.

    It is a scope, and can be given wherever a device can. An ordinary tensor is replicated when an op on it needs one.
    """

    def __init__(self, devices: Iterable[DeviceLike]) -> None:
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise DTypeError(f"a parallel device takes a list of devices or of their names, not {devices!r}")
        self.devices = tuple([_find(name) for name in devices])
        if not self.devices:
            raise InvalidArgumentError("a parallel device needs at least one device")
        if twice := next((device for device in self.devices if self.devices.count(device) > 1), None):
            raise InvalidArgumentError(f"{twice} is given twice; a partial name means the first device that matches it")
        remote = [device for device in self.devices if isinstance(device, RemoteDevice)]
        if len({device.cluster for device in remote}) > 1:
            raise InvalidArgumentError("the devices of a parallel device must belong to one context")
        self.lockstep = len(remote) == len(self.devices)
        super().__init__(f"/device:PARALLEL:{next(_NUMBERS)}")

    def __repr__(self) -> str:
        return f"ParallelDevice({[str(device) for device in self.devices]})"

    @property
    def device_ids(self) -> Tensor:
        """The scalar that is 0 on the first component, 1 on the second, and so on."""
        ids: Tensor = execute("component_index", device=self)
        return ids

    def pack(self, tensors: Iterable[TensorLike]) -> Tensor:
        """One tensor from one for each component, which is copied there if need be. They must share dtype and rank."""
        if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
            raise DTypeError("pack takes a list with one tensor for each component; to divide one tensor, use split")
        items = list(tensors)
        if len(items) != len(self.devices):
            raise InvalidArgumentError(f"pack needs {len(self.devices)} tensors, one for each device, not {len(items)}")
        parts = [
            item.to_device(device) if isinstance(item, Tensor) else asarray(item, device=device)
            for item, device in zip(items, self.devices, strict=True)
        ]
        packed: Tensor = execute("pack", *parts, device=self)
        return packed

    def unpack(self, t: TensorLike, /) -> list[Tensor]:
        """The components of a tensor, each an ordinary tensor on its device. Nothing moves or is waited for.

        It works after a worker is lost, for a variable too. That worker's component then raises when it is used.
        """
        if not isinstance(t, Tensor) or t.device is not self:
            t = asarray(t, device=self)
        return take_apart(t, self.devices)

    def split(self, t: TensorLike, /, axis: int = 0) -> Tensor:
        """Deal out a tensor along an axis, in runs. Where it does not divide, the first components get one more."""
        whole = shaped(t)
        before = (slice(None),) * one_axis(plain(axis), whole.ndim)
        length = whole.shape[axis]
        if length is None:
            raise InvalidArgumentError(f"axis {axis} of shape {whole.shape} has no one length to split")
        on_each = isinstance(whole, Tensor) and whole.device is self
        sources: Sequence[Any] = self.unpack(whole) if on_each else [whole] * len(self.devices)
        runs = shares(length, len(self.devices))
        return self.pack([source[(*before, run)] for source, run in zip(sources, runs, strict=True)])

    # The protocol

    def execute(self, op: Operation, inputs: list[list[Tensor]]) -> Sequence[Sequence[Tensor]]:
        if op.name not in _COLLECTIVE:
            return op.run(inputs, self.devices)
        if op.name == "component_index":
            return [[asarray(index, device=device) for index, device in enumerate(self.devices)]]
        attrs = _from_all_shapes(op, [[part.shape for part in parts] for parts in inputs])
        if self.lockstep:
            return op.run(inputs, self.devices, **attrs)
        return BY_COPIES[op.name](self.devices, *inputs, **op.attrs)

    def copy_on(self, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor] * len(self.devices)  # each device fetches it as it would any input, and keeps its copy

    def copy_off(self, parts: list[Tensor]) -> Tensor:
        raise InvalidArgumentError(
            f"a tensor on {self} has a value for each component, so it cannot be read or used on another device; "
            "take its components with unpack(), as in tensor.device.unpack(tensor)[0]"
        )


_COLLECTIVE = frozenset({*BY_COPIES, "component_index"})


def _find(name: DeviceLike) -> Device:
    with device_scope(None), device_scope(name) as device:
        if device is None:
            raise InvalidArgumentError(f"{name!r} names no device; write a name such as '/job:worker/task:0'")
        return device


def _from_all_shapes(op: Operation, shapes: list[list[tuple[int, ...]]]) -> dict[str, Any]:
    """Check a collective, and give the attributes that no one component could work out."""
    if op.name == "all_reduce":
        for row in shapes:
            check_equal_shapes(row)
    elif op.name == "broadcast":
        return {"shape": shapes[0][op.attrs["source"]]}
    elif op.name == "all_gather":
        axis = one_axis(op.attrs["axis"], len(shapes[0][0]))
        if len({shape[:axis] + shape[axis + 1 :] for shape in shapes[0]}) > 1:
            raise InvalidArgumentError(f"shapes {', '.join(map(str, shapes[0]))} may differ only along axis {axis}")
        return {"length": sum(shape[axis] for shape in shapes[0])}
    return {}
