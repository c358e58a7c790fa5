"""Living beside other libraries' arrays: pandas', xarray's and NumPy's own subclasses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api.import_hooks import when_imported
from farside.array_api.tensor import Tensor
from farside.core.dtypes import INTEGRAL, SUPPORTED
from farside.numpy.array_type import ndarray
from farside.numpy.conversion import downloaded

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
    # It takes only NumPy's scalars for single positions, so a coordinate could not be read at an `argmax`.
    if expand := getattr(indexing, "expanded_indexer", None):
        indexing.expanded_indexer = lambda key, ndim: tuple(map(_position, expand(key, ndim)))


def _position(item: Any) -> Any:
    data = getattr(item, "_data", item)
    return int(data) if type(data) is ndarray and not data.ndim and data.dtype in INTEGRAL else item


def _stays(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype not in SUPPORTED


def _leave_dates_on_the_client(computation: Any) -> None:
    """`idxmax` would put the coordinate on the device of the values."""
    if move := getattr(computation, "to_like_array", None):
        computation.to_like_array = lambda x, like: x if _stays(x) and type(like) is ndarray else move(x, like)


def _choose_dates_on_the_client(operations: Any) -> None:
    """xarray would put dates and text on the device of the condition."""

    theirs: Any = getattr(operations, "where", None)

    def where(condition: Any, x: Any, y: Any) -> Any:
        if _stays(x) or _stays(y):
            condition, x, y = downloaded((condition, x, y), "choosing among dates or text")
        return theirs(condition, x, y)

    if theirs:
        operations.where = where


when_imported("xarray.core.indexing", _index_as_numpy)
when_imported("xarray.computation.computation", _leave_dates_on_the_client)
when_imported("xarray.core.duck_array_ops", _choose_dates_on_the_client)
