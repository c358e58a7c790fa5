"""What the rules share: arithmetic on shapes with unknown dimensions, and checks of attributes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, INTEGRAL, REAL_NUMERIC, Array, DType
from farside.core.errors import AxisError, DTypeError, InvalidArgumentError
from farside.core.tensor_spec import Shape, TensorSpec

INDEX = np.dtype(np.int64)


def integer(value: Any, name: str) -> int:
    if type(value) is not int:
        raise DTypeError(f"{name} must be an integer, not {value!r}")
    if not -(2**63) <= value < 2**63:
        raise InvalidArgumentError(f"{name} must fit in 64 bits, and {value} does not")
    return value


def diagonal_offset(value: Any, name: str, rows: int | None, columns: int | None) -> int:
    """An offset of any size, as the nearest one that means the same for a matrix of this shape."""
    if type(value) is not int:
        raise DTypeError(f"{name} must be an integer, not {value!r}")
    return value if rows is None or columns is None else min(max(value, -rows), columns)


def integers(value: Any, name: str) -> tuple[int, ...]:
    """An integer or a tuple of them, as a tuple."""
    return tuple([integer(item, name) for item in (value if isinstance(value, tuple) else (value,))])


def number(value: Any, name: str) -> int | float:
    if not isinstance(value, int | float):
        raise DTypeError(f"{name} must be a real number, not {value!r}")
    return value


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise DTypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(value: Any, name: str, *options: Any) -> None:
    if value not in options:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def one_axis(axis: Any, ndim: int) -> int:
    """`axis` counted from the front."""
    if not -ndim <= integer(axis, "axis") < ndim:
        raise AxisError(f"axis {axis} is out of range for a tensor of {ndim} dimensions")
    return int(axis % ndim)


def many_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """The distinct axes that an integer, a tuple or None (all of them) names."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(item, ndim) for item in integers(axis, "axis")])
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"axes {axis} name an axis twice")
    return axes


def product(sizes: Iterable[int | None]) -> int | None:
    total: int | None = 1
    for size in sizes:
        if size == 0:
            return 0
        total = None if size is None or total is None else total * size
    return total


def elements(x: TensorSpec | Array, axes: Iterable[int] | None = None) -> int:
    """How many elements there are in all, or along some axes, of a tensor whose shape is known."""
    shape: Any = x.shape
    return int(math.prod(shape if axes is None else [shape[axis] for axis in axes]))


def conversion_bytes(x: TensorSpec, dtype: DType) -> int:
    """The size of the copy that converting to `dtype` makes, if it makes one."""
    return 0 if x.dtype == dtype else elements(x) * dtype.itemsize


def same_size(first: int | None, second: int | None, complaint: str) -> int | None:
    """The size of two dimensions that have to be equal."""
    if first is not None and second is not None and first != second:
        raise InvalidArgumentError(complaint)
    return second if first is None else first


def replaced(shape: Shape, axis: int, *sizes: int | None) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reduced(shape: Shape, axes: tuple[int, ...], keepdims: Any) -> Shape:
    if flag(keepdims, "keepdims"):
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def broadcast(*shapes: Shape) -> Shape:
    result: list[int | None] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1 or (result[axis] is None and size != 1):
                result[axis] = size
            elif size not in (1, None, result[axis]):
                raise InvalidArgumentError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(result)


def check_broadcasts_to(shape: Shape, target: Shape, name: str) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, None, wanted) and wanted is not None for size, wanted in pairs):
        raise InvalidArgumentError(f"{name} of shape {shape} does not broadcast to shape {target}")


def check_integral(spec: TensorSpec, name: str) -> None:
    if spec.dtype not in INTEGRAL:
        raise DTypeError(f"{name} must have an integer dtype, not {spec.dtype}")


def check_keeps_imaginary(source: DType, target: DType) -> None:
    if source in COMPLEX and target in REAL_NUMERIC:
        raise DTypeError(f"casting {source} to {target} would drop the imaginary part; take farside.real() first")
