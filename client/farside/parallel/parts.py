"""A tensor on a custom device, which is a row of tensors on other devices."""

from __future__ import annotations

from collections.abc import Sequence

from farside.array_api.tensor import Tensor, wrap
from farside.array_api.variable import Variable, variable_of
from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.ops.collectives import UNPACK, common_spec
from farside.runtime import SCOPE, Device, Handle, Row, VirtualDevice, apply


class PartsHandle(Row):
    __slots__ = ()

    def __init__(self, device: VirtualDevice, parts: Sequence[Handle]) -> None:
        super().__init__(device, common_spec(*[part.spec for part in parts]), _key(parts), None, tuple(parts))

    def known_spec(self, timeout: float | None = None) -> TensorSpec:
        """Dimensions in which the parts differ stay None."""
        if self.key is None:
            self.spec = common_spec(*[part.known_spec(timeout) for part in self.parts])
            self.key = _key(self.parts)
        return self.spec

    def read(self, timeout: float | None = None) -> Array:
        return self.device._take_off(self).read(timeout)


def _key(parts: Sequence[Handle]) -> str | None:
    return None if any(part.spec.nbytes is None for part in parts) else "".join([part.spec._key for part in parts])


def take_apart(tensor: Tensor, devices: Sequence[Device]) -> list[Tensor]:
    """The parts of a tensor, which are on `devices`. Unless a tape or a trace is looking, no op is issued for them."""
    attrs = {"devices": tuple([device.name for device in devices]), "fresh": bool(SCOPE.get().interceptors)}
    try:
        return [wrap(part) for part in apply(UNPACK, (tensor,), attrs, tensor.device)]
    except UnavailableError:
        if replicas := _surviving_replicas(tensor):
            return replicas
        raise


def _surviving_replicas(variable: Tensor) -> list[Tensor]:
    """A variable's replicas, read one by one, or nothing if none can be. One out of reach raises when it is used."""
    if not isinstance(variable, Variable) or not isinstance(variable._resource, PartsHandle):
        return []
    replicas: list[Tensor] = []
    for part in variable._resource.parts:
        replica = variable_of(part, variable.name)
        try:
            replicas.append(wrap(replica._handle()))
        except UnavailableError:
            replicas.append(replica)
    return [] if all(isinstance(replica, Variable) for replica in replicas) else replicas
