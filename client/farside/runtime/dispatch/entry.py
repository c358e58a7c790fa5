"""The function that places and issues an op, and the ways in to it. Only operators have a way round: `fastpath`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.ops.state import TO_DEVICE
from farside.ops.table import Attrs, Op
from farside.runtime.call import Call
from farside.runtime.context.executor import Executor, current_executor, executor_for
from farside.runtime.context.state import context_of
from farside.runtime.devices import LOCAL, Device, DeviceLike, resolve_device
from farside.runtime.dispatch.fastpath import express
from farside.runtime.dispatch.handing import hand_over
from farside.runtime.dispatch.issue import run_remotely
from farside.runtime.dispatch.local import run_locally
from farside.runtime.dispatch.placement import check_copy, context_of_inputs, default_device, place
from farside.runtime.execution.leftovers import bequeath
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import Handle, LocalHandle, Operand
from farside.runtime.interceptors import VirtualDevice
from farside.runtime.operands import native, to_handles
from farside.runtime.scopes import SCOPE, Scope, within
from farside.runtime.workers.device import RemoteDevice


def dispatch_call(call: Call) -> tuple[Handle, ...]:
    """Give an op to the innermost interceptor, or if there is none, place it and run or issue it."""
    scope = SCOPE.get()
    if scope.interceptors:
        try:
            SCOPE.set(scope.outer())
            return scope.interceptors[0]._intercept(call)
        finally:
            SCOPE.set(scope)
    if (outputs := express(call, scope)) is not None:
        return outputs
    for handle in call.inputs:
        if handle.spec.nbytes is None:
            handle.known_spec()
    if call.op is TO_DEVICE and isinstance(call.device, RemoteDevice):
        call = _from_another_context(call, call.device)
    device = place(call, scope)
    if isinstance(device, RemoteDevice):
        return run_remotely(call, device, scope)
    if isinstance(device, VirtualDevice):
        if call.device is None and scope.device is not None and call.target is None and not call.op.pinned:
            call.device = scope.device
        try:  # `within` would cost a tenth of the op
            SCOPE.set(scope.bare())
            return device._intercept(call)
        finally:
            SCOPE.set(scope)
    return _run_on_client(call, scope)


def _from_another_context(call: Call, device: RemoteDevice) -> Call:
    (handle,) = call.inputs
    if not isinstance(handle, RemoteHandle) or handle.device.context is device.context:
        return call
    handle.wait()
    return Call(TO_DEVICE, (hand_over(handle, device),), {}, device)


def _run_on_client(call: Call, scope: Scope) -> tuple[Handle, ...]:
    context = context_of_inputs(call.inputs)
    if executor := current_executor(scope) if context is None else executor_for(context, scope):
        executor.check_healthy()
    inputs: list[Any] = list(call.inputs)
    if context is not None:
        for position, handle in enumerate(inputs):
            if isinstance(handle, RemoteHandle):
                check_copy(call, handle, LOCAL, scope, context)
                inputs[position] = _download(handle, keep=call.op is not TO_DEVICE)
    return run_locally(call, inputs)


def _download(handle: RemoteHandle, *, keep: bool) -> Handle:
    handle.check()
    copy: Handle | None = handle.copies.get(LOCAL) if handle.copies else None
    if copy is None:
        copy = LocalHandle(handle.read())
        if keep:
            handle.copies = {**(handle.copies or {}), LOCAL: copy}
    return copy


def apply(op: Op, operands: Sequence[Any], attrs: Attrs, device: DeviceLike | None = None) -> tuple[Handle, ...]:
    """Run an op on tensors, handles, NumPy arrays or Python scalars."""
    return dispatch_call(Call(op, to_handles(op, operands, keep=bool(SCOPE.get().interceptors)), attrs, device))


def _holders(operand: Operand) -> int:
    return sys.getrefcount(operand._h)


def _sole_holder() -> int:
    operand = Operand()
    operand._h = Handle()
    return _holders(operand)


_ALONE = _sole_holder()  # measured, because what a call adds to a reference count differs between Python versions


def update(op: Op, target: Operand, operands: Sequence[Any], attrs: Attrs) -> None:
    """Bind `target` to `op(target, *operands)`, computed where it lives, in its buffer if no one else sees that."""
    intercepted = bool(SCOPE.get().interceptors)
    reuse = op.inplace is not None and not intercepted and _holders(target) == _ALONE
    inputs = to_handles(op, (target, *operands), keep=intercepted)
    if reuse:
        inputs[0].copies = None
    try:
        (target._h,) = dispatch_call(Call(op, inputs, attrs, target=target, reuse=reuse))
        bequeath(inputs[0], target._h)
    except BaseException:  # An interrupt may come after the op has been issued.
        bequeath(inputs[0], target._h)
        raise


def from_array(array: Array, device: DeviceLike | None = None, *, share: bool = False) -> Handle:
    """A tensor with the value that the array has now, or with `share`, one that goes on sharing its memory."""
    converted = native(array)
    if not share:
        return apply(TO_DEVICE, (converted,), {}, device)[0]
    target = default_device() if device is None else resolve_device(device)
    if target is not LOCAL:
        raise InvalidArgumentError(f"an array cannot get to {target} without a copy; leave out copy=False")
    if converted.dtype != array.dtype:
        raise InvalidArgumentError("an array in foreign byte order has to be copied; leave out copy=False")
    if executor := current_executor(SCOPE.get()):
        executor.check_healthy()
    return LocalHandle(np.asarray(converted), shared=True)


def copy_to(handle: Handle, device: DeviceLike) -> Handle:
    """An explicit copy, which every placement policy allows."""
    return dispatch_call(Call(TO_DEVICE, (handle,), {}, device))[0]


def device_near(handle: Handle, device: DeviceLike | None) -> Device:
    """The given device, or else the scope's, or else the handle's."""
    if device is None:
        scope = SCOPE.get()
        if scope.device is None:
            return handle.device
        device = scope.spec if scope.by_name and isinstance(scope.device, RemoteDevice) else scope.device
    return resolve_device(device, context_of_inputs((handle,)))


def peek(handle: Handle, ops: Sequence[tuple[Op, Attrs]], timeout: float | None = None) -> Array:
    """Run a chain of ops beside a value and read the result, whatever the scopes and the executor's state."""
    local: Any = handle
    if isinstance(handle, LocalHandle):
        for op, attrs in ops:
            (local,) = run_locally(Call(op, (local,), attrs), (local,))
        return local.read()  # type: ignore[no-any-return]
    scope = Scope()
    if isinstance(handle, RemoteHandle) or handle.device._lays_out:
        handle.wait(timeout)
        member = handle.device._member_devices()[0]
        assert isinstance(member, RemoteDevice)
        scope.executors = (Executor._of(context_of(member), True),)
    with within(scope):
        alias = copy_to(handle, handle.device)  # explicit, so that the tensor does not keep it
        for op, attrs in ops:
            (alias,) = dispatch_call(Call(op, (alias,), attrs))
        return alias.read(timeout)
