"""Set functions. The values come sorted, and each NaN counts as distinct."""

from __future__ import annotations

from typing import NamedTuple

from farside.array_api.tensor import Tensor, TensorLike, call, call_many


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


def unique_all(x: TensorLike, /) -> UniqueAllResult:
    return UniqueAllResult(*call_many("unique_all", x))


def unique_counts(x: TensorLike, /) -> UniqueCountsResult:
    return UniqueCountsResult(*call_many("unique_counts", x))


def unique_inverse(x: TensorLike, /) -> UniqueInverseResult:
    return UniqueInverseResult(*call_many("unique_inverse", x))


def unique_values(x: TensorLike, /) -> Tensor:
    return call("unique_values", x)
