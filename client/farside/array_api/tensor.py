"""The array object, and the calls through which every public function reaches the runtime."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from farside.array_api import keys, printing
from farside.array_api.downloads import read_implicitly
from farside.array_api.iteration import rows_of
from farside.array_api.storage import Storage
from farside.core.dtypes import BOOLEAN, EXACT, INTEGRAL, ORDERED, SUPPORTED, Array, Category, DType, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError
from farside.ops.shapes import product
from farside.ops.table import OPS, Op
from farside.runtime import (
    Bound,
    Device,
    DeviceLike,
    Handle,
    Known,
    RemoteHandle,
    UnsupportedOperand,
    apply,
    copy_to,
    cut_of,
    fast_paths,
)

TensorLike: TypeAlias = "Tensor | Array | np.generic | complex | list[Any] | tuple[Any, ...]"
Axes: TypeAlias = int | tuple[int, ...]

# The module that follows each version of the standard.
_API_VERSIONS = {
    **dict.fromkeys(("2021.12", "2022.12", "2023.12", "2024.12"), "farside"),
    "2025.12": "farside.array_api.v2025_12",
}
_DLPACK_CPU = (1, 0)
_new = object.__new__
_CONSTANTS = (int, str, type(None), type, np.dtype)
_TO_STAY = "to compute on the device, wrap the tensor with farside.numpy.asarray and use farside.numpy's functions"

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
_GATHER = OPS["gather"]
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
_SETITEM = OPS["setitem"]
_SUBTRACT = OPS["subtract"]


class Tensor(Storage):
    """An array on a device, which may be in another process.

    Its shape, dtype and device are known at once, while its elements may still be on their way. Whatever needs the
    elements, such as `numpy()`, `float()` or `print`, waits for them.
    """

    __array_priority__ = 40  # Above that of masked arrays and matrices, whose operators then defer to ours.

    def __init__(self) -> None:
        raise DTypeError("make a tensor with farside.asarray or another creation function")

    @property
    def dtype(self) -> DType:
        return self._spec().dtype

    @property
    def device(self) -> Device:
        return self._device()

    @property
    def ndim(self) -> int:
        return len(self._spec().shape if self._origin is None else self._origin.spec.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis. It waits only where a size depends on values, as after a mask."""
        return self._shape()

    @property
    def size(self) -> Any:
        return product(self._shape())

    @property
    def T(self) -> Tensor:
        return call("permute_dims", self, axes=tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        if self.ndim < 2:
            raise InvalidArgumentError(f"a matrix transpose needs at least two dimensions, not {self.ndim}")
        return call("permute_dims", self, axes=(*range(self.ndim - 2), -1, -2))

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is None:
            return sys.modules["farside"]
        if not isinstance(api_version, str) or api_version not in _API_VERSIONS:
            raise InvalidArgumentError(f"api_version must be one of {', '.join(_API_VERSIONS)}, not {api_version!r}")
        return importlib.import_module(_API_VERSIONS[api_version])

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """The same elements on `device`. Between workers they travel directly."""
        if stream is not None:
            raise InvalidArgumentError(f"devices have no streams to choose from; pass None, not {stream!r}")
        return self._wrapper(copy_to(self._handle(), device))

    @property
    def _wrapper(self) -> Callable[[Handle], Tensor]:
        """What makes an array of the same kind as this one from a handle."""
        return wrap

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the tensor is computed, and raise if it failed. Nothing is downloaded."""
        self._deciding_handle(timeout).wait(timeout)
        return self

    # Reading the elements

    def numpy(self, timeout: float | None = None) -> Array:
        """The elements as a new, writable NumPy array."""
        return self._read(timeout)

    def to_numpy(self) -> Array:
        """What matplotlib and others look for. It follows `downloads=`, since the program did not ask for it."""
        return self.__array__()

    def tolist(self, timeout: float | None = None) -> Any:
        return self._read(timeout).tolist()

    def item(self, timeout: float | None = None) -> Any:
        """The only element, as a Python scalar."""
        if self._spec().nbytes is None:
            self.wait(timeout)  # `size` would wait without a bound
        if self.size not in (1, None):
            raise InvalidArgumentError(
                f"a tensor of shape {self.shape} is not one value; index it, or reduce it with any, all or sum"
            )
        return self._read(timeout).item()

    def _scalar(self, allowed: Category, wanted: str) -> Any:
        if type(known := self._h) is Known and known.spec.dtype in allowed:
            return known.value.item()
        if self.dtype not in allowed or self.size not in (1, None):
            raise DTypeError(f"a {self.dtype} tensor of shape {self.shape} cannot be converted to {wanted}")
        return self._read().item()

    def __bool__(self) -> bool:
        return bool(known.value if type(known := self._h) is Known else self.item())

    def __int__(self) -> int:
        return int(self._scalar(ORDERED, "an int"))

    def __float__(self) -> float:
        return float(self._scalar(ORDERED, "a float"))

    def __complex__(self) -> complex:
        return complex(self._scalar(SUPPORTED, "a complex"))

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self._scalar(ORDERED, "a rounded number; use farside.round"), ndigits)

    def __index__(self) -> int:
        return operator.index(self._scalar(frozenset() if self.ndim else INTEGRAL, "an index"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is not False:
            return np.asarray(read_implicitly(self, "converting to a NumPy array", _TO_STAY), dtype)
        if not self._device().is_local:
            raise InvalidArgumentError(f"a tensor on {self._device()} cannot reach NumPy without a copy")
        return np.asarray(self._export(), dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return numpy_namespace().protocols.run_ufunc(ufunc, method, inputs, kwargs)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU, which is where `__dlpack__` can put the elements. The standard has no code for another process."""
        return _DLPACK_CPU

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != _DLPACK_CPU:
            raise BufferError(f"a tensor can be exported only to the CPU, not to DLPack device {dl_device}")
        if self._device().is_local:
            array = self._read() if copy else self._export()
        elif dl_device is None or copy is False:
            raise BufferError(
                f"a tensor on {self._device()} has no memory in this process; "
                "ask for a copy on the CPU, as in numpy.from_dlpack(tensor, device='cpu')"
            )
        else:
            array = read_implicitly(self, "exporting by DLPack", "pass the tensor to code that follows the Array API")
        return array.__dlpack__(stream=stream, max_version=max_version)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module("farside").asarray, (self._pickled(),)

    def _pickled(self) -> Array:
        return read_implicitly(self, "pickling", "keep the work in this process, as with n_jobs=1 or threads")

    def __copy__(self) -> Tensor:
        return self.to_device(self._device())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.__copy__()

    def __repr__(self) -> str:
        return printing.describe(self)

    def _repr_html_(self) -> str:
        return printing.for_notebook(self)["text/html"]

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """With the plain text too, or IPython would call `repr`, which waits."""
        return printing.for_notebook(self)

    def __str__(self) -> str:
        return printing.elements(self, " ")

    def __format__(self, spec: str) -> str:
        if spec and self.ndim:
            raise DTypeError(f"the format {spec!r} is for one number, not for a tensor of shape {self.shape}")
        return format(self.item(), spec) if spec else str(self)

    # Indexing

    def __getitem__(self, key: Any, /) -> Tensor:
        place: Any
        result = _new(type(self))
        if self._origin is None:
            if self._cut(key, result, 3):
                return result
        elif (
            self._ahead is None and (place := self._in_root(key))[1] is not None and place[0]._cut(place[1], result, 3)
        ):
            return result
        place = None  # which holds the root, and so would keep this view from inheriting
        if type(key) in KINDS and key.ndim and key.dtype in EXACT and self.ndim and self._device() is key._device():
            mask, result = key._h, binary(_GATHER, self, key)
            if key.dtype in BOOLEAN and key._h is mask and type(mask) is type(result._h) is RemoteHandle:
                result._h.selected_by(mask)
            return result
        key = keys.parse(key, self._shape())
        result = _new(kind_of((self, *key.operands)))
        self._select(key, result)
        if self._ahead is not None:
            self._ahead.pass_on(self, key, result)
        return result

    def __setitem__(self, key: Any, value: TensorLike, /) -> None:
        root, place = (self, key) if self._origin is None else self._in_root(key)
        if place is not None and root._h.epoch is not None and (found := cut_of(place, root._h.spec)):
            cut, words = found
            origin = value._origin if type(value) in KINDS else None  # type: ignore[union-attr]
            if origin is not None and origin.cut is cut and origin.root is root and origin.words == words:
                return  # The last step of `x[i] += 1`, whose view has written through already.
            if root._write_quickly(_SETITEM, cut, words, value, 3):
                return
        del root
        self._assign(keys.parse(key, self._shape()), value)

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a tensor with no dimensions has no length and cannot be iterated over")
        return int(known_size(self, 0))

    def __iter__(self) -> Iterator[Tensor]:
        return rows_of(self, len(self))

    def __contains__(self, value: TensorLike) -> bool:
        return bool(call("any", binary(_EQUAL, self, value)))

    # NumPy's most used methods. `out` is there because functions such as `numpy.mean` pass it on.

    def sum(self, axis: Axes | None = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return call("sum", self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes | None = None, dtype: Any = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        if dtype is None:
            return call("mean", self, axis=axis, keepdims=keepdims)
        return self.astype(dtype, copy=False).mean(axis, keepdims=keepdims).astype(dtype, copy=False)

    def max(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return call("max", self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return call("min", self, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return call("all", self, axis=axis, keepdims=keepdims)

    def any(self, axis: Axes | None = None, out: None = None, keepdims: bool = False) -> Tensor:
        _refuse_out(out)
        return call("any", self, axis=axis, keepdims=keepdims)

    def reshape(self, shape: Axes, /, *more: int) -> Tensor:
        return call("reshape", self, shape=(shape, *more) if more else shape)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        dtype = as_dtype(dtype)
        return self if not copy and dtype == self.dtype else call("astype", self, dtype=dtype)

    # Operators. They are the hot path, so each is written out in full and makes a single call.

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


KINDS: set[type] = {Tensor}  # and `farside.numpy.ndarray`, once that is imported


def kind_of(operands: Iterable[Any]) -> type[Tensor]:
    """The class of an op's results: `ndarray` if there is one among its operands."""
    for x in operands:
        if type(x) is not Tensor and type(x) in KINDS:
            return type(x)
    return Tensor


unary, binary = fast_paths(KINDS, kind_of, apply)


@functools.cache
def numpy_namespace() -> Any:
    """`farside.numpy`, which is built on this module."""
    return importlib.import_module("farside.numpy")


def wrap(handle: Handle, kind: type[Tensor] = Tensor) -> Tensor:
    tensor = object.__new__(kind)
    tensor._h = handle
    return tensor


def wrapper_of(x: Any) -> Callable[[Handle], Tensor]:
    return x._wrapper if isinstance(x, Tensor) else wrap


def call(name: str, /, *operands: Any, device: DeviceLike | None = None, **attrs: Any) -> Tensor:
    """Run a built-in op that has one output."""
    if len(operands) == 1 and device is None:
        try:
            op = bound(name, **attrs)
        except TypeError:
            pass
        else:
            return unary(op, operands[0], 3)
    return wrap(apply(OPS[name], operands, plain_attrs(attrs), device)[0], kind_of(operands))


@functools.lru_cache(maxsize=1024, typed=True)
def bound(name: str, /, **attrs: Any) -> Op | Bound:
    """An op for `unary`. Raises `TypeError` unless each attribute is a value that cannot change."""
    for value in attrs.values():
        if not all(isinstance(item, _CONSTANTS) for item in (value if type(value) is tuple else (value,))):
            raise TypeError
    return Bound(OPS[name], plain_attrs(attrs)) if attrs else OPS[name]


def call_many(name: str, /, *operands: Any, **attrs: Any) -> list[Tensor]:
    return [wrap(handle, kind_of(operands)) for handle in apply(OPS[name], operands, plain_attrs(attrs))]


def plain_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Rewrite, in place, what people pass as attributes into what the op table takes."""
    for name, value in attrs.items():
        if value is not None and type(value) is not int and type(value) is not bool:
            attrs[name] = as_dtype(value) if name == "dtype" else plain(value)
    return attrs


def plain(value: Any) -> Any:
    """NumPy's scalars as Python's, and sequences as tuples."""
    if isinstance(value, tuple | list | range):
        return tuple([item if type(item) is int else plain(item) for item in value])
    if isinstance(value, np.longdouble | np.clongdouble):  # `tolist` gives these back as they are
        return complex(value) if isinstance(value, np.clongdouble) else float(value)
    return plain(value.tolist()) if isinstance(value, np.generic | np.ndarray | Tensor) else value


def shaped(x: TensorLike) -> Tensor | Array:
    """An operand as something with a shape and a dtype, without yet putting it on a device."""
    return x if isinstance(x, Tensor) else np.asarray(x)


def known_size(x: Tensor | Array, axis: int) -> int:
    size = x.shape[axis]
    if size is None:
        raise UnimplementedError(f"this needs the size of axis {axis}, which is not known in shape {x.shape}")
    return int(size)


def _refuse_out(out: None) -> None:
    if out is not None:
        raise UnimplementedError("out= is not supported; assign the result instead")
