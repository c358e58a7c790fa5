"""The mesh as users hold it, and the functions that lay a tensor out on it and tell how it is laid out."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, call, plain
from farside.array_api.variable import Variable
from farside.core.device_spec import DeviceSpec
from farside.core.errors import DTypeError, FailedPreconditionError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.mesh import display
from farside.mesh.dispatch import Dispatcher
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import Layout, runs_of
from farside.ops.shapes import choice, integers
from farside.runtime import (
    SCOPE,
    Device,
    DeviceLike,
    Handle,
    RemoteDevice,
    current_context,
    default_device,
    members_named,
    register_virtual,
    resolve_device,
    scopes,
)

__all__ = ["Mesh", "layout", "shard", "shards"]

_NUMBERS = itertools.count()


class Mesh(Dispatcher):
    """One device made of several, on which a tensor is one array. It is a scope, and goes wherever a device can.

    By default it has the first CPU device of each worker of the current context. `gather` says what becomes of an op
    that has to bring more than 8 MiB together on one device: "warn", "allow" or "refuse".
    """

    def __init__(
        self, devices: Iterable[DeviceLike] | None = None, *, gather: Literal["warn", "allow", "refuse"] = "warn"
    ) -> None:
        choice(gather, "gather", "warn", "allow", "refuse")
        members: Any = members_named(_one_for_each_worker() if devices is None else devices)
        if other := next((device for device in members if not isinstance(device, RemoteDevice)), None):
            raise InvalidArgumentError(f"a mesh is made of workers' devices, and {other} is not one")
        super().__init__(register_virtual(self, DeviceSpec.parse(f"/device:MESH:{next(_NUMBERS)}")), members, gather)

    @property
    def devices(self) -> tuple[Device, ...]:
        return self._members

    def __enter__(self) -> Self:
        scopes.enter(self, spec=DeviceSpec(), device=self, by_name=False)
        return self

    def __exit__(self, *exc_info: object) -> None:
        scopes.leave(self)

    def join(self, tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
        """One tensor whose shards are these, one for each device. Each is copied to its device if it is elsewhere."""
        if isinstance(tensors, Tensor | np.ndarray) or not isinstance(tensors, Iterable):
            raise DTypeError("join takes a list with one tensor for each device; to divide one tensor, use shard")
        items = list(tensors)
        if len(items) != len(self.devices):
            raise InvalidArgumentError(f"join needs {len(self.devices)} tensors, one for each device, not {len(items)}")
        return call("mesh.join", *items, axis=axis, device=self)

    def __repr__(self) -> str:
        gather = "" if self._gather == "warn" else f", gather={self._gather!r}"
        return f"Mesh({[str(device) for device in self.devices]}{gather})"

    def _repr_html_(self) -> str:
        return display.mesh_table(self.name, self.devices)

    def _runs_for(self, spec: TensorSpec) -> list[tuple[int, int, int]]:
        layout = self._policy.default(spec)
        return [(layout.axis or 0, run.start, run.stop) for run in runs_of(layout.sizes)]

    def _layout_table(self, handle: Handle) -> str:
        assert isinstance(handle, MeshHandle)
        return display.layout_table(handle)


def _one_for_each_worker() -> list[Device]:
    context = current_context()
    if context is None:
        raise FailedPreconditionError("a mesh is made of workers, and no context is open; call farside.connect() first")
    first: dict[Any, Device] = {}
    for device in context.devices:
        if device.spec.device_type == "CPU":
            first.setdefault(device.worker, device)
    return list(first.values())


def shard(
    x: TensorLike, mesh: DeviceLike | None = None, axis: int | None = 0, *, sizes: Sequence[int] | None = None
) -> Tensor:
    """`x` on a mesh, split along `axis` into runs of `sizes`, or evenly. With `axis=None` it is replicated.

    Without `mesh` it stays on its own, or else goes to the one in scope.
    """
    if mesh is None:
        mesh = x.device if isinstance(x, Tensor) and isinstance(x.device, Mesh) else default_device()
    if not isinstance(mesh := resolve_device(mesh), Mesh):
        raise InvalidArgumentError(
            f"shard needs a mesh, and {mesh} is not one; give one, or open `with farside.Mesh():`"
        )
    if sizes is not None and len(sizes := integers(plain(sizes), "each size")) != len(mesh.devices):
        raise InvalidArgumentError(f"sizes needs {len(mesh.devices)} numbers, one for each device, not {len(sizes)}")
    if isinstance(x, list | tuple):
        x = asarray(x, device=mesh)
    return call("mesh.shard", x, axis=axis, sizes=sizes, device=mesh)


def _on_mesh(t: Tensor, function: str, *, value: bool = True) -> MeshHandle:
    if not isinstance(t, Tensor):
        raise DTypeError(f"{function} takes a tensor on a mesh, not {type(t).__name__}")
    if not isinstance(t.device, Mesh):
        raise InvalidArgumentError(f"{function} takes a tensor on a mesh, and this one is on {t.device}; see shard")
    handle = t._resource if isinstance(t, Variable) and not value else t._handle()
    if not isinstance(handle, MeshHandle):
        raise FailedPreconditionError(f"a traced tensor has no layout yet; call {function} outside the function")
    return handle


def layout(t: Tensor) -> Layout:
    """How a tensor is divided among its mesh's devices. It waits only where sizes depend on values."""
    return _on_mesh(t, "layout", value=False).layout


def shards(t: Tensor) -> list[Tensor]:
    """What each device holds of a tensor, as ordinary tensors. Nothing moves, and a write to one changes no other."""
    handle = _on_mesh(t, "shards")
    if not SCOPE.get().interceptors:
        return [t._wrapper(part) for part in handle.parts]
    whole, axis = t._wrapper(handle), handle.layout.axis  # by ops, for a tape to see
    keys = [(slice(None),) * (axis or 0) + (slice(run.start, run.stop),) for run in runs_of(handle.layout.sizes)]
    return [(whole[keys[n]] if keys else whole).to_device(part.device) for n, part in enumerate(handle.parts)]
