"""Reading and writing by arrays of positions, where one of the axes that they index is split.

`index` is a template with no operands, which gives a view of this member's shard. The arrays index that view's `axes`,
of which the first is the split one. Member n holds its positions from `bounds[n]` up to `bounds[n + 1]`. What is
selected has the arrays' shape first, and then the view's other axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.collectives import shares
from farside.ops.environment import Environment
from farside.ops.group import Group
from farside.ops.indexing import OPERAND, check_position, numpy_key, selected_shape
from farside.ops.shapes import (
    INDEX,
    broadcast,
    check_broadcasts_to,
    check_integral,
    choice,
    elements,
    integer,
    integers,
    many_axes,
    reduced,
)
from farside.ops.table import OPS, define


def _take_rule(x: TensorSpec, /, *arrays: TensorSpec, index: Any, axes: Any, bounds: Any, **_: Any) -> TensorSpec:
    shape = selected_shape(x.shape, index, ())
    if not 0 < len(arrays) == len(many_axes(axes, len(shape))) or len(integers(bounds, "each bound")) < 2:
        raise InvalidArgumentError(f"{len(arrays)} arrays cannot index the axes {axes} within bounds {bounds}")
    for array in arrays:
        check_integral(array, "indices")
    return TensorSpec((*broadcast(*[array.shape for array in arrays]), *reduced(shape, axes, False)), x.dtype)


def _put_rule(x: TensorSpec, values: TensorSpec, /, *arrays: TensorSpec, how: Any, **attrs: Any) -> TensorSpec:
    choice(how, "how", "setitem", "add_at")
    check_broadcasts_to(values.shape, _take_rule(x, *arrays, **attrs).shape, "a value")
    return x


def _workspace(x: TensorSpec, /, *arrays: TensorSpec, rounds: Any = 1, **attrs: Any) -> int:
    """The positions twice, their owners and their order; and the rows as they leave and as they come."""
    count = elements(TensorSpec(broadcast(*[array.shape for array in arrays]), INDEX))
    needed = count * (2 * len(arrays) + 2) * INDEX.itemsize + (_take_rule(x, *arrays, **attrs).nbytes or 0)
    return needed // max(1, integer(rounds, "rounds"))


class _Positions:
    def __init__(self, x: Any, arrays: Sequence[Any], index: Any, axes: Any, bounds: Any) -> None:
        self.view = np.moveaxis(np.asarray(x)[numpy_key(index, ())], axes, range(len(axes)))
        arrays = np.broadcast_arrays(*map(np.asarray, arrays))
        self.selected = (*arrays[0].shape, *self.view.shape[len(axes) :])
        self.table = np.empty((len(axes), arrays[0].size), INDEX)  # a row for each axis, as the owner counts along it
        lengths = (bounds[-1], *self.view.shape[1:])
        for row, array, axis, length in zip(self.table, arrays, axes, lengths, strict=False):
            for extreme in (array.min(), array.max()) if array.size else ():
                check_position(int(extreme), axis, length)
            row.reshape(array.shape)[...] = array
            np.add(row, length, out=row, where=row < 0)
        self.owners = np.searchsorted(bounds, self.table[0], "right") - 1
        self.table[0] -= np.take(bounds, self.owners)

    def by_owner(self, size: int) -> list[Array]:
        """For each member, the numbers of the positions that it holds."""
        order = np.argsort(self.owners.astype(np.min_scalar_type(size)), stable=True)
        return np.split(order, np.cumsum(np.bincount(self.owners, minlength=size))[:-1])

    def rows_of(self, values: Any) -> Array:
        return np.broadcast_to(values, self.selected).reshape(len(self.owners), *self.view.shape[len(self.table) :])

    def write(self, how: str, table: Array, rows: Array) -> None:
        inplace: Any = OPS[how].inplace
        if table.shape[1]:
            inplace(self.view, rows, *table, index=(OPERAND,) * len(table))


def _take(env: Environment, x: Any, /, *arrays: Any, index: Any, axes: Any, bounds: Any, rounds: int) -> Array:
    """They ask for a share of their positions in each round, since all may want the rows of one."""
    group, x, arrays = Group(env), np.asarray(x), np.broadcast_arrays(*map(np.asarray, arrays))
    spec: Any = _take_rule(*[TensorSpec(y.shape, y.dtype) for y in (x, *arrays)], index=index, axes=axes, bounds=bounds)
    out = env.empty(spec.shape, spec.dtype)
    flat = [array.reshape(-1) if array.ndim < 2 or array.flags.c_contiguous else array.flat for array in arrays]
    for run in shares(arrays[0].size, rounds):
        env.check_cancelled()
        positions = _Positions(x, [array[run] for array in flat], index, axes, bounds)
        rows, owned = out.reshape(arrays[0].size, *spec.shape[arrays[0].ndim :])[run], positions.by_owner(group.size)
        for peer in group.others:
            group.send(peer, positions.table[:, owned[peer]])
        for peer in reversed(group.others):
            group.send(peer, positions.view[tuple(group.receive(peer))])
        rows[owned[group.rank]] = positions.view[tuple(positions.table[:, owned[group.rank]])]
        for peer in group.others:
            rows[owned[peer]] = group.receive(peer)
    return out


def _put(env: Environment, x: Any, values: Any, /, *arrays: Any, how: str, index: Any, axes: Any, bounds: Any) -> Array:
    """Each member has its own positions and values. They are written in the order of the members."""
    group, out = Group(env), np.array(x)
    positions = _Positions(out, arrays, index, axes, bounds)
    rows, owned = positions.rows_of(np.asarray(values)), positions.by_owner(group.size)
    counts = group.all_gather(np.array([len(share) for share in owned]))
    # If one would be sent far more than any has now, they send in turn.
    at_once = counts.sum(0).max() <= 2 * counts.sum(1).max()
    for turn in range(group.size):
        for peer in group.others if turn == (0 if at_once else group.rank) else ():
            group.send(peer, positions.table[:, owned[peer]])
            group.send(peer, rows[owned[peer]])
        if turn == group.rank:
            positions.write(how, positions.table[:, owned[turn]], rows[owned[turn]])
        else:
            positions.write(how, group.receive(turn), group.receive(turn))
        if not at_once:
            group.all_gather(np.zeros((), bool))
    return out


def _put_own_in_place(x: Array, values: Array, /, *arrays: Array, how: str, rank: int, **attrs: Any) -> Array:
    """Every member has all the positions and values, and writes those that it holds."""
    positions = _Positions(x, arrays, **attrs)
    own = positions.owners == rank
    positions.write(how, positions.table[:, own], positions.rows_of(values)[own])
    return x


def _put_workspace(x: TensorSpec, values: TensorSpec, /, *arrays: TensorSpec, **attrs: Any) -> int:
    return _workspace(x, *arrays, **attrs)


TAKE = define("mesh.take", _take_rule, _take, stateful=True, workspace=_workspace)
PUT = define("mesh.put", _put_rule, _put, stateful=True, workspace=_put_workspace)
PUT_OWN = define(
    "mesh.put_own",
    _put_rule,
    lambda x, /, *others, **attrs: _put_own_in_place(x.copy(), *others, **attrs),
    inplace=_put_own_in_place,
    workspace=_put_workspace,
)
