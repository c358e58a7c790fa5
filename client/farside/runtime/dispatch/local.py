"""Running an op on the client's own device."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import numpy as np

from farside.core.call_site import current_site
from farside.core.dtypes import Array, DType
from farside.core.errors import InvalidArgumentError, UnimplementedError, translate
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import attrs_key
from farside.ops.binding import bind, is_exclusive
from farside.ops.environment import Resource
from farside.ops.table import Kernel, Op, infer_outputs
from farside.runtime.call import Call
from farside.runtime.devices import LOCAL
from farside.runtime.handles import Handle, LocalHandle

_MAX_KERNELS = 2048
_KERNELS: dict[Hashable, tuple[Kernel, tuple[TensorSpec, ...], bool]] = {}


class LocalEnvironment:
    """The `Environment` of the client's own device, which has no peers, no memory limit and no queue to cancel."""

    device_name = LOCAL.name
    threads = 1
    is_the_clients = True
    bind = staticmethod(bind)

    def __init__(self) -> None:
        self.shared: MutableMapping[str, Any] = weakref.WeakValueDictionary()

    @property
    def data_dir(self) -> str | None:
        return os.getcwd()

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> Kernel | None:
        return op.inplace

    def join(self) -> tuple[int, int, int]:
        raise UnimplementedError("the client listens on no port, so its device cannot exchange tensors inside an op")

    def send(self, peer: int, slot: int, value: Array) -> None:
        self.join()

    def receive(self, peer: int, slot: int) -> Any:
        self.join()

    def aim(self, slot: int, into: Array) -> None:
        self.join()

    def preview(self, peer: int, slot: int, nbytes: int) -> Any:
        self.join()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def reserve(self, nbytes: int) -> None:
        pass

    def hold(self, value: Array) -> None:
        pass

    def running_code(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_cancelled(self) -> None:
        pass


_ENVIRONMENT = LocalEnvironment()


def check_in_place(call: Call, outputs: Sequence[TensorSpec]) -> None:
    target, result = call.inputs[0].spec, outputs[0]
    if result.dtype != target.dtype:
        raise translate(TypeError(f"in-place {call.op.name} gives {result.dtype}, but the target is {target.dtype}"))
    if not result.accepts(target.shape, target.dtype):
        raise InvalidArgumentError(f"in-place {call.op.name} gives shape {result.shape}, not {target.shape}")


def _kernel(call: Call, inputs: Sequence[LocalHandle]) -> tuple[Kernel, tuple[TensorSpec, ...], bool]:
    key = (call.op, attrs_key(call.attrs), *[handle.spec._key for handle in inputs])
    entry = _KERNELS.get(key)
    if entry is None:
        specs = [handle.spec for handle in inputs]
        outputs, multiple = infer_outputs(call.op, specs, call.attrs)
        if len(_KERNELS) >= _MAX_KERNELS:
            _KERNELS.clear()
        entry = _KERNELS[key] = (bind(call.op, specs, call.attrs, outputs, multiple), outputs, multiple)
    return entry


def _write(call: Call, kernel: Kernel, arrays: list[Any], shared: bool) -> LocalHandle:
    """Run an in-place op whose target's memory is to change."""
    if not arrays[0].flags.writeable:
        raise InvalidArgumentError("this tensor shares the memory of a read-only array; make it with copy=True")
    if call.op.inplace is None:
        arrays[0][...] = kernel(*arrays)
    else:
        call.op.inplace(*arrays, **call.attrs)
    return LocalHandle(arrays[0], shared=shared)


def _compute(call: Call, inputs: Sequence[LocalHandle]) -> tuple[Handle, ...]:
    kernel, outputs, multiple = _kernel(call, inputs)
    arrays = [handle.array for handle in inputs]
    if call.target is not None:
        check_in_place(call, outputs)
        if inputs[0].shared or (call.reuse and is_exclusive(arrays, ordered=call.op.ordered)):
            return (_write(call, kernel, arrays, inputs[0].shared),)
    results = kernel(_ENVIRONMENT, *arrays) if call.op.stateful else kernel(*arrays)
    results = results if multiple else [results]
    for handle in inputs:
        if handle.shared:
            results = [
                result.copy()
                if not isinstance(result, Resource) and (result is handle.array or _overlap(result, handle.array))
                else result
                for result in results
            ]
    return tuple([LocalHandle(result) for result in results])


def _overlap(result: Array, array: Array) -> bool:
    return result.base is not None and np.may_share_memory(result, array)


def run_locally(call: Call, inputs: Sequence[LocalHandle]) -> tuple[Handle, ...]:
    if call.op.stateful:  # it may keep an input, which must then not be the caller's memory
        inputs = [LocalHandle(handle.read()) if handle.shared else handle for handle in inputs]
    try:
        with np.errstate(all="ignore"):
            return _compute(call, inputs)
    except Exception as cause:
        error = translate(cause)
        error.op = error.op or call.op.name
        error.device = LOCAL.name
        error.call_site = error.call_site or current_site()
        raise error from (cause if call.op.version and error is not cause else cause.__cause__)
