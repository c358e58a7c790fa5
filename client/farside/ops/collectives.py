"""Ops that the components of a parallel device run together, sending to each other as they go.

Values are always combined in the order of the components. The result therefore does not depend on the algorithm, which
is chosen by size:

    exchange   all send everything to all, and each adds up: one hop, for sums on two components or small ones on a few
    hub        the first component reduces and sends back: two hops, for other small tensors
    scatter    each reduces a share and sends that to the rest: 2(n-1)/n of the bytes, for large tensors

Workers of different releases may share a collective, so which values an algorithm sends, and in what order, is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.environment import Environment
from farside.ops.group import Group, reduce_parts, reduction_dtypes, wider_total
from farside.ops.shapes import INDEX, flag, integer, one_axis, replaced
from farside.ops.table import define

_SMALL_BYTES = 128 << 10  # up to here, hops cost more than bytes
_FEW = 3  # components; with more, the messages of an exchange cost more than a hub's second hop
# A share travels in pieces, so one is sent on while the next is reduced. On gRPC each takes milliseconds to set up.
_PIECE_BYTES = 32 << 20
_BUCKET_BYTES = 1 << 20  # smaller tensors of a list are joined, and larger ones are not worth the copy


def shares(length: int, count: int) -> list[slice]:
    """`count` runs that cover `length`. Where it does not divide, the first ones are longer by one."""
    size, extra = divmod(length, count)
    return [slice(n * size + min(n, extra), (n + 1) * size + min(n + 1, extra)) for n in range(count)]


def _rounds(flat: Array, count: int) -> list[list[slice]]:
    """For each round of a pipeline, the piece that each of `count` components looks after."""
    rounds = max(1, math.ceil(flat.nbytes / (count * _PIECE_BYTES)))
    pieces = shares(flat.size, count * rounds)
    return [pieces[start : start + count] for start in range(0, len(pieces), count)]


# Each algorithm fills `out`, and yields between its phases, so that several can share their hops. The phases are:
# expect the first hop, expect the second, send the first, reduce it and send the second, and receive that.
_PHASES = 5


def _by_exchange(group: Group, flat: Array, reduction: str, out: Array) -> Iterator[None]:
    terms = group.expect_terms(out)
    yield
    yield
    group.spread(flat)
    yield
    group.reduce(flat, terms, reduction, out)


def _by_hub(group: Group, flat: Array, reduction: str, out: Array) -> Iterator[None]:
    terms = {} if group.rank else group.expect_terms(out)
    yield
    total = group.expect(0) if group.rank else 0
    yield
    if group.rank:
        group.send(0, flat)
    yield
    if not group.rank:
        group.spread(group.reduce(flat, terms, reduction, out))
    yield
    if group.rank:
        group.fill(out, 0, total)


def _by_scatter(group: Group, flat: Array, reduction: str, out: Array) -> Iterator[None]:
    rounds, own = _rounds(flat, group.size), group.rank
    terms = [group.expect_terms(out[pieces[own]]) for pieces in rounds]
    yield
    places = [(out[pieces[peer]], peer) for pieces in rounds for peer in group.others]
    totals = [(place, peer, group.expect(peer, place)) for place, peer in places]
    yield
    for pieces in rounds:
        for peer in group.others:
            group.send(peer, flat[pieces[peer]])
    yield
    for pieces, slots in zip(rounds, terms, strict=True):
        group.spread(group.reduce(flat[pieces[own]], slots, reduction, out[pieces[own]]))
    yield
    for total in totals:
        group.fill(*total)


def _algorithm(size: int, nbytes: int, reduction: str) -> Any:
    # Every machine rounds a sum alike. They may differ on a complex product, or on the larger of 0.0 and -0.0.
    if reduction in ("sum", "mean") and size <= (_FEW if nbytes <= _SMALL_BYTES else 2):
        return _by_exchange
    return _by_hub if nbytes <= _SMALL_BYTES else _by_scatter


def _buckets(arrays: Sequence[Array]) -> list[list[int]]:
    buckets: dict[Any, list[int]] = {}
    for position, array in enumerate(arrays):
        buckets.setdefault(array.dtype.name if array.nbytes < _BUCKET_BYTES else position, []).append(position)
    return list(buckets.values())


def check_equal_shapes(shapes: Sequence[Shape]) -> None:
    if len(set(shapes)) > 1:
        raise InvalidArgumentError(
            f"a reduction needs the same shape on every component, and these are {', '.join(map(str, shapes))}; "
            "reduce each to a common shape first, or join them with all_gather"
        )


def _all_reduce_rule(*specs: TensorSpec, reduction: Any = "sum", verify: Any = False) -> list[TensorSpec]:
    """`verify` has the components compare shapes first, for when the client could not."""
    flag(verify, "verify")
    return [TensorSpec(x.shape, reduction_dtypes(x.dtype, reduction)[1]) for x in specs]


def _all_reduce_workspace(*specs: TensorSpec, **attrs: Any) -> int:
    joined = sum(nbytes for spec in specs if (nbytes := spec.nbytes or 0) < _BUCKET_BYTES) if len(specs) > 1 else 0
    return joined + max(map(wider_total, specs), default=0)


def _flat(env: Environment, array: Array) -> Array:
    if not array.flags.c_contiguous:
        env.reserve(array.nbytes)
    return array.reshape(-1)


def _all_reduce(env: Environment, *values: Any, reduction: str = "sum", verify: bool = False) -> list[Array]:
    group, arrays = Group(env), [np.asarray(value) for value in values]
    for array in arrays if verify else ():
        check_equal_shapes(group.shapes(array))
    buckets = _buckets(arrays)
    results, steps = [], []
    for bucket in buckets:
        flat = _flat(env, arrays[bucket[0]]) if len(bucket) == 1 else np.concatenate([arrays[n] for n in bucket], None)
        results.append(env.empty(flat.shape, reduction_dtypes(flat.dtype, reduction)[1]))
        steps.append(_algorithm(group.size, flat.nbytes, reduction)(group, flat, reduction, results[-1]))
    for _ in range(_PHASES):
        for step in steps:
            next(step, None)
    for bucket, flat in zip(buckets, results, strict=True):
        start = 0
        for position in bucket:
            shape, stop = arrays[position].shape, start + arrays[position].size
            arrays[position], start = flat[start:stop].reshape(shape), stop
    return arrays


def _all_gather_rule(x: TensorSpec, /, *, axis: Any = 0, length: Any = None) -> TensorSpec:
    """`length` is that of the result along the axis, which no component could tell from its own part."""
    length = None if length is None else integer(length, "length")
    return TensorSpec(replaced(x.shape, one_axis(axis, x.ndim), length), x.dtype)


def _all_gather(env: Environment, x: Any, /, *, axis: int = 0, length: int | None = None) -> Array:
    group, own = Group(env), np.asarray(x)
    group.spread(own)
    result: Array = np.concatenate(group.collect(own), axis)
    if length not in (None, result.shape[axis]):
        raise InvalidArgumentError(f"the components add up to {result.shape[axis]} along axis {axis}, not {length}")
    return result


def _broadcast_rule(x: TensorSpec, /, *, source: Any, shape: Any) -> TensorSpec:
    """`shape` is the source's, as far as it is known."""
    integer(source, "source")
    return TensorSpec(shape, x.dtype)


