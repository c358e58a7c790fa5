"""One member's part of a random draw: the very numbers that one device would put there.

A stream can jump over float64 uniforms. Any other kind of number may use several of its words, so those before the part
are drawn and dropped.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.core.dtypes import BOOLEAN, Array, DType, as_dtype
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.random import generator
from farside.ops.shapes import choice, integers, one_axis, replaced
from farside.ops.table import OPS, define

_BLOCK = 1 << 16


def _draw_rule(*specs: TensorSpec, op: Any, axis: Any, run: Any, **attrs: Any) -> TensorSpec:
    """The positions `run` along `axis` of what `op` gives."""
    choice(op, "op", "random.random", "random.standard_normal", "random.integers")
    whole: Any = OPS[op].infer(*specs, **attrs)
    start, stop = integers(run, "a run")
    if not 0 <= start <= stop <= whole.shape[one_axis(axis, whole.ndim)]:
        raise InvalidArgumentError(f"{run} is not a run along axis {axis} of shape {whole.shape}")
    return TensorSpec(replaced(whole.shape, axis % whole.ndim, stop - start), whole.dtype)


class _NarrowIntegers:
    """NumPy cuts these from 32-bit words, and drops the rest of a word when a call ends. This carries it over."""

    def __init__(self, rng: np.random.Generator, low: int, count: int, dtype: DType) -> None:
        self._rng, self._low, self._count, self._dtype = rng, low, count, dtype
        self._spare = np.empty(0, np.int64)

    def __call__(self, size: int) -> Array:
        while len(self._spare) < size:
            self._spare = np.concatenate((self._spare, self._more()))
        drawn, self._spare = self._spare[:size], self._spare[size:]
        return (drawn + self._low).astype(self._dtype)

    def _more(self) -> Array:
        words = self._rng.integers(1 << 32, size=_BLOCK // 4, dtype=np.uint32).astype("<u4")
        if self._dtype in BOOLEAN:
            return np.unpackbits(words.view(np.uint8), bitorder="little") * (self._count - 1)
        scale = 256**self._dtype.itemsize
        whole, fraction = np.divmod(words.view(f"<u{self._dtype.itemsize}").astype(np.int64) * self._count, scale)
        return whole[fraction >= scale % self._count]  # type: ignore[no-any-return]


def _source(rng: np.random.Generator, op: str, bounds: list[Array], attrs: Any) -> Callable[[int, int], Array]:
    """What gives so many numbers, the first of which is at a position in the flattened whole."""
    if op != "random.integers":
        draw = functools.partial(getattr(rng, op.removeprefix("random.")), dtype=attrs.get("dtype", "float64"))
        return lambda position, size: draw(size)
    dtype, endpoint = as_dtype(attrs.get("dtype", "int64")), attrs.get("endpoint", False)
    if dtype.itemsize < 4:
        low, high = (bound.item() for bound in bounds)
        np.random.default_rng(0).integers(low, high, 1, dtype, endpoint)  # for its checks
        narrow = _NarrowIntegers(rng, low, high - low + endpoint, dtype)
        return lambda position, size: narrow(size)

    def wide(position: int, size: int) -> Any:
        low, high = (
            np.broadcast_to(b, attrs["shape"]).flat[position : position + size] if b.ndim else b for b in bounds
        )
        return rng.integers(low, high, size, dtype, endpoint)

    return wide


def _draw(env: Environment, *values: Any, op: str, axis: int, run: Any, **attrs: Any) -> Array:
    seed, counter, *bounds = arrays = list(map(np.asarray, values))
    part: Any = _draw_rule(*[TensorSpec(x.shape, x.dtype) for x in arrays], op=op, axis=axis, run=run, **attrs)
    out, rng, shape = env.empty(part.shape, part.dtype), generator(seed, counter), integers(attrs["shape"], "size")
    source, inner, position = _source(rng, op, bounds, attrs), math.prod(shape[axis:][1:]), 0
    for outer, row in enumerate(out.reshape(math.prod(shape[:axis]), -1) if out.size else ()):
        first = (outer * shape[axis] + run[0]) * inner
        if op == "random.random" and out.dtype == np.float64:
            rng.bit_generator.advance(first - position)  # type: ignore[attr-defined]
            position = first
        while position < first + len(row):
            env.check_cancelled()
            size = min(_BLOCK, (first if position < first else first + len(row)) - position)
            drawn = source(position, size)
            if position >= first:
                row[position - first : position - first + size] = drawn
            position += size
    return out


DRAW = define("mesh.draw", _draw_rule, _draw, stateful=True)
