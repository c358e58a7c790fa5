"""Collectives after which each member holds a different part of a whole. No public function issues them.

Each member is issued its own attributes, through `runtime.run_together`. `rank` is its place among the members, and
`sizes` cuts its input along `axis` into one part for each of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.group import Group, reduce_parts, reduction_dtypes, split, wider_total
from farside.ops.shapes import integer, one_axis, replaced
from farside.ops.table import define


def _own_part(x: TensorSpec, axis: Any, sizes: Any, rank: Any) -> TensorSpec:
    axis, sizes = one_axis(axis, x.ndim), [integer(size, "a size") for size in sizes]
    if min(sizes, default=0) < 0 or x.shape[axis] not in (None, sum(sizes)):
        raise InvalidArgumentError(f"parts of sizes {sizes} do not make up the {x.shape[axis]} along axis {axis}")
    if not 0 <= integer(rank, "rank") < len(sizes):
        raise InvalidArgumentError(f"there is no rank {rank} among {len(sizes)} members")
    return TensorSpec(replaced(x.shape, axis, sizes[rank]), x.dtype)


def _join(env: Environment, rank: int, sizes: Any) -> Group:
    group = Group(env)
    if (group.rank, group.size) != (rank, len(sizes)):
        raise InvalidArgumentError(f"this is member {group.rank} of {group.size}, not {rank} of {len(sizes)}")
    return group


def _all_to_all_rule(x: TensorSpec, /, *, rank: Any, axis: Any, sizes: Any, join_axis: Any, lengths: Any) -> TensorSpec:
    """The parts that come, one from each member, are joined along `join_axis`, on which they have these `lengths`."""
    part, join_axis = _own_part(x, axis, sizes, rank), one_axis(join_axis, x.ndim)
    lengths = [integer(length, "a length") for length in lengths]
    if len(lengths) != len(sizes) or min(lengths) < 0 or part.shape[join_axis] not in (None, lengths[rank]):
        raise InvalidArgumentError(f"lengths {lengths} do not fit member {rank}, whose own part has shape {part.shape}")
    return TensorSpec(replaced(part.shape, join_axis, sum(lengths)), x.dtype)


def _all_to_all(
    env: Environment, x: Any, /, *, rank: int, axis: int, sizes: Any, join_axis: int, lengths: Any
) -> Array:
    group, parts = _join(env, rank, sizes), split(np.asarray(x), axis, sizes)
    shape = list(parts[rank].shape)
    shape[join_axis] = sum(lengths)
    out = env.empty(tuple(shape), parts[rank].dtype)
    places = split(out, join_axis, lengths)
    slots = {peer: group.expect(peer, places[peer]) for peer in reversed(group.others)}  # in the order that they send
    for peer in group.others:
        group.send(peer, parts[peer])
    places[rank][...] = parts[rank]
    for peer, slot in slots.items():
        group.fill(places[peer], peer, slot)
    return out


def _reduce_parts_rule(x: TensorSpec, /, *, rank: Any, axis: Any, sizes: Any, reduction: Any = "sum") -> TensorSpec:
    return TensorSpec(_own_part(x, axis, sizes, rank).shape, reduction_dtypes(x.dtype, reduction)[1])


def _reduce_parts_workspace(x: TensorSpec, /, **attrs: Any) -> int:
    return wider_total(_reduce_parts_rule(x, **attrs))


def _reduce_parts(env: Environment, x: Any, /, *, rank: int, axis: int, sizes: Any, reduction: str = "sum") -> Array:
    return reduce_parts(_join(env, rank, sizes), np.asarray(x), axis, sizes, reduction)


ALL_TO_ALL = define("all_to_all", _all_to_all_rule, _all_to_all, stateful=True)
REDUCE_PARTS = define(
    "reduce_parts", _reduce_parts_rule, _reduce_parts, stateful=True, workspace=_reduce_parts_workspace
)
