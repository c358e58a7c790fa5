"""What is known of a tensor without looking at its elements."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from farside.core.dtypes import NAMES, DType, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError

Shape: TypeAlias = tuple[int | None, ...]

MAX_RANK = 64  # NumPy's own limit
_MAX_DIMENSION = 2**63 - 1


class TensorSpec:
    """A shape and a dtype. A dimension that is not known is None. Immutable and hashable."""

    __slots__ = ("_key", "dtype", "nbytes", "shape")

    shape: Shape
    dtype: DType
    nbytes: int | None

    def __init__(self, shape: Iterable[int | None], dtype: Any) -> None:
        try:
            self.shape = tuple([None if size is None else operator.index(size) for size in shape])
        except TypeError:
            raise DTypeError(f"a shape is a sequence of integers, not {shape!r}") from None
        if len(self.shape) > MAX_RANK:
            raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, not {len(self.shape)}")
        self.dtype = as_dtype(dtype)
        nbytes: int | None = self.dtype.itemsize
        for size in self.shape:
            if size is not None and not 0 <= size <= _MAX_DIMENSION:
                raise InvalidArgumentError(f"shape {self.shape} has a dimension that is negative or too large")
            nbytes = None if size is None or nbytes is None else nbytes * size
        self.nbytes = nbytes
        # Dispatch keys its caches by this, because a string remembers its hash and a tuple does not.
        self._key = f"{NAMES[self.dtype]}{self.shape}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def accepts(self, shape: Shape, dtype: DType) -> bool:
        """Whether a tensor of this shape and dtype fits the spec."""
        return (
            dtype == self.dtype
            and len(shape) == len(self.shape)
            and all(ours is None or ours == theirs for ours, theirs in zip(self.shape, shape, strict=True))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {NAMES[self.dtype]})"
