"""Universal functions, with their options and methods."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.array_api import keys
from farside.array_api.tensor import Tensor, binary, unary, wrap
from farside.core.dtypes import BOOLEAN, EXACT, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError, UnimplementedError, translate
from farside.numpy import reductions
from farside.numpy.array_type import ndarray
from farside.numpy.borrowing import borrow
from farside.numpy.conversion import (
    NUMBERS,
    Arr,
    as_array,
    as_arrays,
    axes_of,
    axis_of,
    beside,
    deliver,
    downloaded,
    first_tensor,
    flat,
    op,
    operand,
    ops,
    shaped_as,
    where,
)
from farside.numpy.creation import zeros_like
from farside.ops.backward import ADD_AT
from farside.ops.shapes import reduced, replaced
from farside.ops.table import OPS, Op

_PLAIN = frozenset({ndarray, *NUMBERS})
# The reductions that are ops. Any other is NumPy's own, run on the device.
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}
_RUNNING = {"add": reductions.cumsum, "multiply": reductions.cumprod}


class ufunc:
    """One of NumPy's ufuncs, for arrays on devices. Given only numbers, it is NumPy's own."""

    def __init__(self, real: np.ufunc, how: Op | Callable[..., Any]) -> None:
        self._real, self._how = real, how
        self.__name__, self.__doc__, self.__module__ = real.__name__, real.__doc__, "farside.numpy"
        self.nin, self.nout, self.nargs = real.nin, real.nout, real.nargs
        self.identity, self.signature, self.types, self.ntypes = real.identity, real.signature, real.types, real.ntypes
        self.resolve_dtypes = real.resolve_dtypes
        self._direct: Any = isinstance(how, Op) and (unary, binary)[real.nin - 1]

    def __repr__(self) -> str:
        return f"<farside.numpy.ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._direct and not kwargs and len(args) == self.nin:
            first, last = type(args[0]), type(args[-1])
            if (first is ndarray and last in _PLAIN) or (last is ndarray and first in _PLAIN):
                return self._direct(self._how, *args)
        if all(isinstance(x, (*NUMBERS, np.generic)) for x in args) and not kwargs.keys() & {"out", "where"}:
            return self._real(*args, **kwargs)
        if any(map(is_foreign, args)):  # It will come back with its own data, if that is ours.
            return self._real(*args, **kwargs)
        return self._call(args, **kwargs)

    def _call(
        self,
        args: Any,
        out: Any = None,
        where: Any = True,
        casting: str = "same_kind",
        order: Any = "K",
        dtype: Any = None,
        subok: bool = True,
        signature: Any = None,
        **core: Any,
    ) -> Any:
        if not self.nin <= len(args) <= self.nargs or (out is not None and len(args) > self.nin):
            raise DTypeError(f"{self.__name__} takes {self.nin} inputs, and then up to {self.nout} outputs or out=")
        if core.keys() - ({"axis", "keepdims"} if self.__name__ == "vecdot" else set()):
            kind = UnimplementedError if self.signature and "axes" in core else DTypeError
            raise kind(f"{self.__name__} does not take {', '.join(core)} here")
        if out is not None and out is not ... and (len(out) if isinstance(out, tuple) else 1) != self.nout:
            raise DTypeError(f"out must be a tuple with an array or None for each of {self.nout} outputs")
        outs = list(args[self.nin :] or (out if isinstance(out, tuple) else (out,)))
        outs += [... if out is ... else None] * (self.nout - len(outs))
        inputs = [operand(x) for x in args[: self.nin]]
        if dtype is not None or signature is not None or casting in ("no", "equiv", "safe"):
            inputs = self._cast(
                inputs, (None,) * self.nin + (dtype,) * self.nout if signature is None else signature, casting
            )
        if isinstance(self._how, Op):
            in_place = outs[0] is inputs[0] and isinstance(outs[0], Tensor) and not outs[0]._is_scalar
            if in_place and self.nin == 2 and self._how.inplace and where is True and casting == "same_kind":
                return outs[0]._combine(self._how, inputs[1])
            if any(isinstance(x, Tensor) for x in inputs):
                results = [wrap(self._direct(self._how, *inputs)._h, ndarray)]
            else:
                results = [op(self._how.name, *inputs, device=beside(first_tensor([*outs, where])))]
        else:
            results = self._how(*inputs, **core)
        found = [_masked(result, own, where, casting) for result, own in zip(results, outs, strict=True)]
        return found[0] if self.nout == 1 else tuple(found)

    def _cast(self, inputs: list[Any], signature: Any, casting: Any) -> list[Arr]:
        """The inputs in the dtypes of the loop that NumPy would choose."""
        like = first_tensor(inputs)
        inputs = [x if type(x) in (int, float, complex) else as_array(x, None, like) for x in inputs]
        kinds = tuple([getattr(x, "dtype", type(x)) for x in inputs]) + (None,) * self.nout
        casting = "no" if casting == "equiv" else casting  # which crashes NumPy's `resolve_dtypes`, given a number
        try:
            loop = self._real.resolve_dtypes(kinds, signature=signature, casting=casting)
        except TypeError as error:
            raise translate(error) from None
        return [as_array(x, dtype, like) for x, dtype in zip(inputs, loop, strict=False)]

    def _check_binary(self, method: str) -> None:
        if self.nin != 2 or self.nout != 1 or self.signature:
            raise InvalidArgumentError(
                f"{method} is only for ufuncs with two inputs and one output, not {self.__name__}"
            )

    def _loop(self, a: Arr, dtype: Any, out: Any) -> Any:
        """The dtype that NumPy would reduce `a` to."""
        out = out[0] if isinstance(out, tuple) else out
        stand_in = np.zeros((), out.dtype) if hasattr(out, "dtype") else None
        try:
            self._real.reduce(np.ones(1, a.dtype), 0, dtype, stand_in)
            return self._real.reduce(np.ones(1, a.dtype), 0, dtype).dtype
        except TypeError as error:
            raise translate(error) from None

    def _borrow(self, method: str, a: Arr, dtype: Any, out: Any, shape: Any, *args: Any, along: Any = None) -> Arr:
        found = self._loop(a, dtype, out)
        given = None if dtype is None else found
        return deliver(borrow(method, a, self.__name__, given, *args, shapes=[shape], dtype=found, along=along)[0], out)

    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Arr:
        self._check_binary("reduce")
        if self.__name__ in _REDUCTIONS:
            if dtype is not None:
                self._loop(array := as_array(array), dtype, out)
            return reductions.reduce(_REDUCTIONS[self.__name__], array, axis, dtype, out, keepdims, initial, where)
        if self.__name__ in ("fmax", "fmin"):
            extreme = reductions.nanmax if self.__name__ == "fmax" else reductions.nanmin
            return extreme(as_array(array, dtype), axis, out, keepdims, initial, where)
        a = as_array(array)
        axes = axes_of(axis, a.ndim) if a.ndim else ()
        where = where if where is True else as_array(where, None, a)
        start = [] if initial is None else [as_array(initial, self._loop(a, dtype, out), a)]
        try:  # for its checks
            stand_in = np.ones([2 if size is None else min(size, 2) for size in a.shape], a.dtype)
            options: dict[str, Any] = {"initial": 1} if start else {}
            self._real.reduce(stand_in, axes, dtype, where=where is True or stand_in.astype(bool), **options)
        except (TypeError, ValueError) as error:
            raise translate(error) from None
        shape = reduced(a.shape, axes, keepdims)
        return self._borrow("reduce", a, dtype, out, shape, axes, bool(keepdims), where, *start)

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Arr:
        self._check_binary("accumulate")
        axis = axis_of(axis, (a := as_array(array)).ndim)
        if self.__name__ in _RUNNING:
            return _RUNNING[self.__name__](a, axis, dtype, out)
        return self._borrow("accumulate", a, dtype, out, None, axis, along=(axis,))

    def reduceat(self, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Arr:
        self._check_binary("reduceat")
        a, indices = as_arrays(array, keys.as_integers(indices))
        if indices.ndim != 1 or indices.dtype not in EXACT:
            raise DTypeError(f"indices must be a vector of integers, not {indices.dtype} with shape {indices.shape}")
        shape = replaced(a.shape, axis := axis_of(axis, a.ndim), len(indices))
        return self._borrow("reduceat", a, dtype, out, shape, indices.astype(np.int64), axis)

    def outer(self, A: Any, B: Any, /, **kwargs: Any) -> Any:
        if self.nin != 2 or self.signature:
            raise InvalidArgumentError(f"outer is only for ufuncs with two inputs, not {self.__name__}")
        A, B = as_arrays(A, B)
        return self(op("expand_dims", A, axis=range(A.ndim, A.ndim + B.ndim)), B, **kwargs)

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        if (b is None) != (self.nin == 1) or self.nout != 1 or self.signature:
            raise InvalidArgumentError(f"{self.__name__}.at takes an array, indices and {self.nin - 1} more operand")
        if isinstance(a, np.ndarray):
            return self._real.at(a, *downloaded((indices, b)[: self.nin], "writing to a NumPy array"))
        if not isinstance(a, Tensor) or a._is_scalar:
            raise DTypeError("the first operand of at must be an array")
        values = [] if b is None else [as_array(b, None, a)]
        adds = self.__name__ in ("add", "subtract") and a.dtype not in BOOLEAN
        if adds and (np.can_cast(values[0].dtype, a.dtype, "same_kind") or {values[0].dtype, a.dtype} <= EXACT):
            key, change = keys.parse(indices, a.shape), values[0].astype(a.dtype, copy=False)
            change = change if self.__name__ == "add" else -change
            return a._write(ADD_AT, (change, *key.operands), {"index": key.template})
        positions, *values = ops("broadcast_arrays", op("backward.positions", a)[indices], *values)
        (changed,) = borrow("at", flat(as_array(a)), self.__name__, positions, *values, shapes=[None], dtype=a.dtype)
        a[...] = shaped_as(changed, a.shape)


def is_foreign(x: Any) -> bool:
    """Whether it is another library's array, which has its own way with ufuncs."""
    theirs = getattr(type(x), "__array_ufunc__", np.ndarray.__array_ufunc__)
    return theirs is not np.ndarray.__array_ufunc__ and not isinstance(x, Tensor)


