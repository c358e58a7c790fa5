"""Discrete Fourier transforms. `numpy.fft` loads only when one is used."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, HALF, Array, float_info
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.shapes import choice, conversion_bytes, elements, integer, integers, many_axes
from farside.ops.table import define

FROM_REAL = ("rfft", "ihfft", "rfftn")
TO_REAL = ("irfft", "hfft", "irfftn")


def signal_lengths(name: str, shape: Shape, s: Any, axes: Any) -> tuple[list[int | None], tuple[int, ...]]:
    """The length of the signal along each axis that is transformed, and those axes."""
    if axes is None and s is not None:
        axes = tuple(range(-len(integers(s, "each length in s")), 0))
    places = many_axes(axes, len(shape))
    if not places:
        raise InvalidArgumentError(f"{name} needs at least one axis to transform")
    lengths = [shape[place] for place in places]
    if s is not None:
        if len(integers(s, "each length in s")) != len(places):
            raise InvalidArgumentError(f"s {s} must have one length for each of the axes {axes}")
        lengths = [whole if given == -1 else given for given, whole in zip(integers(s, "s"), lengths, strict=True)]
    elif name in TO_REAL and lengths[-1] is not None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if any(length is not None and length < 1 for length in lengths):
        raise InvalidArgumentError(f"{name} needs at least one point along each axis, and would have {lengths}")
    return lengths, places


def _transformed(name: str, x: TensorSpec, s: Any, axes: Any, norm: Any) -> TensorSpec:
    choice(norm, "norm", "backward", "ortho", "forward", None)
    lengths, places = signal_lengths(name, x.shape, s, axes)
    if name in FROM_REAL:
        if x.dtype in COMPLEX:
            raise DTypeError(f"{name} takes a real tensor, not {x.dtype}; use fft or fftn")
        lengths[-1] = None if lengths[-1] is None else lengths[-1] // 2 + 1
    sizes = dict(zip(places, lengths, strict=True))
    dtype = np.result_type(x.dtype, 1j)
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return TensorSpec(shape, float_info(dtype).dtype if name in TO_REAL else dtype)


def _pocketfft_bytes(length: int, real: bool, several: bool) -> int:
    """Tables and buffers, as measured. It takes several lanes at once, and pads lengths with a large prime factor."""
    rest = length
    for factor in range(2, min(math.isqrt(length), 4096) + 1):
        while rest % factor == 0:
            rest //= factor
    if rest * rest > length:
        return length * (272 if several else 160)
    return length * (8 if real else 16) * (7 if several else 2)


def _workspace(name: str, x: TensorSpec, s: Any, axes: Any) -> int:
    """NumPy transforms one axis at a time, each into a new array, and may convert the input of each step."""
    lengths, places = signal_lengths(name, x.shape, s, axes)
    steps = [("fft", length, place) for length, place in zip(lengths[:-1], places, strict=False)]
    last = (name.removesuffix("n"), lengths[-1], places[-1])
    held = peak = 0
    for step, length, place in [*steps, last] if name in TO_REAL else [last, *steps[::-1]]:
        result = _transformed(step, x, length, place, None)
        source = np.dtype(np.float64 if step in FROM_REAL else np.complex128)
        converted = conversion_bytes(x, source) + conversion_bytes(result, np.result_type(result.dtype, np.float64))
        conjugated = (x.nbytes or 0) * (step == "hfft") + 4 * elements(x) * (x.dtype in HALF)
        lanes = _pocketfft_bytes(length or 1, step in FROM_REAL + TO_REAL, elements(x) > elements(x, [place]))
        peak = max(peak, held + (result.nbytes or 0) + converted + conjugated + lanes)
        x, held = result, result.nbytes or 0
    return peak - held


def _widened(x: Array) -> Array:
    """NumPy gives float16 for some transforms of float16 and float32 for others."""
    return x.astype(np.float32) if x.dtype in HALF else x


def _define_1d(name: str) -> None:
    def infer(x: TensorSpec, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward") -> TensorSpec:
        if n is not None and integer(n, "n") < 1:
            raise InvalidArgumentError(f"n must be at least 1, not {n}")
        return _transformed(name, x, n, integer(axis, "axis"), norm)

    def kernel(x: Array, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
        return getattr(np.fft, name)(_widened(x), n, axis, norm)

    define(f"fft.{name}", infer, kernel, workspace=lambda x, n=None, axis=-1, norm=None: _workspace(name, x, n, axis))


def _define_nd(name: str) -> None:
    def infer(x: TensorSpec, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> TensorSpec:
        return _transformed(name, x, s, axes, norm)

    def kernel(x: Array, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Any:
        return getattr(np.fft, name)(_widened(x), *signal_lengths(name, x.shape, s, axes), norm)

    define(f"fft.{name}", infer, kernel, workspace=lambda x, s=None, axes=None, norm=None: _workspace(name, x, s, axes))


def _define_shift(name: str) -> None:
    def infer(x: TensorSpec, /, *, axes: Any = None) -> TensorSpec:
        many_axes(axes, x.ndim)
        return x

    def kernel(x: Array, /, *, axes: Any = None) -> Any:
        places = many_axes(axes, x.ndim)
        return getattr(np.fft, name)(x, places) if places else x

    define(f"fft.{name}", infer, kernel)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _define_1d(_name)
for _name in ("fftn", "ifftn", "rfftn", "irfftn"):
    _define_nd(_name)
for _name in ("fftshift", "ifftshift"):
    _define_shift(_name)
