"""How a torch tensor lies in its storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from farside.core.dtypes import ALL_NAMES, BY_NAME
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.aten.private import negated

_DTYPE_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64 complex32 complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise DTypeError(f"a tensor on a worker cannot have the dtype {dtype}")
    return _NAMES[dtype]


class View(NamedTuple):
    """All but the offset, which is an operand."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> View:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg())

    @classmethod
    def dense_like(cls, tensor: torch.Tensor) -> View:
        """The view of a new tensor of this shape, in the same order if that leaves no gaps and no overlaps."""
        view = cls(tensor.dtype, tuple(tensor.shape), tensor.stride())
        return view if view.is_dense else cls(view.dtype, view.shape, c_strides(view.shape))

    def encode(self) -> list[Any]:
        return [dtype_name(self.dtype), list(self.shape), list(self.strides), self.conjugated, self.negated]

    @classmethod
    def decode(cls, encoded: Any) -> View:
        dtype, shape, strides, conjugated, negative = encoded
        if len(shape) != len(strides) or any(type(n) is not int or not 0 <= n < 1 << 63 for n in (*shape, *strides)):
            raise InvalidArgumentError("a view has a size and a stride for each axis, and none is negative")
        return cls(DTYPES[dtype], tuple(shape), tuple(strides), bool(conjugated), bool(negative))

    @property
    def nbytes(self) -> int:
        """Of its elements, however many of them share their memory."""
        return int(math.prod(self.shape) * self.dtype.itemsize)

    @property
    def spec(self) -> TensorSpec:
        """Of a storage that is made for it."""
        name = dtype_name(self.dtype)
        return TensorSpec(self.shape, BY_NAME[name]) if name in ALL_NAMES else TensorSpec((self.nbytes,), "uint8")

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return int((last + 1) * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True

    def flagged(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.conj() if self.conjugated else tensor
        return negated(tensor) if self.negated else tensor

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return self.flagged(torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device))


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))
