"""Moving runs of rows between members, and computing with rows that have come without first joining them on."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.group import Group, split
from farside.ops.indexing import compact, numpy_key
from farside.ops.shapes import integer, integers, one_axis, replaced
from farside.ops.table import define, infer_outputs, lookup


class Sliceable:
    """What `mesh.move` may be given in place of an array. It has `ndim` and `dtype`, and its slices are arrays."""


def _run(x: Any, axis: int, start: int, stop: int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop),)]


def _move_rule(x: TensorSpec, /, *, axis: Any, sends: Any, shape: Any, join_axis: Any, takes: Any) -> TensorSpec:
    """`sends` has a member, a start and a stop for each run along `axis` that leaves, even if only for this member.

    `takes` has a member and a length for each run that comes. They are joined along `join_axis`, into `shape`.
    """
    one_axis(axis, x.ndim)
    result, lengths = TensorSpec(integers(shape, "each size"), x.dtype), [integer(n, "a length") for _, n in takes]
    if result.nbytes and (min(lengths, default=0) < 1 or sum(lengths) != shape[one_axis(join_axis, result.ndim)]):
        raise InvalidArgumentError(f"runs of lengths {lengths} do not make up axis {join_axis} of shape {shape}")
    return result


def _move(env: Environment, x: Any, /, *, axis: int, sends: Any, shape: Any, join_axis: int, takes: Any) -> Array:
    group, x = Group(env), x if isinstance(x, Sliceable) else np.asarray(x)
    out = env.empty(shape, x.dtype)
    places = list(zip(takes, split(out, join_axis, [length for _, length in takes]), strict=False))
    coming = [(place, peer, group.expect(peer, place)) for (peer, _), place in places if peer != group.rank]
    own = []
    for peer, start, stop in sorted(sends, key=lambda send: (send[0] - group.rank) % group.size):
        if peer == group.rank:
            own.append(_run(x, axis, start, stop))
        else:  # An edge that viewed the shard on its way would make the next write copy all of that.
            group.send(peer, compact(_run(x, axis, start, stop)))
    for place, run in zip([place for (peer, _), place in places if peer == group.rank], own, strict=True):
        place[...] = run
    for arrival in coming:
        group.fill(*arrival)
    return out


def _patched_rule(
    *inputs: TensorSpec, op: Any, patched: Any, axis: Any, own: Any, before: Any, index: Any = None
) -> TensorSpec:
    """An elementwise op of two inputs, or `setitem` with a template that takes no operands.

    Input number `patched` stands for its rows `own`, with the third input's first `before` rows ahead of them and the
    rest behind. `axis` counts from the end.
    """
    *operands, edges = inputs
    inner, x = lookup(op), operands[patched]
    if len(operands) != 2 or not (op == "setitem" and patched == 1 if inner.into is None else inner.inplace):
        raise InvalidArgumentError(f"{op} cannot be run on an input in pieces")
    rows, extra = len(range(x.shape[axis] or 0)[slice(*own)]), edges.shape[axis] or 0
    place = one_axis(axis, x.ndim)
    if axis >= 0 or not 0 <= before <= extra or edges != TensorSpec(replaced(x.shape, place, extra), x.dtype):
        raise InvalidArgumentError(f"{edges} are not the edges of {x} along axis {axis}")
    operands[patched] = TensorSpec(replaced(x.shape, place, rows + extra), x.dtype)
    return infer_outputs(inner, operands, {} if index is None else {"index": index})[0][0]


def _patch_into(
    out: Array, *inputs: Array, op: str, patched: int, axis: int, own: Any, before: int, index: Any = None
) -> None:
    *operands, edges = inputs
    pieces = [_run(edges, axis, 0, before), _run(operands[patched], axis, *own)]
    pieces.append(_run(edges, axis, before, edges.shape[axis]))
    out = out if index is None else out[numpy_key(index, ())]
    bounds = list(itertools.accumulate([piece.shape[axis] for piece in pieces], initial=0))
    if bounds[-1] != out.shape[axis]:
        raise InvalidArgumentError(f"the pieces have {bounds[-1]} rows, not {out.shape[axis]}")
    into: Any = lookup(op).into
    for piece, run in zip(pieces, itertools.pairwise(bounds), strict=True):
        if into is None:
            _run(out, axis, *run)[...] = piece
        else:
            other = _run(np.broadcast_to(operands[1 - patched], out.shape), axis, *run)
            into(*((other, piece) if patched else (piece, other)), out=_run(out, axis, *run))


def _patched(*inputs: Array, **attrs: Any) -> Array:
    result: Any = _patched_rule(*[TensorSpec(x.shape, x.dtype) for x in inputs], **attrs)
    out = inputs[0].copy() if attrs["op"] == "setitem" else np.empty(result.shape, result.dtype)
    _patch_into(out, *inputs, **attrs)
    return out


MOVE = define("mesh.move", _move_rule, _move, stateful=True)
PATCHED = define(
    "mesh.patched", _patched_rule, _patched, inplace=lambda *inputs, **attrs: _patch_into(inputs[0], *inputs, **attrs)
)
