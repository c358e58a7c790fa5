"""Ops that the components of a parallel device run together, sending to each other as they go.

Every component runs the same steps in the same order, so a pair needs no more agreement than first in, first out.
Values are always combined in the order of the components. The result therefore does not depend on the algorithm, which
is chosen by size:

    exchange   all send everything to all, and each adds up: one hop, for sums on two components or small ones on a few
    hub        the first component reduces and sends back: two hops, for other small tensors
    scatter    each reduces a share and sends that to the rest: 2(n-1)/n of the bytes, for large tensors
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, Array, DType, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.binding import is_exclusive
from farside.ops.environment import Environment
from farside.ops.shapes import INDEX, choice, flag, integer, one_axis, replaced
from farside.ops.table import define

_UFUNCS: dict[str, Any] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}

_SMALL_BYTES = 128 << 10  # up to here, hops cost more than bytes
_FEW = 3  # components; with more, the messages of an exchange cost more than a hub's second hop
# A share travels in pieces, so that one is reduced while the next arrives. Each transfer takes milliseconds to set up:
# with pieces of 4 MiB a reduction took nearly twice the processor time.
_PIECE_BYTES = 32 << 20
_BUCKET_BYTES = 1 << 20  # smaller tensors of a list are joined, and larger ones are not worth the copy


class _Group:
    """One component's end of one collective."""

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.rank, self.size, turn = env.join()
        # Each starts with its neighbour, so that they do not all send to the same one first.
        self.others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._first_slot = turn << 32
        self._sent, self._received = [0] * self.size, [0] * self.size

    def send(self, peer: int, value: Array) -> None:
        self._sent[peer] += 1
        self.env.send(peer, self._first_slot + self._sent[peer] * self.size + self.rank, value)

    def receive(self, peer: int) -> Array:
        self._received[peer] += 1
        return np.asarray(self.env.receive(peer, self._first_slot + self._received[peer] * self.size + peer))

    def spread(self, value: Array) -> None:
        for peer in self.others:
            self.send(peer, value)

    def collect(self, own: Array) -> list[Array]:
        """The next value from each component, in their order."""
        return [own if peer == self.rank else self.receive(peer) for peer in range(self.size)]

    def shapes(self, x: Array) -> list[tuple[int, ...]]:
        own = np.array(x.shape, INDEX)
        self.spread(own)
        return [tuple(shape.tolist()) for shape in self.collect(own)]


def shares(length: int, count: int) -> list[slice]:
    """`count` runs that cover `length`. Where it does not divide, the first ones are longer by one."""
    size, extra = divmod(length, count)
    return [slice(n * size + min(n, extra), (n + 1) * size + min(n + 1, extra)) for n in range(count)]


def _rounds(flat: Array, count: int) -> list[list[slice]]:
    """For each round of a pipeline, the piece that each of `count` components looks after."""
    rounds = max(1, math.ceil(flat.nbytes / (count * _PIECE_BYTES)))
    pieces = shares(flat.size, count * rounds)
    return [pieces[start : start + count] for start in range(0, len(pieces), count)]


def reduction_dtypes(dtype: DType, reduction: Any) -> tuple[DType, DType]:
    """The dtype in which a reduction is worked out, and that of its result."""
    choice(reduction, "op", *_UFUNCS)
    if reduction in ("max", "min") and dtype in COMPLEX:
        raise DTypeError(f"complex numbers have no order, so they have no {reduction}")
    if reduction == "mean" and dtype in EXACT:
        dtype = as_dtype("float64")
    elif reduction in ("sum", "prod") and dtype in BOOLEAN:
        dtype = INDEX
    return as_dtype("float32") if dtype == np.float16 else dtype, dtype


def _combine(values: Sequence[Array], reduction: str, out: Array) -> Array:
    """`out` may be the first or the second value."""
    working, _ = reduction_dtypes(out.dtype, reduction)
    total = out if working == out.dtype else np.empty(out.shape, working)
    if len(values) == 1:
        total[...] = values[0]
    for position, value in enumerate(values[1:]):
        _UFUNCS[reduction](total if position else values[0], value, out=total, dtype=working)
    if reduction == "mean":
        total /= len(values)
    if total is not out:
        out[...] = total
    return out


# Each algorithm fills `result` with one array, and yields where it would wait, so that several can share their hops.


def _by_exchange(group: _Group, flat: Array, reduction: str, dtype: DType, result: list[Array]) -> Iterator[None]:
    group.spread(flat)
    yield
    values = group.collect(flat)
    spare = [values[0 if group.rank else 1]] if group.size > 1 and flat.dtype == dtype else []
    out = spare[0] if spare and is_exclusive(spare) else np.empty(flat.shape, dtype)
    result.append(_combine(values, reduction, out))


