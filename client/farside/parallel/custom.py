"""The protocol for a custom device, and what fits one into dispatch.

A custom device keeps each of its tensors as a list of tensors on other devices, its parts. It has three methods, which
run with no device in scope, and unseen by any tape or trace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, wrap
from farside.core.call_site import current_site
from farside.core.device_spec import DeviceSpec
from farside.core.errors import DTypeError, FarsideError, InvalidArgumentError
from farside.ops.collectives import PACK, UNPACK, UNREPLICATE, check_equal_shapes
from farside.ops.table import OPS, infer_outputs
from farside.parallel.operation import Operation, replicas
from farside.parallel.parts import PartsHandle, take_apart
from farside.runtime import (
    Call,
    Device,
    DeviceLike,
    Handle,
    RemoteDevice,
    Repeats,
    VirtualDevice,
    apply,
    as_spec,
    check_in_place,
    context_of_inputs,
    copy_to,
    dispatch_call,
    members_named,
    register_virtual,
    resolve_device,
    scopes,
)

_METHODS = ("execute", "copy_on", "copy_off")


class DeviceProtocol(Protocol):
    def execute(self, op: Operation, inputs: list[list[Tensor]]) -> Sequence[Sequence[Tensor]]:
        """The parts of each output of an op, given the parts of each input."""

    def copy_on(self, tensor: Tensor) -> Sequence[Tensor]:
        """The parts that stand for a tensor from elsewhere, which is about to be an input."""

    def copy_off(self, parts: list[Tensor]) -> Tensor:
        """The one tensor that these parts stand for, when it is read or used on another device."""


class CustomDevice(VirtualDevice, DeviceProtocol):
    """The base class of a device of your own, and the type that `register_device` returns.

    A subclass defines `execute`, `copy_on` and `copy_off`. Use an instance wherever a device is accepted, or in a
    `with` block to place ops on it. Its name stays taken for as long as the instance lives.

    Pass `devices` only if every tensor has one part on each of them, and `execute` runs each op once on all of them.
    That enables `pack`, `unpack` and collectives, and gives each part its own random stream.
    """

    def __init__(self, name: DeviceSpec | str, *, devices: Iterable[DeviceLike] | None = None) -> None:
        _check_methods(self)
        self.devices = () if devices is None else members_named(devices)
        self._lockstep = bool(self.devices) and all(isinstance(device, RemoteDevice) for device in self.devices)
        spec = as_spec(name)
        if spec.device_type in (None, "CPU", "GPU", "TPU") or spec.device_index is None:
            raise InvalidArgumentError(
                f"a custom device needs a type of its own and an index, as in '/device:CUSTOM:0', not {str(spec)!r}"
            )
        super().__init__(register_virtual(self, spec))

    def __enter__(self) -> Self:
        scopes.enter(self, spec=DeviceSpec(), device=self, by_name=False)
        return self

    def __exit__(self, *exc_info: object) -> None:
        scopes.leave(self)

    def pack(self, tensors: Iterable[TensorLike]) -> Tensor:
        """Combine one tensor for each of `self.devices` into a single tensor on this device.

        The nth tensor becomes the nth component, and is copied to the nth device if it is elsewhere. The tensors must
        have the same dtype and number of dimensions, but their shapes may differ.
        """
        if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
            raise DTypeError("pack takes a list with one tensor for each component; to divide one tensor, use split")
        self._check_has_devices("pack")
        items = list(tensors)
        if len(items) != len(self.devices):
            raise InvalidArgumentError(f"pack needs {len(self.devices)} tensors, one for each device, not {len(items)}")
        parts = [
            item.to_device(device) if isinstance(item, Tensor) else asarray(item, device=device)
            for item, device in zip(items, self.devices, strict=True)
        ]
        return wrap(apply(PACK, parts, {}, self)[0])

    def unpack(self, t: TensorLike) -> list[Tensor]:
        """The components of a tensor, each an ordinary tensor on its device. Nothing moves or is waited for.

        It works after a worker is lost, for a variable too. That worker's component then raises when it is used.
        """
        self._check_has_devices("unpack")
        if not isinstance(t, Tensor) or t.device is not self:
            t = asarray(t, device=self)
        return take_apart(t, self.devices)

    def _passes_ops_on(self) -> None:
        """Say that `execute` does nothing else, so that it need not be asked about an op twice."""
        self._repeats = Repeats(replicas)

    def _check_has_devices(self, method: str) -> None:
        if not self.devices:
            raise InvalidArgumentError(f"{method} needs to know where the parts are; give {self} its devices=")

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        try:
            if self._home_of(call) is not self:
                inputs = tuple([self._take_off(x) if self._owns(x) else x for x in call.inputs])
                return dispatch_call(dataclasses.replace(call, inputs=inputs, reuse=False))
            if call.op is PACK:
                return (PartsHandle(self, call.inputs),)
            if call.op is UNPACK:
                parts = self._parts(call.inputs[0])
                return tuple([copy_to(part, part.device) for part in parts]) if call.attrs.get("fresh") else parts
            if call.op is UNREPLICATE:
                return (_sum_on(self._parts(call.inputs[0]), call.attrs["to"]),)
            return self._run(call)
        except FarsideError as error:
            if error.op is None and error.device is None:
                error.op, error.device, error.call_site = call.op.name, self.name, error.call_site or current_site()
            raise

    def _member_devices(self) -> Sequence[Device]:
        return self.devices

    def _has_components(self) -> bool:
        return bool(self.devices)

    def _copy_on_gradient(self, gradient: Handle, source: Device) -> Handle:
        return apply(UNREPLICATE, (gradient,), {"to": source.name}, self)[0]

    def _output_devices(self, call: Call) -> list[Device] | None:
        if call.op is PACK:
            return [self]
        if call.op is UNPACK or call.op is UNREPLICATE:
            return [resolve_device(name) for name in call.attrs.get("devices") or (call.attrs["to"],)]
        home = self._home_of(call)
        return (
            None if home is self else [home] * len(infer_outputs(call.op, [x.spec for x in call.inputs], call.attrs)[0])
        )

    def _owns(self, handle: Handle) -> bool:
        return isinstance(handle, PartsHandle) and handle.device is self

    def _run(self, call: Call) -> tuple[Handle, ...]:
        repeats: Repeats | None = self._repeats
        if repeats and (repeated := repeats.issue(self, call, scopes.SCOPE.get(), surely=True)) is not None:
            return repeated
        first = call.inputs[0] if call.reuse and self._lockstep else None
        op = Operation(call, isinstance(first, PartsHandle) and first.alone())
        results = self.execute(op, [[wrap(part) for part in self._parts(handle)] for handle in call.inputs])
        if not isinstance(results, list | tuple):
            raise DTypeError(f"execute must return a list with the parts of each output, not {type(results).__name__}")
        outputs = tuple([PartsHandle(self, _handles(parts, "execute, for each output,")) for parts in results])
        if call.target is not None:
            for before, after in zip(self._parts(call.inputs[0]), outputs[0].parts, strict=False):
                check_in_place(Call(call.op, (before,), {}), (after.spec,))
        if repeats and op._joint:
            repeats.learn(self, call, op._joint(), outputs)
        return outputs

    def _parts(self, handle: Handle) -> tuple[Handle, ...]:
        if isinstance(handle, PartsHandle):
            if handle.device is self:
                return handle.parts
            if self._lies_under(handle):
                return self._parts(handle.device._take_off(handle))
        return _handles(self.copy_on(wrap(handle)), "copy_on")

    def _lies_under(self, handle: Handle) -> bool:
        return isinstance(handle, PartsHandle) and (handle.device is self or any(map(self._lies_under, handle.parts)))

    def _take_off(self, handle: Handle) -> Handle:
        with scopes.within(scopes.SCOPE.get().bare()):
            tensor = self.copy_off([wrap(part) for part in self._parts(handle)])
            if not isinstance(tensor, Tensor) or tensor.device is self:
                raise DTypeError(f"copy_off must return a tensor on another device, not {type(tensor).__name__}")
            return tensor._handle()


def _check_methods(device: Any) -> None:
    methods = {name: getattr(device, name, None) for name in _METHODS}
    if missing := [
        name
        for name, method in methods.items()
        if not callable(method) or getattr(method, "__func__", None) is getattr(DeviceProtocol, name)
    ]:
        raise DTypeError(
            f"a device needs the methods {', '.join(_METHODS)}; {type(device).__name__} lacks {', '.join(missing)}"
        )


def _handles(parts: Any, source: str) -> tuple[Handle, ...]:
    if isinstance(parts, list | tuple) and all([isinstance(part, Tensor) for part in parts]):  # noqa: C419 (faster)
        return tuple([part._handle() for part in parts])
    raise DTypeError(f"{source} must give a list of tensors, not {type(parts).__name__}")


def _sum_on(parts: Sequence[Handle], name: str) -> Handle:
    """The gradient of a tensor that was copied on, from the parts of its copy's gradient."""
    check_equal_shapes([part.spec.shape for part in parts])
    home = resolve_device(name, context_of_inputs(parts))
    where = parts[0].device if home.is_local else home  # so that one tensor comes to the client, not all of them
    total, *rest = [part if part.device is where else copy_to(part, where) for part in parts]
    for part in rest:
        (total,) = dispatch_call(Call(OPS["add"], (total, part), {}, where))
    return total if rest and where is home else copy_to(total, home)


class _Registered(CustomDevice):
    def __init__(self, name: DeviceSpec | str, device: DeviceProtocol, devices: Iterable[DeviceLike] | None) -> None:
        self._device = device
        super().__init__(name, devices=devices)

    def execute(self, op: Operation, inputs: list[list[Tensor]]) -> Sequence[Sequence[Tensor]]:
        return self._device.execute(op, inputs)

    def copy_on(self, tensor: Tensor) -> Sequence[Tensor]:
        return self._device.copy_on(tensor)

    def copy_off(self, parts: list[Tensor]) -> Tensor:
        return self._device.copy_off(parts)


_KEPT: list[CustomDevice] = []  # their callers may hold only the name


def register_device(
    name: DeviceSpec | str, device: DeviceProtocol, *, devices: Iterable[DeviceLike] | None = None
) -> CustomDevice:
    """Make an object with `execute`, `copy_on` and `copy_off` into a device, under a name such as "/device:CUSTOM:0".

    The name works wherever a device's does, for the rest of the process. So does the result, which is also a scope.
    """
    if isinstance(device, type):
        raise DTypeError(f"register an instance of {device.__name__}, not the class")
    _check_methods(device)
    _KEPT.append(registered := _Registered(name, device, devices))
    return registered
