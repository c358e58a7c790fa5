"""The namespace for version 2025.12 of the standard: `farside`, but for the results which that version changed."""

from __future__ import annotations

import sys
from typing import Any, Literal

import numpy as np

from farside.array_api import creation, inspection, manipulation, searching
from farside.array_api.data_types import result_type
from farside.array_api.tensor import Tensor, TensorLike, shaped
from farside.core.dtypes import FLOATING
from farside.runtime import Device

__array_api_version__ = "2025.12"

_FARSIDE = sys.modules["farside"]


class _Info(inspection.Info):
    def devices(self) -> tuple[Device, ...]:  # type: ignore[override]
        return tuple(super().devices())


def __array_namespace_info__() -> _Info:
    return _Info()


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    return tuple(manipulation.broadcast_arrays(*arrays))


def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    return tuple(creation.meshgrid(*arrays, indexing=indexing))


def searchsorted(
    x1: TensorLike, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: TensorLike | None = None
) -> Tensor:
    """A Python number is rounded to the precision of `x1`, as it is in a comparison."""
    if type(x2) in (int, float, complex) and (x1 := shaped(x1)).dtype in FLOATING:
        with np.errstate(over="ignore"):
            x2 = np.asarray(x2, result_type(x1, x2))
    return searching.searchsorted(x1, x2, side=side, sorter=sorter)


def __getattr__(name: str) -> Any:
    if name != "__all__" and name not in _FARSIDE.__all__:
        raise AttributeError(f"module 'farside' has no attribute {name!r}")
    value = globals()[name] = getattr(_FARSIDE, name)
    return value


def __dir__() -> list[str]:
    return [*_FARSIDE.__all__, "__array_api_version__"]