def _masked(result: Arr, out: Any, mask: Any, casting: str) -> Arr:
    if mask is True:
        return result if out is None else deliver(result, out, casting, broadcast=True)
    mask = as_array(mask, None, result).astype(bool, casting="safe", copy=False)
    if not hasattr(out, "dtype"):
        return deliver(where(mask, result, zeros_like(result)), out)
    return deliver(
        where(mask, result.astype(as_dtype(out.dtype), casting=casting, copy=False), out), out, broadcast=True
    )


def _vecdot(x1: Any, x2: Any, axis: int = -1, keepdims: bool = False) -> list[Arr]:
    result = op("vecdot", x1, x2, axis=axis)
    return [op("expand_dims", result, axis=operator.index(axis)) if keepdims else result]


def _matvec(x1: Any, x2: Any) -> list[Arr]:
    x1, x2 = as_arrays(x1, x2)
    axis_of(-2, x1.ndim)
    return [op("squeeze", x1 @ op("expand_dims", x2, axis=-1), axis=-1)]


def _vecmat(x1: Any, x2: Any) -> list[Arr]:
    x1, x2 = as_arrays(x1, x2)
    return _matvec(x2.mT, x1.conj())


def _modf(x: Any) -> list[Arr]:
    fraction = op("numpy.modf_fraction", x)
    return [fraction, op("trunc", op("astype", x, dtype=fraction.dtype))]


_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: lambda x1, x2: [op("floor_divide", x1, x2), op("remainder", x1, x2)],
    np.frexp: lambda x: [op("numpy.frexp_fraction", x), op("numpy.frexp_exponent", x)],
    np.modf: _modf,
    np.vecdot: _vecdot,
    np.degrees: lambda x: [op("numpy.rad2deg", x)],
    np.radians: lambda x: [op("numpy.deg2rad", x)],
    **{vars(np)[name]: how for name, how in (("matvec", _matvec), ("vecmat", _vecmat)) if name in vars(np)},
}
_OPS = {
    real: found
    for name, found in OPS.items()
    if isinstance(real := vars(np).get(name.removeprefix("numpy.")), np.ufunc) and not found.version
}
# By NumPy's own, which has each under one name or several.
UFUNCS = {real: ufunc(real, how) for real, how in (_OPS | _COMPOSED).items()}
BY_NAME = {name: UFUNCS[real] for name, real in vars(np).items() if isinstance(real, np.ufunc) and real in UFUNCS}
