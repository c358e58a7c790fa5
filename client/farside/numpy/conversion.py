"""What the functions share: taking arguments as arrays, issuing ops, and handing results to `out=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from farside.array_api import creation
from farside.array_api.downloads import read_implicitly
from farside.array_api.keys import on_axis
from farside.array_api.tensor import Tensor, call, plain, plain_attrs, wrap
from farside.array_api.variable import Variable
from farside.core.dtypes import COMPLEX, FLOATING, REAL_NUMERIC, DType, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.array_type import flatiter, ndarray, real_for
from farside.ops.shapes import many_axes, one_axis
from farside.ops.table import OPS
from farside.runtime import DeviceLike, apply, device_near

# An `ndarray`, or for an argument whatever NumPy would make an array of. Operators on tensors are declared to give a
# `Tensor`, so a closer type would need a cast in every formula.
Arr: TypeAlias = Any

NUMBERS = (bool, int, float, complex)


def op(name: str, /, *operands: Any, device: DeviceLike | None = None, **attrs: Any) -> Arr:
    """Run an op that has one output, which is no view."""
    if len(operands) == 1 and device is None and type(operands[0]) is ndarray:
        return call(name, *operands, **attrs)
    return wrap(apply(OPS[name], operands, plain_attrs(attrs), device)[0], ndarray)


def ops(name: str, /, *operands: Any, **attrs: Any) -> list[Arr]:
    return [wrap(handle, ndarray) for handle in apply(OPS[name], operands, plain_attrs(attrs))]


def boxed(x: Arr) -> Arr:
    """A new result, as an array even if it has no dimensions."""
    x._boxed = True
    return x


def beside(like: Any, device: DeviceLike | None = None) -> DeviceLike | None:
    """Where to make an array that will be used with `like`. NumPy's only device, "cpu", is no choice at all."""
    device = None if isinstance(device, str) and device == "cpu" else device
    if not isinstance(like, Tensor):
        return device
    return device_near(like._resource if isinstance(like, Variable) else like._root()._h, device)


def as_array(x: Any, dtype: Any = None, like: Any = None) -> Arr:
    """`x` itself or a view of it, if it is a tensor of that dtype. Anything else is put beside `like`."""
    if type(x) is not ndarray:
        if isinstance(x, Variable):
            x = boxed(wrap(x._handle(), ndarray))
        elif isinstance(x, Tensor):
            x = x._viewed(None, ndarray)
        elif isinstance(x, flatiter):
            x = x.copy()
        elif hasattr(x, "dims") and isinstance(getattr(x, "data", None), Tensor):  # one of xarray's
            x = as_array(x.data)
        else:
            return uploaded(x, dtype, beside(like))
    return x if dtype is None else x.astype(dtype, copy=False)


def uploaded(x: Any, dtype: Any, device: DeviceLike | None) -> Arr:
    if isinstance(x, np.ndarray | np.generic) and dtype is not None:
        x = real_for(x, as_dtype(dtype))
    result = wrap(creation.asarray(x, dtype=dtype, device=device)._h, ndarray)
    return result if isinstance(x, (*NUMBERS, np.generic)) else boxed(result)


def first_tensor(values: Sequence[Any]) -> Tensor | None:
    """The one to put other operands beside: the first, among nested lists too, that is not on the client."""
    found = [x for x in map(creation.first_tensor, values) if x is not None]
    return next((x for x in found if not x.device.is_local), found[0] if found else None)


def as_arrays(*values: Any) -> list[Arr]:
    like = None if all(isinstance(x, Tensor) for x in values) else first_tensor(values)
    return [as_array(x, None, like) for x in values]


def operand(x: Any, like: Any = None) -> Any:
    """What an op takes. Python's numbers stay weak, and nothing is uploaded before the op has been placed."""
    if isinstance(x, (Tensor, *NUMBERS, np.ndarray, np.generic)):
        return x
    if isinstance(x, flatiter) or creation.first_tensor(x) is not None:
        return as_array(x, None, like)
    return x if isinstance(x, list | tuple) else np.asarray(x)


