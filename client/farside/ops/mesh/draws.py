"""One member's part of a random draw: the very numbers that one device would put there.

A stream can jump over float64 uniforms. Any other kind of number may use several of its words, so those before the part
are drawn and dropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.core.dtypes import BOOLEAN, Array, DType, as_dtype
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.random import generator
from farside.ops.shapes import choice, integers, one_axis, replaced
from farside.ops.table import OPS, define

BLOCK = 1 << 16

# Gives so many numbers, the first of which is at a position in the flattened whole.
Source: TypeAlias = Callable[[int, int], Array]
# Takes a stream from one position to a later one.
Skip: TypeAlias = Callable[[int, int], None]


def _draw_rule(*specs: TensorSpec, op: Any, axis: Any, run: Any, **attrs: Any) -> TensorSpec:
    """The positions `run` along `axis` of what `op` gives."""
    choice(op, "op", "random.random", "random.standard_normal", "random.integers")
    whole: Any = OPS[op].infer(*specs, **attrs)
    start, stop = integers(run, "a run")
    if not 0 <= start <= stop <= whole.shape[one_axis(axis, whole.ndim)]:
        raise InvalidArgumentError(f"{run} is not a run along axis {axis} of shape {whole.shape}")
    return TensorSpec(replaced(whole.shape, axis % whole.ndim, stop - start), whole.dtype)


class NarrowIntegers:
    """NumPy cuts these from 32-bit words, and drops the rest of a word when a call ends. This carries it over.

    It takes no word before it is needed, so the stream ends where one call would leave it. `masked` is the way in
    which `RandomState` brings a number into range.
    """

    def __init__(self, rng: np.random.Generator, low: int, count: int, dtype: DType, masked: bool = False) -> None:
        self._rng, self._low, self._count, self._dtype, self._masked = rng, low, count, dtype, masked
        self._spare = np.empty(0, np.int64)

    def __call__(self, position: int, size: int) -> Array:
        while len(self._spare) < size:
            self._spare = np.concatenate((self._spare, self._at_most(size - len(self._spare))))
        drawn, self._spare = self._spare[:size], self._spare[size:]
        return (drawn + self._low).astype(self._dtype)

    def _at_most(self, wanted: int) -> Array:
        if self._count == 1:
            return np.zeros(wanted, np.int64)
        bits = 1 if self._dtype in BOOLEAN else 8 * self._dtype.itemsize
        words = self._rng.integers(1 << 32, size=-(-wanted * bits // 32), dtype=np.uint32).astype("<u4")
        if bits == 1:
            return np.unpackbits(words.view(np.uint8), bitorder="little")
        pieces, scale = words.view(f"<u{bits // 8}").astype(np.int64), 1 << bits
        if self._masked:
            pieces &= (1 << (self._count - 1).bit_length()) - 1
            return pieces[pieces < self._count]
        whole, fraction = np.divmod(pieces * self._count, scale)
        return whole[fraction >= scale % self._count]


def stretch(x: Array, shape: Sequence[int], position: int, size: int) -> Array:
    """What a parameter has for some consecutive elements of a draw."""
    return np.broadcast_to(x, shape).flat[position : position + size] if x.ndim else x


def dropping(env: Environment, source: Source, block: int = BLOCK) -> Skip:
    def skip(start: int, stop: int) -> None:
        for position in range(start, stop, block):
            env.check_cancelled()
            source(position, min(block, stop - position))

    return skip


def jumping(bits: Any) -> Skip:
    """For a PCG that gives one word to each number. `advance` forgets a spare half of a word, which is put back."""

    def skip(start: int, stop: int) -> None:
        before = bits.state
        bits.state = {**before, "state": bits.advance(stop - start).state["state"]}

    return skip


def fill(
    env: Environment, out: Array, shape: Any, axis: int, start: int, source: Source, skip: Skip, block: int = BLOCK
) -> int:
    """Write the part of a draw that begins at `start` along `axis`, and give the position that the stream has reached.

    Any axes that `out` has beyond those of `shape` belong to a single sample.
    """
    inner, position = math.prod(shape[axis:][1:]), 0
    rows = out.reshape(math.prod(shape[:axis]), -1, *out.shape[len(shape) :]) if out.size else ()
    for outer, row in enumerate(rows):
        first = (outer * shape[axis] + start) * inner
        skip(position, first)
        for done in range(0, len(row), block):
            env.check_cancelled()
            row[done : done + block] = source(first + done, min(block, len(row) - done))
        position = first + len(row)
    return position


def _source(rng: np.random.Generator, op: str, bounds: list[Array], attrs: Any) -> Source:
    if op != "random.integers":
        draw = functools.partial(getattr(rng, op.removeprefix("random.")), dtype=attrs.get("dtype", "float64"))
        return lambda position, size: draw(size)
    dtype, endpoint = as_dtype(attrs.get("dtype", "int64")), attrs.get("endpoint", False)
    if dtype.itemsize < 4:
        low, high = (bound.item() for bound in bounds)
        np.random.default_rng(0).integers(low, high, 1, dtype, endpoint)  # for its checks
        return NarrowIntegers(rng, low, high - low + endpoint, dtype)

    def wide(position: int, size: int) -> Any:
        low, high = (stretch(bound, attrs["shape"], position, size) for bound in bounds)
        return rng.integers(low, high, size, dtype, endpoint)

    return wide


def _draw(env: Environment, *values: Any, op: str, axis: int, run: Any, **attrs: Any) -> Array:
    seed, counter, *bounds = arrays = list(map(np.asarray, values))
    part: Any = _draw_rule(*[TensorSpec(x.shape, x.dtype) for x in arrays], op=op, axis=axis, run=run, **attrs)
    out, rng, shape = env.empty(part.shape, part.dtype), generator(seed, counter), integers(attrs["shape"], "size")
    source, jumps = _source(rng, op, bounds, attrs), op == "random.random" and out.dtype == np.float64
    fill(env, out, shape, axis, run[0], source, jumping(rng.bit_generator) if jumps else dropping(env, source))
    return out


DRAW = define("mesh.draw", _draw_rule, _draw, stateful=True)
