"""The memory behind a client's torch tensors, and the copies that lead into and out of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from farside.core.dtypes import BY_NAME
from farside.core.errors import InvalidArgumentError, OutOfRangeError
from farside.core.tensor_spec import TensorSpec
from farside.ops.aten.views import View
from farside.ops.environment import Environment, Resource
from farside.ops.table import Kernel
from farside_server.backends.torch.values import Value, to_tensor, torch_dtype


class Storage(Resource):
    """Bytes that ops may change. It keeps the tensor as which it was last seen, since the next op often wants that."""

    dtype = BY_NAME["uint8"]  # These two are plain fields, which is quicker than `Resource`'s way.
    shape: Any = ()
    _value: Value | None = None

    def __init__(self, tensor: torch.Tensor, view: View, spec: TensorSpec) -> None:
        self.shape, self.dtype, self._nbytes = spec.shape, spec.dtype, spec.nbytes or 0
        self._last = (view, 0, tensor)  # one field, so that it is right for any thread that reads it

    def _as(self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
        last = self._last[2]
        if last.dtype is dtype and not (self._last[0].conjugated or self._last[0].negated):
            return last.as_strided(shape, strides, offset)
        return last.new_empty(0, dtype=dtype).set_(last.untyped_storage(), offset, shape, strides)

    def seen_as(self, view: View, offset: int) -> torch.Tensor:
        last = self._last
        if last[1] == offset and last[0] == view:
            return last[2]
        extent = _EXTENTS[view]
        if offset < 0 or (extent and offset * view.dtype.itemsize + extent > self._nbytes):
            raise OutOfRangeError(f"a view of {extent} bytes at element {offset} passes its storage's {self._nbytes}")
        tensor = view.flagged(self._as(view.dtype, view.shape, view.strides, offset if extent else 0))
        self._last = (view, offset, tensor)
        return tensor

    @property
    def array(self) -> Value:
        if self._value is None:
            self._value = Value(self._as(torch.uint8, (self._nbytes,), (1,), 0))
        return self._value


class Saved(Storage):
    """What an op saves for its backward pass, where the kernel gives another shape or dtype than the meta kernel."""

    def __init__(self, actual: torch.Tensor, view: View) -> None:
        promised = view.empty(actual.device)
        super().__init__(promised.copy_(actual) if actual.shape == view.shape else promised.zero_(), view, view.spec)
        self.actual = actual


class _Extents(dict[View, int]):
    def __missing__(self, view: View) -> int:
        if len(self) > 4096:
            self.clear()
        return self.setdefault(view, view.extent)


_EXTENTS = _Extents()


def check_storage(value: Any) -> None:
    """An ordinary tensor never changes, and others may see its memory, so no torch op is given one."""
    if not isinstance(value, Storage):
        raise InvalidArgumentError("an input of a torch op is not a torch storage")


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, in C order."""
    copy = torch.empty(tensor.numel() * tensor.element_size(), dtype=torch.uint8, device=tensor.device)
    if tensor.numel():
        copy.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return copy


def adopter(device: torch.device, spec: TensorSpec) -> Kernel:
    def run(env: Environment, value: Any) -> Storage:
        if isinstance(value, Resource):
            raise InvalidArgumentError("only a tensor can be copied into a torch storage")
        if torch_dtype(value.dtype) is None:
            value = value.view(f"int{8 * value.dtype.itemsize}")
        copy = _bytes_of(to_tensor(value, device))
        return Storage(copy, View.of(copy), spec)

    return run


def snapshotter(view: View, spec: TensorSpec) -> Kernel:
    if view.nbytes != spec.nbytes:
        raise InvalidArgumentError(f"a view of {view.nbytes} bytes cannot be copied into a tensor of {spec.nbytes}")
    dtype = torch_dtype(spec.dtype)

    def run(env: Environment, storage: Storage, offset: Any) -> Any:
        check_storage(storage)
        copy = _bytes_of(storage.seen_as(view, int(offset.view(np.int64)[0])))
        if dtype is None:
            return np.asarray(Value(copy)).view(spec.dtype).reshape(spec.shape)
        return Value(copy.view(dtype).view(spec.shape) if len(copy) else copy.new_empty(spec.shape, dtype=dtype))

    return run