def _broadcast(env: Environment, x: Any, /, *, source: int, shape: Any) -> Array:
    group, own = Group(env), np.asarray(x)
    if None in shape:
        shape = group.shapes(own)[source]
    if group.rank == source and own.shape != shape:
        raise InvalidArgumentError(f"the source has shape {own.shape}, not {shape}")
    if group.size <= 2 or math.prod(shape) * own.itemsize <= _SMALL_BYTES:
        if group.rank != source:
            return group.receive(source)
        group.spread(own)
        return own
    # The source sends each byte once, and whoever gets it passes it on.
    takers = [peer for peer in range(group.size) if peer != source]
    flat = _flat(env, own) if group.rank == source else env.empty((math.prod(shape),), own.dtype)
    rounds = [dict(zip(takers, pieces, strict=True)) for pieces in _rounds(flat, len(takers))]
    if group.rank == source:
        for pieces in rounds:
            for peer, piece in pieces.items():
                group.send(peer, flat[piece])
        return own
    others = [peer for peer in group.others if peer != source]
    places = [(flat[pieces[group.rank]], source) for pieces in rounds]
    places += [(flat[pieces[peer]], peer) for pieces in rounds for peer in others]
    for place, peer, slot in [(place, peer, group.expect(peer, place)) for place, peer in places]:
        group.fill(place, peer, slot)
        for taker in others if peer == source else ():
            group.send(taker, place)
    return flat.reshape(shape)


