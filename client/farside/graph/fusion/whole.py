"""A large elementwise op that runs by itself: into an input that dies with it, and on several threads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from farside.core.dtypes import Array
from farside.core.tensor_spec import TensorSpec
from farside.core.threads import at_once
from farside.graph.fusion.nodes import SHARED_BYTES
from farside.ops.folds import in_row_order
from farside.ops.table import Op


def is_ufunc(op: Op) -> bool:
    return isinstance(op.kernel, np.ufunc) and op.elementwise


def order_of(arrays: Sequence[Array], result: TensorSpec) -> Literal["C", "F"] | None:
    """The order in which NumPy would lay the result out, if that is plain. A later sum's bits depend on it."""
    shape: Any = result.shape
    stretched = [np.broadcast_to(x, shape) for x in arrays]
    if all(map(in_row_order, stretched)):
        return "C"
    return (
        "F"
        if any(x.shape == shape and x.flags.f_contiguous for x in arrays) and all(in_row_order(x.T) for x in stretched)
        else None
    )


def run_into(out: Array, ufunc: Any, threads: int, *arrays: Array) -> Array:
    """`out` may be one of the arrays."""
    count = max(1, min(threads, out.nbytes // (SHARED_BYTES // 2)))
    axes = sorted(range(out.ndim), key=lambda axis: (out.shape[axis] < 4 * count, -out.strides[axis]))
    parts = [
        [x] * count if not x.ndim else np.array_split(np.broadcast_to(x, out.shape), count, axes[0]) for x in arrays
    ]
    at_once([functools.partial(ufunc, *own) for own in zip(*parts, np.array_split(out, count, axes[0]), strict=True)])
    return out