def _by_hub(group: _Group, flat: Array, reduction: str, dtype: DType, result: list[Array]) -> Iterator[None]:
    if group.rank:
        group.send(0, flat)
    yield
    if not group.rank:
        result.append(_combine(group.collect(flat), reduction, np.empty(flat.shape, dtype)))
        group.spread(result[0])
    yield
    if group.rank:
        result.append(group.receive(0))


def _by_scatter(group: _Group, flat: Array, reduction: str, dtype: DType, result: list[Array]) -> Iterator[None]:
    out, rounds = np.empty(flat.shape, dtype), _rounds(flat, group.size)
    for pieces in rounds:
        for peer in group.others:
            group.send(peer, flat[pieces[peer]])
    yield
    for pieces in rounds:
        own = pieces[group.rank]
        group.spread(_combine(group.collect(flat[own]), reduction, out[own]))
    yield
    for pieces in rounds:
        for peer in group.others:
            out[pieces[peer]] = group.receive(peer)
    result.append(out)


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


def _wider_total(spec: TensorSpec) -> int:
    """The bytes of the float32 total in which `_combine` works out a float16 result."""
    return 2 * (spec.nbytes or 0) * (spec.dtype == np.float16)


def _all_reduce_workspace(*specs: TensorSpec, **attrs: Any) -> int:
    joined = sum(nbytes for spec in specs if (nbytes := spec.nbytes or 0) < _BUCKET_BYTES) if len(specs) > 1 else 0
    return joined + max(map(_wider_total, specs), default=0)


def _flat(env: Environment, array: Array) -> Array:
    if not array.flags.c_contiguous:
        env.reserve(array.nbytes)
    return array.reshape(-1)


def _all_reduce(env: Environment, *values: Any, reduction: str = "sum", verify: bool = False) -> list[Array]:
    group, arrays = _Group(env), [np.asarray(value) for value in values]
    for array in arrays if verify else ():
        check_equal_shapes(group.shapes(array))
    buckets = _buckets(arrays)
    results: list[list[Array]] = [[] for _ in buckets]
    steps = []
    for bucket, result in zip(buckets, results, strict=True):
        flat = _flat(env, arrays[bucket[0]]) if len(bucket) == 1 else np.concatenate([arrays[n] for n in bucket], None)
        dtype = reduction_dtypes(flat.dtype, reduction)[1]
        steps.append(_algorithm(group.size, flat.nbytes, reduction)(group, flat, reduction, dtype, result))
    for _ in range(3):  # no algorithm waits more than twice
        for step in steps:
            next(step, None)
    for bucket, (flat,) in zip(buckets, results, strict=True):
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
    group, own = _Group(env), np.asarray(x)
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
    group, own = _Group(env), np.asarray(x)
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
    flat = _flat(env, own) if group.rank == source else np.empty(math.prod(shape), own.dtype)
    rounds = [dict(zip(takers, pieces, strict=True)) for pieces in _rounds(flat, len(takers))]
    if group.rank == source:
        for pieces in rounds:
            for peer, piece in pieces.items():
                group.send(peer, flat[piece])
        return own
    others = [peer for peer in group.others if peer != source]
    for pieces in rounds:
        flat[pieces[group.rank]] = received = group.receive(source)
        for peer in others:
            group.send(peer, received)
    for pieces in rounds:
        for peer in others:
            flat[pieces[peer]] = group.receive(peer)
    return flat.reshape(shape)


def _adjoint_rule(x: TensorSpec, like: TensorSpec, /, **attrs: Any) -> TensorSpec:
    return TensorSpec(like.shape, x.dtype)


def _sum_workspace(x: TensorSpec, like: TensorSpec, /, **attrs: Any) -> int:
    return _wider_total(_adjoint_rule(x, like))


def _reduce_scatter(env: Environment, x: Any, like: Any, /, *, axis: int) -> Array:
    """The adjoint of `all_gather`: each gets the sum of that part of `x` which its own `like` would fill."""
    group = _Group(env)
    parts = np.split(np.asarray(x), np.cumsum([shape[axis] for shape in group.shapes(like)])[:-1], axis)
    for peer in group.others:
        group.send(peer, parts[peer])
    return _combine(group.collect(parts[group.rank]), "sum", np.empty(like.shape, x.dtype))


def _reduce_to(env: Environment, x: Any, like: Any, /, *, source: int) -> Array:
    """The adjoint of `broadcast`: the source gets the sum, and the others zeros in the shape of `like`."""
    group, out = _Group(env), np.zeros(like.shape, x.dtype)
    if group.rank == source:
        return _combine(group.collect(np.asarray(x)), "sum", out)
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
