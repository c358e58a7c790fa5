"""The operators of `Tensor`. They are the hot path, so each is written out in full and makes a single call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from farside.array_api.storage import Storage
from farside.ops.table import OPS, Op
from farside.runtime import UnsupportedOperand, apply, fast_paths

if TYPE_CHECKING:
    from farside.array_api.tensor import Tensor, TensorLike

_ABS = OPS["abs"]
_ADD = OPS["add"]
_BITWISE_AND = OPS["bitwise_and"]
_BITWISE_INVERT = OPS["bitwise_invert"]
_BITWISE_LEFT_SHIFT = OPS["bitwise_left_shift"]
_BITWISE_OR = OPS["bitwise_or"]
_BITWISE_RIGHT_SHIFT = OPS["bitwise_right_shift"]
_BITWISE_XOR = OPS["bitwise_xor"]
_DIVIDE = OPS["divide"]
_EQUAL = OPS["equal"]
_FLOOR_DIVIDE = OPS["floor_divide"]
_GREATER = OPS["greater"]
_GREATER_EQUAL = OPS["greater_equal"]
_LESS = OPS["less"]
_LESS_EQUAL = OPS["less_equal"]
_MATMUL = OPS["matmul"]
_MULTIPLY = OPS["multiply"]
_NEGATIVE = OPS["negative"]
_NOT_EQUAL = OPS["not_equal"]
_POSITIVE = OPS["positive"]
_POW = OPS["pow"]
_REMAINDER = OPS["remainder"]
_SUBTRACT = OPS["subtract"]

unary: Callable[[Op, Any], Tensor]
binary: Callable[[Op, Any, Any], Tensor]


def bind(cls: type[Tensor]) -> tuple[Callable[[Op, Any], Tensor], Callable[[Op, Any, Any], Tensor]]:
    """Make `unary` and `binary`. They hold the class of their results, which exists only after this module has run."""
    global unary, binary
    unary, binary = fast_paths(cls, apply)
    return unary, binary


class Operators(Storage):
    def __abs__(self) -> Tensor:
        return unary(_ABS, self)

    def __neg__(self) -> Tensor:
        return unary(_NEGATIVE, self)

    def __pos__(self) -> Tensor:
        return unary(_POSITIVE, self)

    def __invert__(self) -> Tensor:
        return unary(_BITWISE_INVERT, self)

    def __eq__(self, other: TensorLike, /) -> Tensor:  # type: ignore[override]
        try:
            return binary(_EQUAL, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __ne__(self, other: TensorLike, /) -> Tensor:  # type: ignore[override]
        try:
            return binary(_NOT_EQUAL, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __lt__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_LESS, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __le__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_LESS_EQUAL, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __gt__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_GREATER, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __ge__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_GREATER_EQUAL, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __add__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_ADD, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __radd__(self, other: TensorLike, /) -> Tensor:
        return binary(_ADD, other, self)

    def __iadd__(self, other: TensorLike, /) -> Self:
        return self._combine(_ADD, other)

    def __sub__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_SUBTRACT, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rsub__(self, other: TensorLike, /) -> Tensor:
        return binary(_SUBTRACT, other, self)

    def __isub__(self, other: TensorLike, /) -> Self:
        return self._combine(_SUBTRACT, other)

    def __mul__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_MULTIPLY, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rmul__(self, other: TensorLike, /) -> Tensor:
        return binary(_MULTIPLY, other, self)

    def __imul__(self, other: TensorLike, /) -> Self:
        return self._combine(_MULTIPLY, other)

    def __truediv__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_DIVIDE, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rtruediv__(self, other: TensorLike, /) -> Tensor:
        return binary(_DIVIDE, other, self)

    def __itruediv__(self, other: TensorLike, /) -> Self:
        return self._combine(_DIVIDE, other)

    def __floordiv__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_FLOOR_DIVIDE, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rfloordiv__(self, other: TensorLike, /) -> Tensor:
        return binary(_FLOOR_DIVIDE, other, self)

    def __ifloordiv__(self, other: TensorLike, /) -> Self:
        return self._combine(_FLOOR_DIVIDE, other)

    def __mod__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_REMAINDER, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rmod__(self, other: TensorLike, /) -> Tensor:
        return binary(_REMAINDER, other, self)

    def __imod__(self, other: TensorLike, /) -> Self:
        return self._combine(_REMAINDER, other)

    def __pow__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_POW, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rpow__(self, other: TensorLike, /) -> Tensor:
        return binary(_POW, other, self)

    def __ipow__(self, other: TensorLike, /) -> Self:
        return self._combine(_POW, other)

    def __matmul__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_MATMUL, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rmatmul__(self, other: TensorLike, /) -> Tensor:
        return binary(_MATMUL, other, self)

    def __imatmul__(self, other: TensorLike, /) -> Self:
        return self._combine(_MATMUL, other)

    def __and__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_BITWISE_AND, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rand__(self, other: TensorLike, /) -> Tensor:
        return binary(_BITWISE_AND, other, self)

    def __iand__(self, other: TensorLike, /) -> Self:
        return self._combine(_BITWISE_AND, other)

    def __or__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_BITWISE_OR, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __ror__(self, other: TensorLike, /) -> Tensor:
        return binary(_BITWISE_OR, other, self)

    def __ior__(self, other: TensorLike, /) -> Self:
        return self._combine(_BITWISE_OR, other)

    def __xor__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_BITWISE_XOR, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rxor__(self, other: TensorLike, /) -> Tensor:
        return binary(_BITWISE_XOR, other, self)

    def __ixor__(self, other: TensorLike, /) -> Self:
        return self._combine(_BITWISE_XOR, other)

    def __lshift__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_BITWISE_LEFT_SHIFT, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rlshift__(self, other: TensorLike, /) -> Tensor:
        return binary(_BITWISE_LEFT_SHIFT, other, self)

    def __ilshift__(self, other: TensorLike, /) -> Self:
        return self._combine(_BITWISE_LEFT_SHIFT, other)

    def __rshift__(self, other: TensorLike, /) -> Tensor:
        try:
            return binary(_BITWISE_RIGHT_SHIFT, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rrshift__(self, other: TensorLike, /) -> Tensor:
        return binary(_BITWISE_RIGHT_SHIFT, other, self)

    def __irshift__(self, other: TensorLike, /) -> Self:
        return self._combine(_BITWISE_RIGHT_SHIFT, other)
