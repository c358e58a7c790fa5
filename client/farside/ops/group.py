"""What the ops that several devices run together have in common: numbered exchanges, and adding up what comes.

Every member runs the same steps in the same order, so a pair needs no more agreement than first in, first out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN, COMPLEX, EXACT, HALF, Array, DType, as_dtype, widened
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.protocol import MAX_INLINE_VALUE_BYTES
from farside.ops.environment import Environment
from farside.ops.shapes import INDEX, choice

_UFUNCS: dict[str, Any] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_PART_BYTES = 4 << 20  # is added up while the next arrives


class Group:
    """One member's end of one collective."""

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

    def spread(self, value: Array) -> None:
        for peer in self.others:
            self.send(peer, value)

    def expect(self, peer: int, into: Array | None = None) -> int:
        """The slot of the next value from a peer. If that has not begun to come, it may be written to `into`."""
        self._received[peer] += 1
        slot = self._first_slot + self._received[peer] * self.size + peer
        if into is not None and into.nbytes > MAX_INLINE_VALUE_BYTES:
            self.env.aim(slot, into)
        return slot

    def receive(self, peer: int) -> Array:
        return np.asarray(self.env.receive(peer, self.expect(peer)))

    def fill(self, into: Array, peer: int, slot: int) -> None:
        value = self.env.receive(peer, slot)
        if value is not into:
            _check_shape(value, into, peer)
            into[...] = value

    def collect(self, own: Array) -> list[Array]:
        """The next value from each member, in their order."""
        return [own if peer == self.rank else self.receive(peer) for peer in range(self.size)]

    def shapes(self, x: Array) -> list[tuple[int, ...]]:
        return list(map(tuple, self.all_gather(np.array(x.shape, INDEX)).tolist()))

    def all_gather(self, own: Array) -> Array:
        """Every member's value, stacked in their order."""
        self.spread(own)
        return np.stack(self.collect(own))

    def expect_terms(self, out: Array) -> dict[int, int]:
        """The slots of the next value from each of the others, for `reduce` to combine into `out`."""
        first = 0 if self.rank else 1  # which `combine` reads before it writes
        return {peer: self.expect(peer, out if peer == first else None) for peer in self.others}

    def reduce(self, own: Array, slots: dict[int, int], reduction: str, out: Array) -> Array:
        """Combine the values in these slots with this member's own, a part at a time as they arrive."""
        env, done = self.env, 0
        row = own.nbytes // len(own) if own.nbytes > _PART_BYTES else 0
        while row and (end := done + max(1, _PART_BYTES // row)) < len(own):
            terms = {peer: np.asarray(env.preview(peer, slot, end * row)) for peer, slot in slots.items()}
            combine([term[done:end] for term in self._in_order(own, terms)], reduction, out[done:end])
            done = end
        terms = {peer: np.asarray(env.receive(peer, slot)) for peer, slot in slots.items()}
        rest = slice(done, None) if done else ...
        combine([term[rest] for term in self._in_order(own, terms)], reduction, out[rest])
        return out

    def _in_order(self, own: Array, terms: dict[int, Array]) -> list[Array]:
        for peer, term in terms.items():
            _check_shape(term, own, peer)
        return [terms.get(peer, own) for peer in range(self.size)]


def _check_shape(value: Array, like: Array, peer: int) -> None:
    if value.shape != like.shape:
        raise InvalidArgumentError(f"component {peer} sent a part of shape {value.shape}, not {like.shape}")


def reduction_dtypes(dtype: DType, reduction: Any) -> tuple[DType, DType]:
    """The dtype in which a reduction is worked out, and that of its result."""
    choice(reduction, "op", *_UFUNCS)
    if reduction in ("max", "min") and dtype in COMPLEX:
        raise DTypeError(f"complex numbers have no order, so they have no {reduction}")
    if reduction == "mean" and dtype in EXACT:
        dtype = as_dtype("float64")
    elif reduction in ("sum", "prod") and dtype in BOOLEAN:
        dtype = INDEX
    return widened(dtype), dtype


def combine(values: Sequence[Array], reduction: str, out: Array) -> Array:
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


def wider_total(spec: TensorSpec) -> int:
    """The bytes of the float32 total in which `combine` works out a 16-bit result."""
    return 2 * (spec.nbytes or 0) * (spec.dtype in HALF)


def split(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def reduce_parts(group: Group, x: Array, axis: int, sizes: Sequence[int], reduction: str) -> Array:
    """Reduce-scatter: each member cuts its `x` alike, and member n gets the reduction of every nth part."""
    parts = split(x, axis, sizes)
    out = group.env.empty(parts[group.rank].shape, reduction_dtypes(x.dtype, reduction)[1])
    terms = group.expect_terms(out)
    for peer in group.others:
        group.send(peer, parts[peer])
    return group.reduce(parts[group.rank], terms, reduction, out)
