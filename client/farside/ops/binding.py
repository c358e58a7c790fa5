"""Turning an op and a signature into a function of arrays alone, and deciding when a buffer may be written to."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from farside.core.errors import InternalError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Borrowed, DeviceValue, Resource
from farside.ops.table import Attrs, Kernel, Op


def _as_value(result: Any) -> Any:
    return result if isinstance(result, Resource) else np.asarray(result)


def _checked(op: Op, results: Sequence[Any], outputs: Sequence[TensorSpec]) -> list[Any]:
    if len(results) != len(outputs):
        raise InternalError(f"the kernel of {op.name} returned {len(results)} values; its rule promised {len(outputs)}")
    values = [_as_value(result) for result in results]
    for value, spec in zip(values, outputs, strict=True):
        if not spec.accepts(value.shape, value.dtype):
            raise InternalError(
                f"the kernel of {op.name} returned {value.dtype} with shape {value.shape}; "
                f"its rule promised {spec.dtype} with shape {spec.shape}"
            )
    return values


def bind(op: Op, specs: Sequence[TensorSpec], attrs: Attrs, outputs: Sequence[TensorSpec], multiple: bool) -> Kernel:
    """The op's kernel for one signature. It returns a list if `multiple`, and never a NumPy scalar."""
    if op.specialize is not None:
        kernel = op.specialize(*specs, **attrs)
    else:
        kernel = functools.partial(op.kernel, **attrs) if attrs else op.kernel
    if op.version:
        if multiple:
            return lambda *arrays: _checked(op, tuple(kernel(*arrays)), outputs)
        return lambda *arrays: _checked(op, (kernel(*arrays),), outputs)[0]
    if not outputs:
        return kernel
    if multiple:
        return lambda *arrays: [_as_value(result) for result in kernel(*arrays)]
    if not outputs[0].shape:
        return lambda *arrays: _as_value(kernel(*arrays))
    return kernel


def _references(holder: list[Any]) -> int:
    return sys.getrefcount(holder[0])


def _base_references(array: Any) -> int:
    return sys.getrefcount(array.base)


# Measured, because what a call adds to a reference count differs between Python versions.
_ONLY_THE_LIST = _references([object()])
_ONLY_THE_VIEW = _base_references(np.empty(2)[:])


def holders(arrays: list[Any]) -> int:
    """How many references there are to `arrays[0]`, beside that list's."""
    return sys.getrefcount(arrays[0]) - _ONLY_THE_LIST


def _owns(array: Any) -> bool:
    return array.base is None or type(array.base) is Borrowed


def is_exclusive(arrays: list[Any], owners: int = 1, *, ordered: bool = False) -> bool:
    """Whether nothing can see the memory of `arrays[0]` but that list and `owners` other references to the array.

    Everything that reads a value (another tensor, a view, a transfer) holds a reference to it, so the count is exact.
    If `ordered`, the array also has to be in C order.
    """
    if sys.getrefcount(arrays[0]) != _ONLY_THE_LIST + owners:
        return False
    array = arrays[0]
    if type(array) is not np.ndarray:
        return isinstance(array, DeviceValue) and array.is_writable(ordered)
    if not array.flags.writeable or (ordered and not array.flags.c_contiguous):
        return False
    if _owns(array):
        return True
    return (
        (array.flags.c_contiguous or array.flags.f_contiguous)
        and type(array.base) is np.ndarray
        and _owns(array.base)
        and _base_references(array) == _ONLY_THE_VIEW
    )
