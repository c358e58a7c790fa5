"""Random numbers, drawn on the device that needs them.

A stream is a seed and a count of its draws. Each draw is a pure function of the two, so a seed gives the same numbers
on every CPU device, and draws on different devices need not wait for each other.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.array_api.data_types import astype
from farside.array_api.tensor import Axes, Tensor, TensorLike, call, known_size, plain, shaped
from farside.core.dtypes import BOOLEAN, EXACT, as_dtype
from farside.core.errors import InvalidArgumentError
from farside.ops.shapes import broadcast, check_broadcasts_to, integers, one_axis
from farside.runtime import SCOPE, DeviceLike, device_near

__all__ = ["Generator", "default_rng"]

_COUNTING = threading.Lock()  # One for all streams, so that a stream can be copied and pickled.


class Generator:
    """A stream of random numbers, made by `default_rng`. Its methods are NumPy's, with `device=` added."""

    def __init__(self, seed: int | Sequence[int] | None = None) -> None:
        try:
            state = np.random.SeedSequence(plain(seed)).generate_state(1, np.uint64)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"a seed is a non-negative integer or a list of them, not {seed!r}") from None
        self._seed = int(state[0]) >> 1
        self._draws = 0
        scope = SCOPE.get()
        self._made_in = None if seed is None else scope.last_interceptor()._stream_token
        # Each component has its own stream.
        self._parallel = scope.device if scope.device and scope.device._has_components() else None

    def _next_key(self, device: DeviceLike | None) -> tuple[Any, Any]:
        """The two operands that key the next draw, which will run on `device`."""
        return self._seed, SCOPE.get().last_interceptor()._next_draw(self) or self._advance()

    def _advance(self) -> int:
        with _COUNTING:
            self._draws += 1
            return self._draws

    def _draw(self, name: str, *operands: Any, device: DeviceLike | None, **attrs: Any) -> Tensor:
        seed, counter = self._next_key(device)
        if self._parallel is not None:
            seed = call("bitwise_xor", call("component_index", device=self._parallel), seed, device=self._parallel)
        return call(name, seed, counter, *operands, device=device, **attrs)

    def random(self, size: Axes | None = None, dtype: Any = "float64", *, device: DeviceLike | None = None) -> Tensor:
        """Uniform on [0, 1)."""
        return self._draw("random.random", shape=_shape(size), dtype=dtype, device=device)

    def normal(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Axes | None = None,
        *,
        dtype: Any = "float64",
        device: DeviceLike | None = None,
    ) -> Tensor:
        if not isinstance(scale, Tensor) and np.any(np.less(scale, 0)):
            raise InvalidArgumentError(f"scale must not be negative, and is {scale}")
        device = _beside(device, loc, scale)
        draw = self._draw("random.standard_normal", shape=_shape(size, loc, scale), dtype=dtype, device=device)
        return _stretched(draw, loc, scale, device)

    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Axes | None = None,
        *,
        dtype: Any = "float64",
        device: DeviceLike | None = None,
    ) -> Tensor:
        device = _beside(device, low, high)
        shape = _shape(size, low, high)
        if isinstance(low, Tensor) or isinstance(high, Tensor):
            width: TensorLike = call("subtract", high, low, device=device)
        else:
            width = np.subtract(high, low, dtype=np.float64)
            if not np.all(np.isfinite(width) & np.greater_equal(width, 0)):
                raise InvalidArgumentError(f"low and high must be finite and in order, not {low} and {high}")
        return _stretched(self._draw("random.random", shape=shape, dtype=dtype, device=device), low, width, device)

    def integers(
        self,
        low: TensorLike,
        high: TensorLike | None = None,
        size: Axes | None = None,
        dtype: Any = "int64",
        endpoint: bool = False,
        *,
        device: DeviceLike | None = None,
    ) -> Tensor:
        """Uniform from `low` up to `high`, or from 0 up to `low`. The upper end is left out unless `endpoint`."""
        low, high = (0, low) if high is None else (low, high)
        if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
            low, high, endpoint = int(low), int(high) - (not endpoint), True
            _check_range(low, high, dtype)
        shape = _shape(size, low, high)
        return self._draw("random.integers", low, high, shape=shape, dtype=dtype, endpoint=endpoint, device=device)

    def permutation(self, x: TensorLike, axis: int = 0, *, device: DeviceLike | None = None) -> Tensor:
        """The integers below `x` in a random order, or the tensor `x` shuffled along an axis."""
        if isinstance(x, int | np.integer):
            return self._draw("random.permutation", n=x, device=device)
        x, device = shaped(x), _beside(device, x)
        order = self._draw("random.permutation", n=known_size(x, one_axis(plain(axis), x.ndim)), device=device)
        return call("take", x, order, axis=axis, device=device)


def default_rng(seed: int | Sequence[int] | Generator | None = None) -> Generator:
    """A stream that starts from `seed`, or from the system's entropy. Its numbers are not those of NumPy's stream."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def _shape(size: Axes | None, *parameters: TensorLike) -> tuple[Any, ...]:
    needed = broadcast(*[shaped(parameter).shape for parameter in parameters])
    if size is None:
        return needed
    shape = integers(plain(size), "size")
    check_broadcasts_to(needed, shape, "a parameter")
    return shape


def _beside(device: DeviceLike | None, *parameters: TensorLike) -> DeviceLike | None:
    """Where to draw: as told, or else where a parameter lives on a worker."""
    for parameter in parameters:
        if isinstance(parameter, Tensor) and not parameter.device.is_local:
            return device_near(parameter._handle(), device)
    return device


def _stretched(draw: Tensor, offset: TensorLike, factor: TensorLike, device: DeviceLike | None) -> Tensor:
    result = draw
    for name, operand, neutral in (("multiply", factor, 1), ("add", offset, 0)):
        operand = float(operand) if isinstance(operand, np.floating | np.integer) else operand
        if not isinstance(operand, int | float) or operand != neutral:
            result = call(name, result, operand, device=device)
    return astype(result, draw.dtype, copy=False, device=device)


def _check_range(first: int, last: int, dtype: Any) -> None:
    if first > last:
        raise InvalidArgumentError(f"there is no integer from {first} to {last}; low must be below high")
    dtype = as_dtype(dtype)
    if dtype in EXACT:
        least, most = (0, 1) if dtype in BOOLEAN else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if first < least or last > most:
            raise InvalidArgumentError(f"the integers from {first} to {last} do not all fit {dtype}")