def _adjoint_rule(x: TensorSpec, like: TensorSpec, /, **attrs: Any) -> TensorSpec:
    return TensorSpec(like.shape, x.dtype)


def _sum_workspace(x: TensorSpec, like: TensorSpec, /, **attrs: Any) -> int:
    return wider_total(_adjoint_rule(x, like))


def _reduce_scatter(env: Environment, x: Any, like: Any, /, *, axis: int) -> Array:
    """The adjoint of `all_gather`: each gets the sum of that part of `x` which its own `like` would fill."""
    group = Group(env)
    return reduce_parts(group, np.asarray(x), axis, [shape[axis] for shape in group.shapes(like)], "sum")


def _reduce_to(env: Environment, x: Any, like: Any, /, *, source: int) -> Array:
    """The adjoint of `broadcast`: the source gets the sum, and the others zeros in the shape of `like`."""
    group, out = Group(env), np.zeros(like.shape, x.dtype)
    if group.rank == source:
        return group.reduce(np.asarray(x), group.expect_terms(out), "sum", out)
    group.send(source, np.asarray(x))
    return out


def agreed(env: Environment, predicate: Any, what: str) -> bool:
    """The predicate of a branch or a loop that holds a collective. Were they to differ, some would wait for ever."""
    rank, size, _ = env.join()
    (votes,) = _all_reduce(env, (np.arange(size) == rank) & bool(np.asarray(predicate)), reduction="max")
    if votes.any() != votes.all():
        raise InvalidArgumentError(
            f"{what} is true on components {np.flatnonzero(votes).tolist()} and false on the others, but all must "
            "reach its collectives together; move them outside, or decide by a result of all_reduce"
        )
    return bool(votes[0])


def _component_index(env: Environment) -> Array:
    return np.array(env.join()[0], INDEX)


COMPONENT_INDEX = define("component_index", lambda: TensorSpec((), INDEX), _component_index, stateful=True)
ALL_REDUCE = define("all_reduce", _all_reduce_rule, _all_reduce, stateful=True, workspace=_all_reduce_workspace)
# A component can finish these before the others have begun, and so could run any distance ahead of them.
ONE_WAY = frozenset(
    {
        define("broadcast", _broadcast_rule, _broadcast, stateful=True),
        define("reduce_to", _adjoint_rule, _reduce_to, stateful=True, workspace=_sum_workspace),
    }
)
# The ops whose kernels need to know their peers.
COLLECTIVES = ONE_WAY | {
    ALL_REDUCE,
    define("all_gather", _all_gather_rule, _all_gather, stateful=True),
    define("reduce_scatter", _adjoint_rule, _reduce_scatter, stateful=True, workspace=_sum_workspace),
    COMPONENT_INDEX,
}


def common_spec(*specs: TensorSpec) -> TensorSpec:
    """The spec of a tensor that is made of parts. A dimension in which they differ is None."""
    if not specs:
        raise InvalidArgumentError("a tensor needs at least one component")
    first = specs[0]
    if all(spec is first or spec == first for spec in specs):
        return first
    if any(spec.dtype != first.dtype for spec in specs):
        dtypes = ", ".join(str(spec.dtype) for spec in specs)
        raise DTypeError(f"the components must share a dtype, and have {dtypes}; convert them with astype")
    if any(spec.ndim != first.ndim for spec in specs):
        shapes = ", ".join(str(spec.shape) for spec in specs)
        raise InvalidArgumentError(f"the components must have equally many dimensions, and have shapes {shapes}")
    columns = zip(*[spec.shape for spec in specs], strict=True)
    return TensorSpec([sizes[0] if len(set(sizes)) == 1 else None for sizes in columns], first.dtype)


def _not_here(*inputs: Any, **attrs: Any) -> NoReturn:
    raise InvalidArgumentError("this op is for the tensors of a parallel device; use ParallelDevice's methods")


# These cross the edge of a device that is made of others, which answers them on the client. They are ops so that a tape
# and a trace see them. The outputs of the last two are ordinary tensors, on the devices that their attributes name.
PACK = define("pack", common_spec, _not_here, stateful=True)
# A tape tells values apart by their handles, so for its sake `fresh` gives copies of the parts, not the parts.
UNPACK = define("unpack", lambda x, /, *, devices, fresh=False: [x] * len(devices), _not_here, stateful=True)
UNREPLICATE = define("unreplicate", lambda x, /, *, to: x, _not_here, stateful=True)
