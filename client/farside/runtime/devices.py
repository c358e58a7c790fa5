"""Devices, and finding the one that a name means."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any, TypeAlias

from farside.core.device_spec import DeviceSpec
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.runtime.lifetime import Lifetime


class Device:
    """A place where tensors live and ops run. There is one object for each, and `str()` gives its full name."""

    is_local = False
    _lays_out = False  # a tensor here is one array that is divided among the members, and its handle has a `layout`

    def __init__(self, name: str) -> None:
        self.name = name
        self.spec = DeviceSpec.parse(name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name}>"

    def __copy__(self) -> Device:
        return self

    def __deepcopy__(self, memo: Any) -> Device:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_device, (self.name,)

    def _member_devices(self) -> Sequence[Device]:
        """The devices that run the ops which are placed on this one, as far as they are known."""
        return (self,)

    def _has_components(self) -> bool:
        """Whether a tensor here is a separate value on each member, with its own indices and random numbers."""
        return False


class LocalDevice(Device):
    is_local = True


class DeviceSet:
    """The devices of one context, and the settings that choose among them."""

    def __init__(self, placement: str) -> None:
        self.lifetime = Lifetime()
        self.placement = placement
        self.default_device: Device | None = None
        self.soft_placement = False
        self.downloads = "warn"
        self.warned: set[tuple[str, int]] = set()  # the lines whose downloads there has been a warning about
        # These two are replaced, in this order, so they are read without a lock.
        self.devices: tuple[Device, ...] = ()
        self.resolved: dict[Any, Device] = {}

    def replace_devices(self, devices: tuple[Device, ...]) -> None:
        self.devices = devices
        self.resolved = {}


DeviceLike: TypeAlias = Device | DeviceSpec | str

LOCAL = LocalDevice("/job:localhost/replica:0/task:0/device:CPU:0")
# The virtual devices that can be asked for by name.
VIRTUAL: MutableMapping[str, Device] = weakref.WeakValueDictionary()
# The contexts that are open in this process. The newest is the current one.
OPEN: list[DeviceSet] = []


def current_devices() -> DeviceSet | None:
    newest = OPEN[-1:]
    return newest[0] if newest else None


def all_devices() -> list[Device]:
    """The client's own device, then those of the current context."""
    context = current_devices()
    return [LOCAL, *(context.devices if context else ())]


def as_spec(name: DeviceSpec | str) -> DeviceSpec:
    if isinstance(name, DeviceSpec):
        return name
    if not isinstance(name, str):
        raise DTypeError(f"a device is given by a name such as '/job:worker/task:0' or by tensor.device, not {name!r}")
    return DeviceSpec.parse(name)


def _first_match(spec: DeviceSpec, remote: tuple[Device, ...]) -> Device | None:
    # "/cpu:0" means the client, as in TensorFlow. "/task:0" means a worker, although the client is a task 0 too.
    ordered: tuple[Device, ...] = (LOCAL, *remote) if spec.task is None else (*remote, LOCAL)
    return next((device for device in ordered if spec.matches(device.spec)), None)


def resolve_device(name: DeviceLike, context: DeviceSet | None = None) -> Device:
    """The first device that matches a name, in the given context or else the current one."""
    if isinstance(name, Device):
        return name
    context = context or current_devices()
    if context is not None and isinstance(name, str | DeviceSpec) and (known := context.resolved.get(name)):
        return known
    spec = as_spec(name)
    if VIRTUAL and (virtual := VIRTUAL.get(str(spec))):
        return virtual
    remote: tuple[Device, ...] = ()
    resolved = {}
    if context is not None:
        context.lifetime.check_open()
        resolved = context.resolved  # read first: an update replaces the devices and then this
        remote = context.devices
    device = _first_match(spec, remote)
    if device is None and context is not None and context.soft_placement:
        device = _first_match(DeviceSpec(job=spec.job, replica=spec.replica, task=spec.task), remote)
    if device is None:
        names = ", ".join(map(str, (LOCAL, *remote, *VIRTUAL)))
        hint = "" if context else "; no context is open, so call farside.connect() first"
        raise InvalidArgumentError(f"no device matches {str(spec)!r}; the devices are {names}{hint}")
    if len(resolved) < 1024:
        resolved[name] = device
    return device