def on_host(x: Any) -> Any:
    """A small argument, such as a shape or a list of cuts, as Python's numbers and tuples."""
    return plain(x)


def downloaded(x: Any, cause: str) -> Any:
    """With NumPy's arrays in the place of tensors, in nested lists, tuples and dicts too."""
    if isinstance(x, Tensor):
        array = read_implicitly(x, cause, "write it with functions that farside.numpy has")
        return array[()] if x._is_scalar else array
    if type(x) in (list, tuple):
        return type(x)([downloaded(item, cause) for item in x])
    return {key: downloaded(item, cause) for key, item in x.items()} if type(x) is dict else x


def deliver(result: Arr, out: Any, casting: Any = "unsafe", *, broadcast: bool = False) -> Arr:
    """The result, or `out` after the result has been written to it."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    if out is None:
        return result
    if out is ...:
        return boxed(result)
    if not isinstance(out, Tensor | np.ndarray) or (isinstance(out, Tensor) and out._is_scalar):
        raise DTypeError(f"out must be an array, not {'a scalar' if isinstance(out, Tensor) else type(out).__name__}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise DTypeError(f"cannot cast the result from {result.dtype} to {out.dtype} with the rule {casting!r}")
    if result.shape != out.shape and not (broadcast and result.ndim <= out.ndim):
        raise InvalidArgumentError(f"out has the shape {out.shape}, but the result has {result.shape}")
    result = real_for(result, out.dtype)
    out[...] = result if isinstance(out, Tensor) else downloaded(result, "writing to a NumPy array")
    return out


def refuse_if(fault: Arr, message: str, error: type[Exception] = InvalidArgumentError) -> None:
    """A check on values, for which the client waits. A trace has no values, and goes without."""
    if not is_traced(fault) and fault.any():
        raise error(message)


def is_traced(x: Arr) -> bool:
    return isinstance(x, Tensor) and x._handle().trace is not None


def axis_of(axis: Any, ndim: int) -> int:
    return one_axis(plain(axis), ndim)


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    return many_axes(plain(axis), ndim)


def flat_unless(x: Arr, axis: Any) -> tuple[Arr, int]:
    """An array and an axis of it, where None, or any axis of an array with none, means the flattened array."""
    x = as_array(x)
    x = flat(x) if axis is None or not x.ndim else x
    return x, axis_of(0 if axis is None else axis, x.ndim)


def flat(x: Arr) -> Arr:
    return x if x.ndim == 1 else op("reshape", x, shape=-1)


def shaped_as(x: Arr, shape: Sequence[Any]) -> Arr:
    """One size may be None, as in a trace that leaves it open."""
    return op("reshape", x, shape=tuple([-1 if size is None else size for size in shape]))


def along(x: Arr, axis: int, ndim: int) -> Arr:
    """A vector, made to run along one axis of an array of `ndim` dimensions."""
    return op("expand_dims", x, axis=tuple([other for other in range(ndim) if other != axis % ndim]))


def part(x: Arr, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Arr:
    """A slice along one axis that is no view."""
    return op("getitem", x, index=on_axis(axis % x.ndim, (start, stop, step)))


def permuted(x: Arr, axes: Sequence[int]) -> Arr:
    return x if list(axes) == sorted(axes) else op("permute_dims", x, axes=tuple(axes))


def where(condition: Any, x: Any, y: Any) -> Arr:
    return op("where", condition, x, y)


def inexact(dtype: DType) -> DType:
    return dtype if dtype in FLOATING else np.dtype(np.float64)


def real_if_so(*arrays: Arr) -> list[Arr]:
    """The real parts, if the first has no imaginary part. The dtype depends on values, so the client waits."""
    first = arrays[0]
    if first.dtype in REAL_NUMERIC or is_traced(first) or op("imag", first).any():
        return list(arrays)
    return [op("real", x) if x.dtype in COMPLEX else x for x in arrays]
