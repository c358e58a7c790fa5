"""Creation functions."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from farside.array_api.data_types import astype
from farside.array_api.tensor import Axes, Tensor, TensorLike, call, call_many, shaped, wrap
from farside.core.dtypes import Array, DType, as_dtype
from farside.core.errors import DTypeError, IntegerOverflowError, InvalidArgumentError, translate
from farside.ops.shapes import check_keeps_imaginary, choice
from farside.runtime import DeviceLike, device_near, from_array, resolve_device


def asarray(obj: Any, /, *, dtype: Any = None, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with the elements that `obj` has now.

    With `copy=False` a tensor on the client shares the memory of `obj`, and anything that needs a copy raises. A
    tensor is returned as it is unless `dtype`, `device` or `copy` asks for a change.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Tensor):
        return _from_tensor(obj, obj.dtype if dtype is None else dtype, device, copy)
    if copy is not False and (member := first_tensor(obj)) is not None:
        device = device_near(member._handle(), device)
        return call("stack", *[asarray(item, dtype=dtype, device=device) for item in obj], device=device)
    return wrap(from_array(_host_array(obj, dtype, copy), device, share=copy is False))


def _from_tensor(x: Tensor, dtype: DType, device: DeviceLike | None, copy: bool | None) -> Tensor:
    if copy is False and (dtype != x.dtype or (device is not None and resolve_device(device) != x.device)):
        raise InvalidArgumentError("a change of dtype or device needs a copy, so leave out copy=False")
    return astype(x, dtype, copy=bool(copy), device=device)


def first_tensor(obj: Any) -> Tensor | None:
    """A tensor among nested lists, which NumPy would download."""
    if not isinstance(obj, list | tuple):
        return obj if isinstance(obj, Tensor) else None
    if not any(issubclass(kind, list | tuple | Tensor) for kind in set(map(type, obj))):
        return None
    return next((found for found in map(first_tensor, obj) if found is not None), None)


def _host_array(obj: Any, dtype: DType | None, copy: bool | None) -> Array:
    if isinstance(obj, np.ndarray | np.generic) and dtype is not None:
        check_keeps_imaginary(obj.dtype, dtype)
    if isinstance(obj, np.ma.MaskedArray):
        raise DTypeError("a masked array would lose its mask; pass array.filled(value) instead")
    if obj is None or isinstance(obj, str):
        raise DTypeError(f"tensors hold booleans and numbers, not {obj!r}")
    try:
        if isinstance(obj, bytes):
            obj = memoryview(obj)
        with np.errstate(all="ignore"):
            array = np.asarray(obj, dtype, copy=False if copy is False else None)
    except (TypeError, ValueError, OverflowError) as error:
        raise translate(error) from None
    if type(obj) is int and array.dtype == object:
        raise IntegerOverflowError(f"{obj} does not fit in 64 bits; pass a floating-point dtype")
    as_dtype(array.dtype)
    return array


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from any array with `__dlpack__`. On the client it shares that array's memory unless `copy` is True."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    on_cpu = x.__dlpack_device__()[0] == 1
    array = np.from_dlpack(x) if on_cpu else np.from_dlpack(x, device="cpu", copy=copy)
    if copy is None and array.flags.writeable:
        try:
            return asarray(array, device=device, copy=False)
        except InvalidArgumentError:
            pass  # The device is remote.
    return asarray(array, device=device, copy=copy)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    return call("arange", start=start, stop=stop, step=step, dtype=dtype, device=device)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    return call("linspace", start=start, stop=stop, num=num, dtype=dtype, endpoint=endpoint, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    return call("eye", n_rows=n_rows, n_cols=n_cols, k=k, dtype=dtype, device=device)


def empty(shape: Axes, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    """The same as `zeros`, because a worker's old memory may have been another client's."""
    return zeros(shape, dtype=dtype, device=device)


def zeros(shape: Axes, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return call("zeros", shape=shape, dtype=dtype, device=device)


def ones(shape: Axes, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return call("ones", shape=shape, dtype=dtype, device=device)


def full(shape: Axes, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return call("full", _fill(fill_value, dtype), shape=shape, dtype=dtype, device=device)


def _fill(value: TensorLike, dtype: Any) -> TensorLike:
    """A Python integer has to fit the dtype, and travels as an int64 if it can."""
    if type(value) is not int:
        return value
    exact = _host_array(value, None if dtype is None else as_dtype(dtype), None)
    return value if -(2**63) <= value < 2**63 else exact


def empty_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def zeros_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: TensorLike, /, *, dtype: Any = None, device: DeviceLike | None = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


def full_like(
    x: TensorLike, /, fill_value: TensorLike, *, dtype: Any = None, device: DeviceLike | None = None
) -> Tensor:
    x = shaped(x)
    dtype = x.dtype if dtype is None else dtype
    shape = x.shape
    if isinstance(x, Tensor):
        if None in shape or (
            x.device._lays_out and device_near(x._handle(), device) is x.device
        ):  # it keeps the layout
            return call("full_like", x, _fill(fill_value, dtype), dtype=dtype, device=device)
        device = device_near(x._handle(), device)  # Only the shape is needed, so `x` is never copied.
    if type(fill_value) is int and fill_value == 0:
        return zeros(shape, dtype=dtype, device=device)
    return full(shape, fill_value, dtype=dtype, device=device)


def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    choice(indexing, "indexing", "xy", "ij")
    count = len(arrays)
    axes = [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else range(count)
    lines = [
        shaped(x).reshape(tuple([-1 if axis == own else 1 for axis in range(count)]))
        for x, own in zip(arrays, axes, strict=True)
    ]
    return call_many("broadcast_arrays", *lines) if lines else []


def tril(x: TensorLike, /, *, k: int = 0) -> Tensor:
    return call("tril", x, k=k)


def triu(x: TensorLike, /, *, k: int = 0) -> Tensor:
    return call("triu", x, k=k)
