"""`pad`, one axis after another, so that corners are made from what earlier axes have added."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, plain
from farside.core.dtypes import INTEGRAL
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.conversion import Arr, as_array, axis_of, beside, boxed, downloaded, op, part, uploaded
from farside.numpy.creation import linspace
from farside.numpy.quantiles import median
from farside.numpy.shapes import swapaxes
from farside.ops.shapes import choice, replaced

_STATISTICS: dict[str, Any] = {
    "maximum": lambda x, axis: x.max(axis, keepdims=True),
    "minimum": lambda x, axis: x.min(axis, keepdims=True),
    "mean": lambda x, axis: x.mean(axis, keepdims=True),
    "median": lambda x, axis: median(x, axis, keepdims=True),
}
# Each mode's option, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), (None, 0)),
}


def _pairs(values: Any, ndim: int) -> Any:
    """One for each side of each axis."""
    if isinstance(values, Tensor) and not values.ndim:
        return [(values, values)] * ndim
    try:
        return np.broadcast_to(np.array(plain(values), object), (ndim, 2)).tolist()
    except ValueError:
        raise InvalidArgumentError(
            f"{values!r} is not one value, one pair, or a pair for each of {ndim} axes"
        ) from None


def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Arr:
    x = as_array(array)
    if callable(mode):
        return uploaded(
            np.pad(downloaded(x, "padding by a Python function"), pad_width, mode, **kwargs), None, beside(x)
        )
    choice(mode, "mode", *_OPTIONS)
    name, default = _OPTIONS[mode]
    if unknown := kwargs.keys() - {name}:
        raise InvalidArgumentError(f"the mode {mode!r} does not take {', '.join(sorted(unknown))}")
    if isinstance(pad_width, dict):
        by_axis = {axis_of(axis, x.ndim): _pairs(width, 1)[0] for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths, options = _pairs(pad_width, x.ndim), _pairs(kwargs.get(name or "", default), x.ndim)
    if not all(type(width) is int for pair in widths for width in pair):
        raise DTypeError(f"pad_width must be made of integers, not {pad_width!r}")
    if any(width < 0 for pair in widths for width in pair):
        raise InvalidArgumentError(f"pad_width must not be negative, and is {pad_width!r}")
    given = x
    for axis, (pair, own) in enumerate(zip(widths, options, strict=True)):
        if any(pair):
            if x.shape[axis] == 0 and mode not in ("constant", "empty"):
                raise InvalidArgumentError(f"axis {axis} is empty, so it can be padded only with a constant")
            before, after = (_margin(x, axis, side, pair[side], mode, own[side]) for side in (0, 1))
            x = op("concat", before, x, after, axis=axis)
    return boxed(x.copy()) if x is given else x


def _margin(x: Arr, axis: int, side: int, width: int, mode: str, option: Any) -> Arr:
    """What goes before `x` if `side` is 0, and after it if that is 1."""

    def end(count: int | None) -> Arr:
        return part(x, axis, count and -count, None) if side else part(x, axis, 0, count)

    shape = replaced(x.shape, axis, width)
    if mode in ("constant", "empty") or not width:
        value = option if width else 0
        value = value if isinstance(value, Tensor) else np.asarray(value).astype(x.dtype)
        return op("full", value, shape=shape, dtype=x.dtype, device=beside(x))
    if mode == "edge":
        return op("broadcast_to", end(1), shape=shape)
    if mode in _STATISTICS:
        found = _STATISTICS[mode](end(option) if option != 0 else part(x, axis, 0, 0), axis)
        return op("broadcast_to", (found.round() if x.dtype in INTEGRAL else found).astype(x.dtype), shape=shape)
    if mode == "linear_ramp":
        ramp = swapaxes(linspace(np.asarray(option), end(1), width, False, dtype=x.dtype), 0, axis + 1)[0]
        return op("flip", ramp, axis=axis) if side else ramp
    size = x.shape[axis]
    positions = np.arange(size, size + width) if side else np.arange(-width, 0)
    if mode == "wrap":
        return op("take", x, positions % size, axis=axis)
    choice(option, "reflect_type", "even", "odd")
    half = max(1, size - (mode == "reflect"))
    laps, rest = np.divmod(positions, 2 * half)
    mirrored = rest >= size
    found = op("take", x, np.where(mirrored, 2 * half - rest - (mode == "symmetric"), rest) % size, axis=axis)
    if option == "even" or size == 1:
        return found
    first, last = part(x, axis, 0, 1), part(x, axis, -1, None)
    laps, mirrored = (own.reshape(-1, *[1] * (x.ndim - axis - 1)) for own in (laps.astype(x.dtype), mirrored))
    return op("where", mirrored, 2 * last - found, found) + laps * (2 * (last - first))
