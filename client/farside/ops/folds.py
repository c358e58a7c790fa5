"""Large reductions over the first axis, which take it in fixed blocks of rows.

So a worker can reduce each block while it is in the cache, and on any of its threads, and get the same bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from farside.core.dtypes import COMPLEX, HALF, Array
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import elements, many_axes, reduced
from farside.ops.table import Attrs, Kernel, Rule

LARGE_BYTES = 1 << 20  # Smaller tensors are in the cache anyway.
BLOCK_ELEMENTS = 1 << 15  # A few blocks fit the second-level cache, and each takes far longer than calling its kernel.
WIDEST_ROW = 1 << 17  # elements
_SHRINKS = 16  # The blocks' shares together are at least this many times smaller than the input.
_UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "all": np.logical_and,
    "any": np.logical_or,
}


class Fold(NamedTuple):
    rows: int  # in a block
    share: Kernel  # of one block
    shape: tuple[int, ...]  # of a share
    finish: Kernel  # the result, from all the shares in one array


def in_row_order(array: Array, strictly: bool = False) -> bool:
    """Or NumPy would lay a result out in another order. For a copy it goes `strictly` by broadcast axes too."""
    pairs = zip(array.strides, array.shape, strict=True)
    strides = [stride for stride, size in pairs if (stride or strictly) and size > 1]
    return all(a >= b for a, b in itertools.pairwise([*strides, 0]))


def fold_of(name: str, x: TensorSpec, attrs: Attrs, result: TensorSpec) -> Fold | None:
    """How a reduction takes an input in row order, unless it takes it whole."""
    if (
        name not in _UFUNCS
        or (x.nbytes or 0) < LARGE_BYTES
        or any(y.dtype in HALF or y.dtype in COMPLEX for y in (x, result))
    ):
        return None
    axes, row, ufunc = many_axes(attrs.get("axis"), x.ndim), elements(x, range(1, x.ndim)), _UFUNCS[name]
    rows = max(BLOCK_ELEMENTS // row, -(-_SHRINKS * elements(result) // row))
    if 0 not in axes or rows * row > WIDEST_ROW:
        return None
    count, final = elements(x, axes), tuple(result.shape)

    def finish(shares: Array) -> Array:
        total = ufunc.reduce(shares, 0, result.dtype)
        return np.asarray(total / np.float64(count) if name == "mean" else total, result.dtype).reshape(final)

    shape: Any = reduced(x.shape, axes, False)
    return Fold(rows, lambda block: ufunc.reduce(block, axes, result.dtype), shape, finish)


def folding(name: str, rule: Rule, specialize: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """An op's `specialize`, from the one for inputs that are taken whole."""

    def choose(x: TensorSpec, /, **attrs: Any) -> Kernel:
        whole, result = specialize(x, **attrs), rule(x, **attrs)
        assert isinstance(result, TensorSpec)
        fold = fold_of(name, x, attrs, result)
        return whole if fold is None else functools.partial(_by_blocks, fold, whole, x.shape[0])

    return choose


def _by_blocks(fold: Fold, whole: Kernel, length: Any, x: Array) -> Any:
    if not in_row_order(x, strictly=True):
        return whole(x)
    return fold.finish(np.array([fold.share(x[start : start + fold.rows]) for start in range(0, length, fold.rows)]))
