"""`map_shards`: a Python function on each shard of some tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farside.array_api.tensor import Tensor, call, kind_of, wrap
from farside.code.functions import RemoteFunction, remote, start
from farside.code.packing import is_numeric, name_of, packed
from farside.core import nest
from farside.core.errors import DTypeError, FailedPreconditionError, InvalidArgumentError
from farside.mesh.copies import extract
from farside.mesh.device import Mesh, shard, shards
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import runs_of
from farside.ops.shapes import integer, replaced
from farside.runtime import SCOPE, Device, within

__all__ = ["map_shards"]


def map_shards(fn: Callable[..., Any], *tensors: Any, halo: int = 0) -> Any:
    """Run a function on each shard of some tensors on a mesh, and join its results into tensors there.

    With `halo`, it also gets that many rows from either side, and they are trimmed from its results. `fn` is as for
    `remote`, or is what that gave.
    """
    wrapper = fn if isinstance(fn, RemoteFunction) else remote(fn)
    if (halo := integer(halo, "halo")) < 0:
        raise InvalidArgumentError(f"halo is a number of rows, and cannot be {halo}")
    given, nesting = nest.flatten(tensors)
    if not any(isinstance(x, Tensor) for x in given):
        raise DTypeError("map_shards takes a function and then at least one tensor")
    if SCOPE.get().last_interceptor()._stream_token is not None:
        raise FailedPreconditionError("a traced tensor has no shards yet; call map_shards outside the function")
    handles = [x._handle() for x in given if isinstance(x, Tensor) and isinstance(x.device, Mesh)]
    split: Any = [handle for handle in handles if handle.layout.axis is not None and handle.known_spec().nbytes]
    if not split:  # There is one shard, whose results are held to the same rules.
        results, first = wrapper(*tensors), next(x for x in given if isinstance(x, Tensor))
        for x in nest.flatten(results)[0]:
            _check(x, name_of(wrapper), 0, len(first) if halo and first.ndim else None)
        return results
    leader = max(split, key=lambda handle: handle.spec.nbytes)
    mesh, axis, runs = leader.device, leader.layout.axis, runs_of(leader.layout.sizes)
    function, length = packed(wrapper.__wrapped__), runs[-1].stop
    aligned = [_aligned(x, n, leader) for n, x in enumerate(given, 1)]
    pending = {}
    for n, (member, run) in enumerate(zip(mesh.devices, runs, strict=True)):
        if run:
            wide = range(max(0, run.start - halo), min(length, run.stop + halo))
            args = [_part(x, n, member, wide if halo else None) for x in aligned]
            pending[n] = wide, start(function, wrapper, nest.unflatten(nesting, args), {}, member)
    columns, layouts = {}, []
    for n, (wide, finish) in pending.items():
        leaves, layout = nest.flatten(finish())
        columns[n] = [
            _trimmed(x, function.name, axis, wide if halo else None, runs[n], mesh.devices[n]) for x in leaves
        ]
        layouts.append(layout)
    if any(layout != layouts[0] for layout in layouts):
        raise InvalidArgumentError(f"{function.name} has to return as many arrays, nested alike, for every shard")
    joined = [
        _joined(mesh, dict(zip(columns, own, strict=True)), function.name, axis)
        for own in zip(*columns.values(), strict=True)
    ]
    return nest.unflatten(layouts[0], [wrap(x._handle(), kind_of(given)) for x in joined])


def _aligned(x: Any, position: int, leader: MeshHandle) -> Any:
    """What has as many rows as the leader is split as it is. Anything else is given whole, if it is not split."""
    if not (isinstance(x, Tensor) or is_numeric(x)):
        return x
    axis, sizes = leader.layout.axis or 0, leader.layout.sizes
    if x.ndim > axis and x.shape[axis] == leader.spec.shape[axis]:
        return shard(x, leader.device, axis, sizes=sizes)
    if isinstance(x, Tensor) and (layout := x._handle().layout) is not None and layout.axis is not None:
        raise InvalidArgumentError(
            f"argument {position} has shape {x.shape}, which does not match {leader.spec.shape} along the split axis "
            f"{axis}; to give every shard the whole of it, replicate it with shard(x, axis=None)"
        )
    return shard(x, leader.device, None)


def _part(x: Any, n: int, member: Device, wide: range | None) -> Any:
    if not isinstance(x, Tensor):
        return x
    if wide is None or (axis := x._handle().layout.axis) is None:
        return shards(x)[n]
    if SCOPE.get().interceptors:  # by ops, for a tape to see
        return x[(*[slice(None)] * axis, slice(wide.start, wide.stop))].to_device(member)
    with within(SCOPE.get().bare()):
        return wrap(extract(x._handle(), member, axis, wide))


def _check(x: Tensor, name: str, axis: int, rows: int | None) -> None:
    if x.ndim <= axis:
        raise InvalidArgumentError(
            f"{name} returned shape {x.shape}, which has no axis {axis} to join the shards along; keep that axis, as "
            "keepdims=True does"
        )
    if rows is not None and x.shape[axis] != rows:
        raise InvalidArgumentError(
            f"{name} was given {rows} rows and returned {x.shape[axis]}; with a halo it has to keep their number"
        )


def _trimmed(x: Tensor, name: str, axis: int, wide: range | None, run: range, member: Device) -> Tensor:
    _check(x, name, axis, None if wide is None else len(wide))
    if wide is None:
        return x
    index = (*[(None, None, 1)] * axis, (run.start - wide.start, run.stop - wide.start, 1))
    return call("getitem", x, index=index, device=member)


def _joined(mesh: Mesh, parts: dict[int, Tensor], name: str, axis: int) -> Tensor:
    kinds: Sequence[Any] = list({(replaced(x.shape, axis, 0), x.dtype) for x in parts.values()})
    if len(kinds) > 1:
        found = ", ".join(f"{x.dtype} {x.shape}" for x in parts.values())
        raise InvalidArgumentError(
            f"{name} returned {found:.300} for the shards, which may differ only along axis {axis}"
        )
    shape, dtype = kinds[0]
    return mesh.join(
        [
            parts[n] if n in parts else call("zeros", shape=shape, dtype=dtype, device=own)
            for n, own in enumerate(mesh.devices)
        ],
        axis,
    )
