"""Discrete Fourier transforms. `numpy.fft` loads only when one is used."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec
from farside.ops.shapes import choice, integer, integers, many_axes
from farside.ops.table import define

_FROM_REAL = ("rfft", "ihfft", "rfftn")
_TO_REAL = ("irfft", "hfft", "irfftn")


def _lengths(name: str, shape: Shape, s: Any, axes: Any) -> tuple[list[int | None], tuple[int, ...]]:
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
    elif name in _TO_REAL and lengths[-1] is not None:
        lengths[-1] = 2 * (lengths[-1] - 1)
    if any(length is not None and length < 1 for length in lengths):
        raise InvalidArgumentError(f"{name} needs at least one point along each axis, and would have {lengths}")
    return lengths, places


def _transformed(name: str, x: TensorSpec, s: Any, axes: Any, norm: Any) -> TensorSpec:
    choice(norm, "norm", "backward", "ortho", "forward", None)
    lengths, places = _lengths(name, x.shape, s, axes)
    if name in _FROM_REAL:
        if x.dtype.kind == "c":
            raise DTypeError(f"{name} takes a real tensor, not {x.dtype}; use fft or fftn")
        lengths[-1] = None if lengths[-1] is None else lengths[-1] // 2 + 1
    sizes = dict(zip(places, lengths, strict=True))
    dtype = np.result_type(x.dtype, 1j)
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return TensorSpec(shape, np.finfo(dtype).dtype if name in _TO_REAL else dtype)


def _widened(x: Array) -> Array:
    """NumPy gives float16 for some transforms of float16 and float32 for others."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _define_1d(name: str) -> None:
    def infer(x: TensorSpec, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward") -> TensorSpec:
        if n is not None and integer(n, "n") < 1:
            raise InvalidArgumentError(f"n must be at least 1, not {n}")
        return _transformed(name, x, n, integer(axis, "axis"), norm)

    def kernel(x: Array, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
        return getattr(np.fft, name)(_widened(x), n, axis, norm)

    define(f"fft.{name}", infer, kernel)


def _define_nd(name: str) -> None:
    def infer(x: TensorSpec, /, *, s: Any = None, axes: Any = None, norm: Any = "backward") -> TensorSpec:
        return _transformed(name, x, s, axes, norm)

    def kernel(x: Array, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Any:
        return getattr(np.fft, name)(_widened(x), *_lengths(name, x.shape, s, axes), norm)

    define(f"fft.{name}", infer, kernel)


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
