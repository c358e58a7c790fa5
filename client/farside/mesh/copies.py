"""Taking a tensor onto a mesh and off it, a shard at a time. These run with no device and no interceptor in scope."""

from __future__ import annotations

from collections.abc import Sequence

from farside.array_api.keys import on_axis
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import Layout, form_of, overlap, runs_of
from farside.ops.shapes import replaced
from farside.ops.table import OPS
from farside.runtime import Device, Handle, LocalHandle, VirtualDevice, apply, copy_to


def extract(x: Handle, device: Device, axis: int = 0, run: range | None = None) -> Handle:
    """A copy on an ordinary device of a tensor from anywhere, or of a run along one of its axes."""
    if isinstance(x, MeshHandle):
        return _from_mesh(x, device, axis, run)
    if run is not None and isinstance(x, LocalHandle):  # which would make a copy on the client first
        x = LocalHandle(x.array[(slice(None),) * axis + (slice(run.start, run.stop),)], literal=True, shared=True)
    elif run is not None:
        (x,) = apply(OPS["getitem"], (x,), {"index": on_axis(axis, (run.start, run.stop, None))})
    return copy_to(x, device)


def _from_mesh(x: MeshHandle, device: Device, axis: int, run: range | None) -> Handle:
    layout = x.layout
    if layout.axis is None:
        return extract(x.replicas(near=device)[0], device, axis, run)
    pieces = []
    for part, held in zip(x.parts, runs_of(layout.sizes), strict=True):
        own = overlap(run, held, held.start) if run is not None and axis == layout.axis else run
        if held and own != range(0):
            pieces.append(extract(part, device, axis, own))
    if not pieces:
        shape = x.spec.shape if run is None else replaced(x.spec.shape, axis, len(run))
        return apply(OPS["zeros"], (), {"shape": shape, "dtype": x.spec.dtype}, device)[0]
    return pieces[0] if len(pieces) == 1 else apply(OPS["concat"], pieces, {"axis": layout.axis}, device)[0]


def distribute(x: Handle, mesh: VirtualDevice, layout: Layout) -> MeshHandle:
    members = mesh._member_devices()
    runs = [None] * len(members) if layout.axis is None else runs_of(layout.sizes)
    parts = [extract(x, member, layout.axis or 0, run) for member, run in zip(members, runs, strict=True)]
    return assemble(parts, mesh, layout.axis)


def assemble(parts: Sequence[Handle], mesh: VirtualDevice, axis: int | None) -> MeshHandle:
    return MeshHandle(mesh, form_of([part.known_spec() for part in parts], axis), tuple(parts))
