"""Naming a device that is made of others, and finding those."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from farside.core.device_spec import DeviceSpec
from farside.core.errors import AlreadyExistsError, DTypeError, InvalidArgumentError
from farside.runtime import scopes
from farside.runtime.devices import LOCAL, VIRTUAL, Device, DeviceLike
from farside.runtime.workers.device import RemoteDevice

_CLIENT = dataclasses.replace(LOCAL.spec, device_type=None, device_index=None)


def register_virtual(device: Device, spec: DeviceSpec) -> str:
    """Let a device be found by this name for as long as it lives, and give its full name."""
    name = str(_CLIENT.merge(spec))
    if name in VIRTUAL:
        raise AlreadyExistsError(f"a device named {name} exists already; choose another type or index")
    VIRTUAL[name] = VIRTUAL[str(spec)] = device
    return name


def members_named(names: Iterable[DeviceLike]) -> tuple[Device, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise DTypeError(f"devices must be a list of devices or of their names, not {names!r}")
    devices = tuple([_find(name) for name in names])
    if not devices:
        raise InvalidArgumentError("a device that is made of others needs at least one")
    if twice := next((device for device in devices if devices.count(device) > 1), None):
        raise InvalidArgumentError(f"{twice} is given twice; a partial name means the first device that matches it")
    if len({device.context for device in devices if isinstance(device, RemoteDevice)}) > 1:
        raise InvalidArgumentError("the components of a device must belong to one context")
    return devices


def _find(name: DeviceLike) -> Device:
    with scopes.restored(), scopes.device(None), scopes.device(name) as device:
        if device is None:
            raise InvalidArgumentError(f"{name!r} names no device; write a name such as '/job:worker/task:0'")
        return device
