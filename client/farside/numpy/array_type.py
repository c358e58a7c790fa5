"""`ndarray`: a tensor that behaves as NumPy's array does."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Self

import numpy as np

from farside.array_api import remaps
from farside.array_api.downloads import read_implicitly
from farside.array_api.keys import Key
from farside.array_api.origins import is_writable
from farside.array_api.remaps import Remap
from farside.array_api.tensor import (
    KINDS,
    Tensor,
    binary,
    call,
    numpy_namespace,
    plain,
    plain_attrs,
)
from farside.core.call_site import user_frame
from farside.core.dtypes import COMPLEX, INTEGRAL, REAL_NUMERIC, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import choice, integers
from farside.ops.table import OPS, Op
from farside.runtime import ABSENT, Handle, UnsupportedOperand

_MULTIPLY = OPS["multiply"]
_SEQUENCES = frozenset({list, tuple, str, bytes})
_RAW_MEMORY = ("ctypes", "data", "getfield", "setfield", "setflags")


class _Method:
    """The function of the same name in `farside.numpy`, whose first argument is the array."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        setattr(owner, self._name, function := getattr(numpy_namespace(), self._name))
        return function.__get__(instance, owner)


class ndarray(Tensor):
    """A tensor with NumPy's methods, views and scalars.

    One with no dimensions is a scalar, which never changes, unless it was made as an array or is a view.
    """

    _has_scalars = True

    def __init__(self, shape: Any, dtype: Any = float, buffer: None = None, *, order: str | None = None) -> None:
        if buffer is not None:
            raise UnimplementedError("an array on a device cannot use a buffer of this process; pass it to frombuffer")
        self._h, self._boxed = call("zeros", shape=shape, dtype=dtype)._h, True

    def __class_getitem__(cls, item: Any) -> type[Self]:
        return cls

    @property
    def _is_scalar(self) -> bool:
        return not (self._boxed or (self._origin or self._h).spec.shape)

    @property
    def _wrapper(self) -> Callable[[Handle], ndarray]:
        return _boxed if self._boxed and not self.ndim else _unboxed

    def _view(self, name: str, /, **attrs: Any) -> ndarray:
        """The view that an op makes. A scalar has no views, so it gives a copy."""
        if self._is_scalar:
            return call(name, self, **attrs)  # type: ignore[return-value]
        return self._viewed(Remap(OPS[name], plain_attrs(attrs)), ndarray)

    # Attributes

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._shape()

    @shape.setter
    def shape(self, shape: Any) -> None:
        self.reshape(shape, copy=False)  # for its checks
        double, viewed = self._step_aside()
        reshaped = double._viewed(Remap(OPS["reshape"], {"shape": plain(shape)}), ndarray)
        self._boxed = True
        if viewed or double._origin or double._h.shared:
            self._h, self._origin = ABSENT, reshaped._origin
        else:
            self._become(reshaped._handle())

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return None if self.size is None else self.size * self.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that it would have in NumPy if every new array were in C order."""
        self._shape()
        return self._strides()

    @property
    def base(self) -> Tensor | None:
        return None if self._origin is None else self._root()  # type: ignore[return-value]

    @property
    def flags(self) -> Flags:
        return Flags(self)

    @property
    def flat(self) -> flatiter:
        return flatiter(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    @property
    def T(self) -> ndarray:
        return self.transpose()

    @property
    def mT(self) -> ndarray:
        if self.ndim < 2:
            raise InvalidArgumentError(f"a matrix transpose needs at least two dimensions, not {self.ndim}")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    @property
    def real(self) -> ndarray:
        return self._view("real") if self.dtype in COMPLEX else self

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> ndarray:
        return self._view("imag")

    @imag.setter
    def imag(self, values: Any) -> None:
        if self.dtype not in COMPLEX:
            raise DTypeError(f"an array of {self.dtype} has no imaginary part to set")
        self.imag[...] = values

    # Methods whose arguments are not their functions'

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> ndarray:
        dtype = as_dtype(dtype)
        if dtype == self.dtype and not copy:
            return self
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise DTypeError(f"cannot cast {self.dtype} to {dtype} according to the rule {casting!r}")
        return self._wrapper(call("astype", real_for(self, dtype), dtype=dtype)._h)

    def copy(self, order: str = "C") -> ndarray:
        return self.astype(self.dtype)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> ndarray:
        if not shape:
            raise DTypeError("reshape needs a shape")
        sizes = integers(plain(shape[0] if len(shape) == 1 else shape), "each size in shape")
        if self._order(order) == "F":
            return self.T.reshape(sizes[::-1], copy=copy).T
        result = self._view("reshape", shape=tuple([max(size, -1) for size in sizes]))
        if copy is False and result._origin is None and not self._is_scalar:
            raise InvalidArgumentError(f"this view cannot take the shape {sizes} without a copy")
        return result.copy() if copy else result

    def _order(self, order: str | None) -> str:
        choice(order := (order or "C").upper(), "order", "C", "F", "A")
        return order if order != "A" else "F" if self.flags.fnc else "C"

    def ravel(self, order: str = "C") -> ndarray:
        if order in ("K", "k"):
            strides = self.strides
            return self.transpose(sorted(range(self.ndim), key=lambda axis: -abs(strides[axis]))).ravel()
        source = self.T if self._order(order) == "F" else self
        if source._origin is None or source.flags.c_contiguous:
            return source.reshape(-1)
        return call("reshape", source, shape=-1)  # type: ignore[return-value]

    def flatten(self, order: str = "C") -> ndarray:
        return self.ravel(order).copy()

    def transpose(self, *axes: Any) -> ndarray:
        order = axes[0] if len(axes) == 1 else axes or None
        order = tuple(range(self.ndim))[::-1] if order is None else integers(plain(order), "each axis")
        return self._view("permute_dims", axes=tuple([n + self.ndim if -self.ndim <= n < 0 else n for n in order]))

    def view(self, dtype: Any = None, type: Any = None) -> ndarray:
        if dtype is None or dtype is ndarray or dtype is np.ndarray or as_dtype(dtype) == self.dtype:
            return self if self._is_scalar else self._viewed(None, ndarray)
        resized = as_dtype(dtype).itemsize != self.itemsize and self.size > 1
        if resized and self.shape[-1] != 1 and self.strides[-1] != self.itemsize:
            raise InvalidArgumentError("to change to a dtype of another size, the last axis must be contiguous")
        return self._view("numpy.view", dtype=dtype)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> ndarray:
        return numpy_namespace().clip(self, min, max, out, **kwargs)  # type: ignore[no-any-return]

    def choose(self, *choices: Any, out: Any = None, mode: str = "raise") -> Any:
        return numpy_namespace().choose(self, choices[0] if len(choices) == 1 else choices, out, mode)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> ndarray:
        return numpy_namespace().compress(condition, self, axis, out)  # type: ignore[no-any-return]

    def conj(self) -> ndarray:
        return call("conj", self) if self.dtype in COMPLEX else self  # type: ignore[return-value]

    conjugate = conj

    def fill(self, value: Any) -> None:
        if value.ndim if isinstance(value, Tensor) else np.ndim(value):
            raise InvalidArgumentError("an array is filled with one number; assign to [...] to broadcast an array")
        self[...] = value

    def put(self, indices: Any, values: Any, mode: str = "raise") -> None:
        numpy_namespace().put(self, indices, values, mode)

    def sort(self, axis: int = -1, kind: Any = None, order: None = None, *, stable: bool | None = None) -> None:
        self[...] = numpy_namespace().sort(self, operator.index(axis), kind, order, stable=stable)

    def partition(self, kth: Any, axis: int = -1, kind: str = "introselect", order: None = None) -> None:
        self[...] = numpy_namespace().partition(self, kth, operator.index(axis), kind, order)

    def resize(self, *new_shape: Any, refcheck: bool = True) -> None:
        sizes = integers(plain(new_shape[0] if len(new_shape) == 1 else new_shape), "each size in shape")
        if (size := int(np.prod(sizes))) == self.size:
            self.shape = sizes
            return
        double, viewed = self._step_aside()
        if self._origin is not None or viewed:
            self._h, self._origin = ABSENT, double._viewed(None, ndarray)._origin
            raise InvalidArgumentError("an array that is a view, or has views, cannot change its size; use resize()")
        padded = numpy_namespace().pad(double.ravel()[:size], (0, max(0, size - self.size)))
        self._become(call("reshape", padded, shape=sizes)._h)
        self._boxed = True

    def byteswap(self, inplace: bool = False) -> ndarray:
        width = self.itemsize // (1 + (self.dtype in COMPLEX))
        octets: Any = self.flatten().view(np.uint8).reshape(-1, width)[:, ::-1]
        swapped = octets.flatten().view(self.dtype).reshape(self.shape)
        if inplace:
            self[...] = swapped
        return self if inplace else self._wrapper(swapped._handle())

    # Methods that download, as their names say

    def item(self, *args: Any, timeout: float | None = None) -> Any:
        index = args[0] if len(args) == 1 else args
        element = self if not args else self[index] if isinstance(index, tuple) else self.flat[index]
        return Tensor.item(element, timeout)

    def tobytes(self, order: str = "C") -> bytes:
        return self.ravel("C" if order in ("K", "k") else order).numpy().tobytes()

    def tofile(self, fid: Any, /, sep: str = "", format: str = "%s") -> None:
        self.numpy().tofile(fid, sep, format)

    def dump(self, file: Any) -> None:
        self.numpy().dump(file)

    def dumps(self) -> bytes:
        return self.numpy().dumps()

    all: Any = _Method()
    any: Any = _Method()
    argmax: Any = _Method()
    argmin: Any = _Method()
    argpartition: Any = _Method()
    argsort: Any = _Method()
    cumprod: Any = _Method()
    cumsum: Any = _Method()
    diagonal: Any = _Method()
    dot: Any = _Method()
    max: Any = _Method()
    mean: Any = _Method()
    min: Any = _Method()
    nonzero: Any = _Method()
    prod: Any = _Method()
    repeat: Any = _Method()
    round: Any = _Method()
    searchsorted: Any = _Method()
    squeeze: Any = _Method()
    std: Any = _Method()
    sum: Any = _Method()
    swapaxes: Any = _Method()
    take: Any = _Method()
    trace: Any = _Method()
    var: Any = _Method()

    # Protocols

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        super().__array_namespace__(api_version=api_version)
        return numpy_namespace()  # type: ignore[no-any-return]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return numpy_namespace().protocols.run_function(self, function, types, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            return super().__array__(dtype, copy)
        cure = "to stay on the device, use farside.numpy's asarray and array in place of NumPy's"
        return np.asarray(read_implicitly(self, "converting to a NumPy array", cure), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled(), self._is_scalar)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise DTypeError("an array cannot be hashed, since it may change; use tuple(array.tolist())")
        return hash(self.item())

    def _assign(self, key: Key, value: Any) -> None:
        if self._is_scalar:
            raise DTypeError("a scalar does not support item assignment; make an array of it with asarray")
        if isinstance(value, list | tuple):
            value = numpy_namespace().conversion.operand(value, self)
        elif isinstance(value, Tensor | np.ndarray):
            value = real_for(value, self.dtype)
        super()._assign(key, value)

    def _combine(self, op: Op, other: Any, depth: int = 4) -> Self:
        if self._boxed or (self._origin or self._h).spec.shape:
            return Tensor._combine(self, op, other, 5)
        return binary(op, self, other)  # type: ignore[return-value]

    def __mul__(self, other: Any, /) -> Tensor:
        try:
            return self._repeat(other) if type(other) in _SEQUENCES else binary(_MULTIPLY, self, other)
        except UnsupportedOperand:
            return NotImplemented

    def __rmul__(self, other: Any, /) -> Tensor:
        return self._repeat(other) if type(other) in _SEQUENCES else binary(_MULTIPLY, other, self)

    def _repeat(self, sequence: Any) -> Any:
        """An integer scalar repeats a sequence, as in `"#" * counts[i]`."""
        counts = self._is_scalar and self.dtype in INTEGRAL
        return sequence * operator.index(self) if counts else binary(_MULTIPLY, self, sequence)

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __divmod__(self, other: Any, /) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any, /) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return super().__round__() if ndigits is None or self.ndim else self.round(ndigits)

    def __trunc__(self) -> int:
        return int(self)


def _refusal(name: str) -> property:
    def refuse(self: ndarray) -> None:
        raise AttributeError(f"an array on a device has no raw memory here, and so no {name}; use .numpy().{name}")

    return property(refuse)


for _name in _RAW_MEMORY:
    setattr(ndarray, _name, _refusal(_name))
KINDS.add(ndarray)


def _unboxed(handle: Handle) -> ndarray:
    array = object.__new__(ndarray)
    array._h = handle
    return array


def _boxed(handle: Handle) -> ndarray:
    array = _unboxed(handle)
    array._boxed = True
    return array


def _unpickled(array: Any, scalar: bool) -> ndarray:
    result: ndarray = numpy_namespace().asarray(array)
    result._boxed = not scalar
    return result


def real_for(x: Any, dtype: Any) -> Any:
    """What to convert to `dtype`. As in NumPy, a real dtype takes the real part, with a warning."""
    if x.dtype not in COMPLEX or dtype not in REAL_NUMERIC:
        return x
    frame, message = user_frame(), "Casting complex values to real discards the imaginary part"
    warnings.warn_explicit(message, np.exceptions.ComplexWarning, frame.f_code.co_filename, frame.f_lineno)
    return call("real", x) if isinstance(x, Tensor) else x.real


class Flags:
    """An array's flags, as attributes and by NumPy's keys. None of them can be set."""

    __slots__ = ("_array",)
    _KEYS = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable", "A": "aligned"}  # noqa: RUF012

    aligned = True
    writebackifcopy = False

    def __init__(self, array: ndarray) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return remaps.is_c_ordered(self._array._spec(), self._array._strides())

    @property
    def f_contiguous(self) -> bool:
        array = self._array
        return remaps.is_c_ordered(TensorSpec(array.shape[::-1], array.dtype), array._strides()[::-1])

    contiguous, fortran = c_contiguous, f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def forc(self) -> bool:
        return self.f_contiguous or self.c_contiguous

    @property
    def owndata(self) -> bool:
        return self._array._origin is None

    @property
    def writeable(self) -> bool:
        return not self._array._is_scalar and is_writable(self._array._chain())

    def __getitem__(self, key: str) -> bool:
        return getattr(self, self._KEYS.get(key, key.lower()))  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return "\n".join(f"  {name.upper()} : {getattr(self, name)}" for name in self._KEYS.values())


def _on_elements(name: str) -> Any:
    return lambda self, other: getattr(operator, name)(self.base.ravel(), other)


class flatiter:
    """An array's elements in C order, to iterate over, read and write."""

    def __init__(self, base: ndarray) -> None:
        self.base = base
        self._rest: Iterator[Any] | None = None

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._rest = self._rest or iter(self.base.ravel())
        return next(self._rest)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.copy().__array__(dtype)

    def copy(self) -> ndarray:
        return self.base.flatten()

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_on_elements, ("eq", "ne", "lt", "le", "gt", "ge"))

    def __getitem__(self, key: Any) -> Any:
        found = self.base.ravel()[key]
        return found if found._origin is None else found.copy()  # type: ignore[attr-defined]

    def __setitem__(self, key: Any, values: Any) -> None:
        flat = self.base.ravel()
        if isinstance(values, Tensor | np.ndarray | Sequence):  # which repeat as often as it takes
            values = numpy_namespace().conversion.as_array(values, flat.dtype, flat)
            if values.size == 0:
                return
            values = numpy_namespace().resize(values, flat[key].shape if values.size > 1 else ())
        flat[key] = values
        if not self.base.flags.c_contiguous:
            self.base[...] = flat.reshape(self.base.shape)
