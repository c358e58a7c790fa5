"""What real NumPy's ufuncs and functions do when they are given our arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.tensor import Tensor, binary, kind_of, numpy_namespace, wrap
from farside.core.dtypes import SUPPORTED
from farside.core.errors import DTypeError
from farside.numpy.conversion import deliver, downloaded
from farside.numpy.ufuncs import UFUNCS, is_foreign

_HOMES = {"numpy": "", "numpy.linalg": "linalg", "numpy.fft": "fft", "numpy.lib.stride_tricks": ""}


def run_ufunc(real: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = UFUNCS.get(real)
    theirs = isinstance(inputs[0], np.generic) or type(inputs[0]) is np.ndarray  # as for one of their operators
    if theirs and ours and ours._direct is binary and method == "__call__" and not kwargs:
        return binary(ours._how, *inputs)
    outs = kwargs.get("out", ())
    if any(map(is_foreign, (*inputs, *outs))):
        return NotImplemented
    if ours is None:
        return _on_the_client(real, method, inputs, kwargs)
    results = ours._call(inputs, **kwargs) if method == "__call__" else getattr(ours, method)(*inputs, **kwargs)
    if kind_of((*inputs, *outs, kwargs.get("where"))) is not Tensor or results is None:
        return results

    def standard(x: Any) -> Any:
        return x if any(x is out for out in outs) else wrap(x._handle())

    return tuple(map(standard, results)) if isinstance(results, tuple) else standard(results)


def _on_the_client(real: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For another library's ufunc, such as one of SciPy's."""
    given, options = downloaded((inputs, kwargs), f"the ufunc {real.__name__}, which runs only on the client,")
    results = getattr(real, method)(*given, **options)
    if method == "at" and isinstance(inputs[0], Tensor):
        inputs[0][...] = given[0]
    if "out" not in kwargs:
        return results
    pairs = zip(results if isinstance(results, tuple) else (results,), kwargs["out"], strict=True)
    results = tuple([deliver(result, out) if isinstance(out, Tensor) else result for result, out in pairs])
    return results if len(results) > 1 else results[0]


def _is_given_other_than_numbers(function: Any, args: tuple[Any, ...]) -> bool:
    if function in (np.where, np.broadcast_arrays):  # They have no options, so these stand for arrays.
        args = tuple([np.asarray(x) for x in args if not isinstance(x, Tensor)])
    return any(isinstance(x, np.ndarray) and x.dtype not in SUPPORTED for x in args)


def run_function(like: Any, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
        return NotImplemented
    home, ours = _HOMES.get(function.__module__), None
    if home is not None:
        ours = vars(getattr(numpy_namespace(), home) if home else numpy_namespace()).get(function.__name__)
    if ours is not None and ours is not function:
        try:  # One with no implementation makes an array, and was given this one as `like`.
            return ours(*args, **kwargs if hasattr(function, "_implementation") else {**kwargs, "like": like})
        except DTypeError:
            if not _is_given_other_than_numbers(function, args):
                raise
    cause = f"{function.__module__}.{function.__name__}, which runs only on the client,"
    args, kwargs = downloaded((args, kwargs), cause)
    return function(*args, **kwargs)
