"""Living beside other libraries' arrays: pandas', xarray's and NumPy's own subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api.import_hooks import when_imported
from farside.array_api.tensor import Tensor
from farside.numpy.array_type import ndarray

# NumPy leaves these to the method of that name, if their first argument has one. So a series skips its NaNs.
METHODS = """
    all any argmax argmin argpartition argsort clip cumprod cumsum max mean min nonzero prod repeat reshape round
    searchsorted squeeze std sum swapaxes take transpose var
""".split()  # noqa: SIM905


def deferring(function: Any) -> Callable[..., Any]:
    """One of `METHODS`, which gives way as NumPy's does."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        a = args[0] if args else kwargs.get("a")
        if type(a) is ndarray or type(a) is np.ndarray or isinstance(a, Tensor | np.generic | np.memmap):
            return function(*args, **kwargs)
        return (getattr(np, function.__name__) if hasattr(a, function.__name__) else function)(*args, **kwargs)

    return run


def _index_as_numpy(indexing: Any) -> None:
    """xarray's way with the Array API refuses pointwise indexing, and takes an assignment to a grid for one."""
    standard, like_numpy = (getattr(indexing, f"{name}IndexingAdapter", None) for name in ("ArrayApi", "NdArrayLike"))
    if standard and like_numpy:
        standard.__new__ = lambda cls, array=None: like_numpy(array) if type(array) is ndarray else object.__new__(cls)


when_imported("xarray.core.indexing", _index_as_numpy)
