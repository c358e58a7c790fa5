"""Devices, and finding the one that a name means."""

from __future__ import annotations

import weakref
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

from farside.core.device_spec import DeviceSpec
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.runtime.registry import current_cluster

if TYPE_CHECKING:
    from farside.runtime.call import Call
    from farside.runtime.cluster import Cluster
    from farside.runtime.handles import Handle
    from farside.runtime.link import Link


class Device:
    """A place where tensors live and ops run. There is one object for each, and `str()` gives its full name."""

    is_local = False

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


class LocalDevice(Device):
    is_local = True


class RemoteDevice(Device):
    """A device of a worker. It outlives restarts of the worker and changes of its address."""

    def __init__(self, name: str, cluster: Cluster, link: Link, index: int) -> None:
        super().__init__(name)
        self.cluster = cluster
        self.link = link
        self.index = index  # among the worker's devices


class VirtualDevice(Device):
    """A device made of others. It is the last interceptor of each op placed on it or given one of its values."""

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        raise NotImplementedError


DeviceLike: TypeAlias = Device | DeviceSpec | str

LOCAL = LocalDevice("/job:localhost/replica:0/task:0/device:CPU:0")
# The virtual devices that can be asked for by name.
VIRTUAL: MutableMapping[str, VirtualDevice] = weakref.WeakValueDictionary()


def all_devices() -> list[Device]:
    """The client's own device, then those of the current context."""
    cluster = current_cluster()
    return [LOCAL, *(cluster.devices if cluster else ())]


def as_spec(name: DeviceSpec | str) -> DeviceSpec:
    if isinstance(name, DeviceSpec):
        return name
    if not isinstance(name, str):
        raise DTypeError(f"a device is given by a name such as '/job:worker/task:0' or by tensor.device, not {name!r}")
    return DeviceSpec.parse(name)


def _first_match(spec: DeviceSpec, remote: tuple[RemoteDevice, ...]) -> Device | None:
    # "/cpu:0" means the client, as in TensorFlow. "/task:0" means a worker, although the client is a task 0 too.
    ordered: tuple[Device, ...] = (LOCAL, *remote) if spec.task is None else (*remote, LOCAL)
    return next((device for device in ordered if spec.matches(device.spec)), None)


def resolve_device(name: DeviceLike, cluster: Cluster | None = None) -> Device:
    """The first device that matches a name, in the given context or else the current one."""
    if isinstance(name, Device):
        return name
    cluster = cluster or current_cluster()
    if cluster is not None and isinstance(name, str | DeviceSpec) and (known := cluster.resolved.get(name)):
        return known
    spec = as_spec(name)
    if VIRTUAL and (virtual := VIRTUAL.get(str(spec))):
        return virtual
    remote: tuple[RemoteDevice, ...] = ()
    resolved = {}
    if cluster is not None:
        cluster.check_open()
        resolved = cluster.resolved  # read first: an update replaces the devices and then this
        remote = cluster.devices
    device = _first_match(spec, remote)
    if device is None and cluster is not None and cluster.soft_placement:
        device = _first_match(DeviceSpec(job=spec.job, replica=spec.replica, task=spec.task), remote)
    if device is None:
        names = ", ".join(map(str, (LOCAL, *remote, *VIRTUAL)))
        hint = "" if cluster else "; no context is open, so call farside.connect() first"
        raise InvalidArgumentError(f"no device matches {str(spec)!r}; the devices are {names}{hint}")
    if len(resolved) < 1024:
        resolved[name] = device
    return device
