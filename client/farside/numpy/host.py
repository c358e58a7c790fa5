"""Functions that work on the client: with dtypes, text, the client's files, or a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor
from farside.core.dtypes import SUPPORTED
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError
from farside.numpy.conversion import (
    Arr,
    as_array,
    axes_of,
    axis_of,
    beside,
    downloaded,
    first_tensor,
    op,
    shaped_as,
    uploaded,
)
from farside.numpy.shapes import moveaxis


def _by_dtype(function: Any) -> Callable[..., Any]:
    """For one that looks only at its arguments' dtypes."""

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*[np.empty(0, x.dtype) if isinstance(x, Tensor) else x for x in args], **kwargs)

    return run


def _exporting(function: Any) -> Callable[..., Any]:
    """For one whose very purpose is to take the elements out, so that `downloads=` does not apply."""

    def taken(x: Any) -> Any:
        if function.__name__ in ("save", "savez", "savez_compressed") and getattr(x, "dtype", None) == "bfloat16":
            raise DTypeError("NumPy's files would keep bfloat16 as raw bytes; convert it to float32, or use far.save")
        return x if not isinstance(x, Tensor) else x.numpy()[()] if x._is_scalar else x.numpy()

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*map(taken, args), **{name: taken(x) for name, x in kwargs.items()})

    return run


def _on_device(result: Any, like: Any) -> Any:
    """What is no array of numbers, such as the archive that `load` gives, stays as it is."""
    if type(result) in (tuple, list):
        return type(result)([_on_device(item, like) for item in result])
    if isinstance(result, np.memmap) and result.mode in ("r+", "w+"):
        raise UnimplementedError("writes to an array on a device would not reach the file; use numpy.load")
    numeric = type(result) in (np.ndarray, np.memmap) and result.dtype in SUPPORTED
    return uploaded(result, None, beside(like)) if numeric else result


def _importing(function: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def run(*args: Any, like: Any = None, **kwargs: Any) -> Any:
        return _on_device(function(*args, **kwargs), like)

    return run


can_cast, common_type, result_type = map(_by_dtype, (np.can_cast, np.common_type, np.result_type))
save, savetxt, savez, savez_compressed = map(_exporting, (np.save, np.savetxt, np.savez, np.savez_compressed))
array2string, array_repr, array_str = map(_exporting, (np.array2string, np.array_repr, np.array_str))
format_float_positional, format_float_scientific = map(
    _exporting, (np.format_float_positional, np.format_float_scientific)
)
load, loadtxt, genfromtxt, fromfile = map(_importing, (np.load, np.loadtxt, np.genfromtxt, np.fromfile))
frombuffer, fromiter, fromstring = map(_importing, (np.frombuffer, np.fromiter, np.fromstring))


def min_scalar_type(a: Any, /) -> Any:
    return a.dtype if isinstance(a, Tensor) and a.ndim else np.min_scalar_type(downloaded(a, "min_scalar_type"))


def isscalar(element: Any) -> bool:
    return element._is_scalar if isinstance(element, Tensor) else np.isscalar(element)


def isfortran(a: Any) -> bool:
    return bool((as_array(a) if isinstance(a, Tensor) else a).flags.fnc)


class vectorize(np.vectorize):
    """The Python function runs on the client, so the arrays are downloaded, and the results go back beside them."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        like = first_tensor([*args, *kwargs.values()])
        args, kwargs = downloaded((args, kwargs), "vectorize")
        return _on_device(super().__call__(*args, **kwargs), like)


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Arr:
    """The function is called for each lane, which stays on the device."""
    axis = axis_of(axis, (arr := as_array(arr)).ndim)
    lanes = moveaxis(arr, axis, -1)
    if 0 in lanes.shape[:-1]:
        raise InvalidArgumentError(f"an array of shape {arr.shape} has no lane along axis {axis} to apply it to")
    results = [as_array(func1d(lanes[at], *args, **kwargs), None, arr) for at in np.ndindex(lanes.shape[:-1])]
    first = results[0]
    joined = op("stack", *[op("broadcast_to", x.astype(first.dtype), shape=first.shape) for x in results])
    own = range(arr.ndim - 1, arr.ndim - 1 + first.ndim)
    return moveaxis(shaped_as(joined, lanes.shape[:-1] + first.shape), own, range(axis, axis + first.ndim))


def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Arr:
    a = as_array(a)
    for axis in axes_of(axes, a.ndim):
        result = as_array(func(a, axis), None, a)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise InvalidArgumentError(f"the function gave shape {result.shape} for an array of shape {a.shape}")
        a = result if result.ndim == a.ndim else op("expand_dims", result, axis=axis)
    return a
