"""Set functions. The values come sorted, and each NaN counts as distinct."""

from __future__ import annotations

from typing import NamedTuple

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, call, call_many, plain
from farside.core.dtypes import INTEGRAL
from farside.ops.shapes import flag
from farside.runtime import device_near


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or with `invert`, none."""
    invert = flag(plain(invert), "invert")
    device = next((device_near(x._handle(), None) for x in (x1, x2) if isinstance(x, Tensor)), None)
    x1, x2 = (asarray(x, device=None if isinstance(x, Tensor) else device) for x in (x1, x2))
    ordered = call("sort", x2 if x2.ndim == 1 else x2.reshape(-1), stable=False)
    # A signed integer and a uint64 would be searched for as floats, which cannot tell large ones apart.
    keys = x1.astype(x2.dtype, copy=False) if {x1.dtype, x2.dtype} <= INTEGRAL else x1
    first, last = (call("searchsorted", ordered, keys, side=side) for side in ("left", "right"))
    found = (first < last) & (keys == x1)  # The search also finds a NaN, and an integer that wrapped around.
    return ~found if invert else found


def unique_all(x: TensorLike, /) -> UniqueAllResult:
    return UniqueAllResult(*call_many("unique_all", x))


def unique_counts(x: TensorLike, /) -> UniqueCountsResult:
    return UniqueCountsResult(*call_many("unique_counts", x))


def unique_inverse(x: TensorLike, /) -> UniqueInverseResult:
    return UniqueInverseResult(*call_many("unique_inverse", x))


def unique_values(x: TensorLike, /) -> Tensor:
    return call("unique_values", x)
