"""Rules for Fourier transforms. One with too few lanes to go round is made of many short ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX
from farside.mesh.alignment import by_labels, by_lanes, follow, lanes, moved, sliced
from farside.mesh.planner import Gathers, Task, Value, rule
from farside.ops.fft import FROM_REAL, TO_REAL, signal_lengths

_INVERSE = ("ifft", "irfft", "ihfft")
_LONGEST_CHIRP = math.isqrt(2**63)  # its positions are squared


@rule("fft.fftn fft.ifftn fft.rfftn fft.irfftn", grows=True)
def _many(task: Task, x: Value, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> Any:
    name = task.op.name.removeprefix("fft.")
    lengths, places = signal_lengths(name, x.shape, s, axes)
    if x.axis not in places and (made := by_labels(task, [x], [lanes(x.ndim, places)], len(x.specs))):
        return made
    plain = "ifft" if name.startswith("i") else "fft"
    *steps, last = [(plain, length, place) for length, place in zip(lengths, places, strict=True)]
    steps.sort(key=lambda step: step[2] == x.axis)
    last = (name.removesuffix("n"), *last[1:])
    for step, length, place in [*steps, last] if name in TO_REAL else [last, *steps]:
        x = x.op(f"fft.{step}", n=length, axis=place, norm=norm)
    return x


@rule("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft", grows=True)
def _one(task: Task, x: Value, /, *, n: Any = None, axis: int = -1, norm: Any = "backward") -> Any:
    if made := by_lanes(task, x, axis):
        return made
    name, (result,) = task.op.name.removeprefix("fft."), task.results
    (length,), (axis,) = signal_lengths(name, x.shape, n, axis)
    assert length is not None
    x, inverse = moved(x, [axis], x.ndim - 1).astype(np.result_type(result.dtype, 1j)), name in _INVERSE
    if name in TO_REAL:  # The half that is given counts twice, but for the terms that are their own mirror images.
        x = sliced(x, -1, 0, length // 2 + 1)
        twice = _along(x, x.planner.create("arange", start=x.shape[-1])) * 2 % length
        x = twice.op("where", x * 2, x.op("real"))
    x = _transform(_padded(x.op("conj") if inverse else x, length))
    x = x.op("real") if name in TO_REAL else sliced(x, -1, 0, length // 2 + 1) if name in FROM_REAL else x
    x = x.op("conj") if inverse and x.dtype in COMPLEX else x
    scaled = (norm == "forward") != inverse
    x = x / (math.sqrt(length) if norm == "ortho" else length if scaled else 1)
    return moved(x, [x.ndim - 1], axis)


def _along(x: Value, vector: Value, axis: int = -1) -> Value:
    """A vector that is laid out to meet an axis of `x`, if that is the split one."""
    return follow([vector], [[axis % x.ndim]], x.layout)[0] if x.axis == axis % x.ndim else vector


def _padded(x: Value, length: int) -> Value:
    if x.shape[-1] >= length:
        return sliced(x, -1, 0, length)
    zeros = x.planner.create("zeros", shape=(*x.shape[:-1], length - x.shape[-1]), dtype=x.dtype)
    return x.op("concat", zeros, axis=-1)


def _turned(fraction: Value, like: Value) -> Value:
    """The points on the unit circle, clockwise, at these fractions of a turn."""
    return (fraction * (-2j * math.pi)).op("exp").astype(like.dtype)


def _transform(x: Value) -> Value:
    """The forward transform along the last axis, with no scaling."""
    planner, (*outer, length) = x.planner, x.shape
    rows = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
    if rows >= len(x.specs):  # Seen as a matrix: down the columns, a twist, along the rows, and read by columns.
        y = x.reshape(*outer, rows, length // rows).op("fft.fft", axis=-2)
        down = _along(y, planner.create("arange", start=rows), -2).op("expand_dims", axis=1)
        y = y * _turned(down * _along(y, planner.create("arange", start=length // rows)) / length, x)
        return moved(y.op("fft.fft", axis=-1), [y.ndim - 1], y.ndim - 2).reshape(*x.shape)
    if length > _LONGEST_CHIRP:
        raise Gathers
    # A length with no good factors: Bluestein's convolution with a chirp, at a power of two.
    padded = 1 << (max(2 * length - 1, 4 * len(x.specs) ** 2) - 1).bit_length()
    chirp = _turned(planner.create("arange", start=length).op("square") % (2 * length) / (2 * length), x)
    kernel = _padded(chirp, padded - length + 1).op("concat", sliced(chirp, 0, 1, None).op("flip")).op("conj")
    spectrum = _transform(_padded(x * chirp, padded)) * _transform(kernel)
    return sliced(_transform(spectrum.op("conj")), -1, 0, length).op("conj") * chirp / padded
