"""Products of arrays."""

from __future__ import annotations

from typing import Any

from farside.array_api.tensor import binary, plain
from farside.core.errors import InvalidArgumentError
from farside.numpy.array_type import ndarray
from farside.numpy.conversion import Arr, along, as_array, as_arrays, boxed, deliver, flat, op, shaped_as
from farside.numpy.shapes import diagonal, moveaxis
from farside.ops.table import OPS

_MATMUL = OPS["matmul"]


def dot(a: Any, b: Any, out: Any = None) -> Arr:
    if type(a) is not ndarray or type(b) is not ndarray:
        a, b = as_arrays(a, b)
    if not a.ndim or not (ndim := b.ndim):
        result = a * b
    else:
        result = binary(_MATMUL, a, b) if ndim <= 2 else op("tensordot", a, b, axes=(-1, -2))
    return result if out is None else deliver(result, out, "no")


def inner(a: Any, b: Any, /) -> Arr:
    a, b = as_arrays(a, b)
    return op("tensordot", a, b, axes=(-1, -1)) if a.ndim and b.ndim else a * b


def vdot(a: Any, b: Any, /) -> Arr:
    return op("vecdot", *map(flat, as_arrays(a, b)))


def outer(a: Any, b: Any, out: Any = None) -> Arr:
    a, b = as_arrays(a, b)
    return deliver(along(flat(a), 0, 2) * flat(b), out, "same_kind")


def tensordot(a: Any, b: Any, axes: Any = 2) -> Arr:
    return boxed(op("tensordot", *as_arrays(a, b), axes=plain(axes)))


def kron(a: Any, b: Any) -> Arr:
    a, b = as_arrays(a, b)
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    spread = shaped_as(a, [n for size in first for n in (size, 1)]) * shaped_as(
        b, [n for size in second for n in (1, size)]
    )
    return shaped_as(spread, [m * n for m, n in zip(first, second, strict=True)])


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Arr:
    return diagonal(as_array(a), offset, axis1, axis2).sum(-1, dtype, out)


def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Arr:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = as_arrays(a, b)
    a, b = moveaxis(a, axisa, 0), moveaxis(b, axisb, 0)
    if not {len(a), len(b)} <= {2, 3}:
        raise InvalidArgumentError(f"a cross product is of vectors of 2 or 3 elements, not {len(a)} and {len(b)}")
    u, v = ([*x, False][:3] for x in (a, b))
    if len(a) == len(b) == 2:
        return boxed(u[0] * v[1] - u[1] * v[0])
    return op("stack", *[u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axisc)
