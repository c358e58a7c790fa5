"""Sorting a vector that is split: each member sorts its own, they agree where to cut, and each merges what comes.

Equal elements are ordered by their position in the whole vector. So the sort is stable, and the cuts can fall exactly
where the layout wants them, however many elements are equal.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.collectives import ALL_REDUCE
from farside.ops.environment import Environment
from farside.ops.group import Group
from farside.ops.shapes import INDEX, elements, flag, integer, integers
from farside.ops.table import OPS, define

_SAMPLES = 1024  # about as many are compared in each round, by all members for all cuts together


def _sort_rule(x: TensorSpec, /, *, rank: Any, sizes: Any, offset: Any, descending: Any, stable: Any) -> TensorSpec:
    """The result is split into `sizes`. With `offset`, where this shard starts, it holds positions and not values."""
    flag(descending, "descending")
    flag(stable, "stable")
    if x.ndim != 1 or not 0 <= integer(rank, "rank") < len(integers(sizes, "each size")):
        raise InvalidArgumentError(f"member {rank} cannot sort shape {x.shape} into sizes {sizes}")
    return TensorSpec((sizes[rank],), x.dtype if offset is None else INDEX)


def _sort_workspace(x: TensorSpec, /, *, rank: int, sizes: Any, offset: Any, **_: Any) -> int:
    """The sorted shard, or what has come of all of them. Positions go with both, and take room to be sorted."""
    width = x.dtype.itemsize + (0 if offset is None else INDEX.itemsize)
    return max(elements(x), sizes[rank]) * (width if offset is None else 2 * width + 4)


def _cuts(group: Group, ordered: Array, turns: Array, totals: Array) -> Array:
    """How many of this member's elements are among the first so many of all. Of equals, a lower turn comes first."""
    low, high = np.zeros(len(totals), INDEX), np.full(len(totals), len(ordered))
    count = max(3, _SAMPLES // group.size**2)
    while True:  # Each round narrows every member's range for every cut to a `count`th.
        places = low[:, None] + (high - low)[:, None] * np.arange(1, count + 1) // (count + 1)
        places[low == high] = -1
        samples = ordered[places] if len(ordered) else np.zeros(places.shape, ordered.dtype)
        group.spread(places)
        group.spread(samples)
        real, all_samples = np.stack(group.collect(places)) >= 0, np.stack(group.collect(samples))
        if not real.any():
            return low
        sides: Any = np.where(turns[group.rank] < turns, "right", "left").tolist()
        ahead = np.stack([ordered.searchsorted(values, side) for values, side in zip(all_samples, sides, strict=True)])
        ahead[group.rank] = places
        within = ALL_REDUCE.kernel(group.env, ahead.copy())[0] < totals[:, None]
        high = np.minimum(high, ahead.min((0, 2), initial=len(ordered), where=real & ~within))
        ahead[group.rank] += 1
        low = np.maximum(low, ahead.max((0, 2), initial=0, where=real & within))


def _exchanged(group: Group, ordered: Array, runs: Array, order: list[int]) -> Array:
    """`runs[a, b]` is the start and the stop of what member a has for member b. They are joined in this `order`."""
    lengths = np.diff(runs[order, group.rank]).ravel()
    out = group.env.empty((int(lengths.sum()),), ordered.dtype)
    places = dict(zip(order, np.split(out, np.cumsum(lengths)[:-1]), strict=True))
    coming = [(places[peer], peer, group.expect(peer, places[peer])) for peer in reversed(group.others)]
    for peer in group.others:
        group.send(peer, ordered[slice(*runs[group.rank, peer])])
    places[group.rank][...] = ordered[slice(*runs[group.rank, group.rank])]
    for arrival in coming:
        group.fill(*arrival)
    return out


def _sort(env: Environment, x: Any, /, *, rank: int, sizes: Any, offset: Any, descending: bool, stable: bool) -> Array:
    group, x = Group(env), np.asarray(x)
    # A descending sort is an ascending one of the reversed vector, reversed.
    way = slice(None, None, -1 if descending else 1)
    order, x = list(range(group.size))[way], x[way]
    if offset is None:
        ordered = OPS["sort"].kernel(x, stable=stable)
    else:
        positions = np.argsort(x, stable=bool(stable))
        ordered = x[positions]
        positions = np.subtract(offset + len(x) - 1, positions) if descending else np.add(positions, offset, positions)
    cuts = np.concatenate(([0], _cuts(group, ordered, np.array(order), np.cumsum(sizes[way])[:-1]), [len(x)]))
    runs = group.all_gather(np.stack((cuts[:-1], cuts[1:]), 1)[way])
    ordered = _exchanged(group, ordered, runs, order)
    if offset is None:
        ordered.sort(stable=True)  # which merges the runs that it finds
        return ordered[way]
    positions = _exchanged(group, positions, runs, order)
    return positions[np.argsort(ordered, stable=True)][way]


SORT = define("mesh.sort", _sort_rule, _sort, stateful=True, workspace=_sort_workspace)
