"""The ops that NumPy's views need beyond the standard's, and a write through a whole chain of views."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import REAL_FLOATING, Array, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops import elementwise, indexing, manipulation  # noqa: F401 (they define the ops that views are made by)
from farside.ops.shapes import broadcast, choice, integer, one_axis, replaced
from farside.ops.table import Attrs, Op, define, infer_outputs, lookup, workspace_bytes


def _unless_contiguous(x: Array, /, **attrs: Any) -> int:
    return 0 if x.flags.c_contiguous else x.nbytes


def _windows_rule(x: TensorSpec, /, *, axis: Any, width: Any) -> TensorSpec:
    """Every run of `width` elements along an axis, on a new last axis. One element too few gives none."""
    size = x.shape[axis := one_axis(axis, x.ndim)]
    if integer(width, "width") < 0:
        raise InvalidArgumentError(f"a window's width must not be negative, and is {width}")
    return TensorSpec((*replaced(x.shape, axis, None if size is None else max(0, size - width + 1)), width), x.dtype)


def _windows(x: Array, /, *, axis: int, width: int) -> Array:
    """NumPy's own would hide the buffer, which a worker has to count, behind an object that is no array."""
    x = np.ascontiguousarray(x)
    shape: Any = _windows_rule(TensorSpec(x.shape, x.dtype), axis=axis, width=width).shape
    if 0 in shape:
        return np.empty(shape, x.dtype)
    strides = [x.itemsize * int(np.prod(x.shape[n + 1 :])) for n in (*range(x.ndim), axis % x.ndim)]
    result: Array = np.ndarray(shape, x.dtype, x.reshape(-1).view(np.uint8), strides=strides)
    result.flags.writeable = False
    return result


def _reinterpret_rule(x: TensorSpec, /, *, dtype: Any) -> TensorSpec:
    dtype = as_dtype(dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return TensorSpec(x.shape, dtype)
    if not x.ndim or (x.shape[-1] or 0) * x.dtype.itemsize % dtype.itemsize:
        raise InvalidArgumentError(f"the last axis of {x.dtype} with shape {x.shape} is not a whole number of {dtype}")
    return TensorSpec((*x.shape[:-1], x.shape[-1] and x.shape[-1] * x.dtype.itemsize // dtype.itemsize), dtype)


def _reinterpret(x: Array, /, *, dtype: Any) -> Any:
    return np.asarray(x, order="C").view(dtype)


def _complex_rule(real: TensorSpec, imag: TensorSpec, /) -> TensorSpec:
    if real.dtype != imag.dtype or real.dtype not in REAL_FLOATING:
        raise DTypeError(f"expected two tensors of one real floating-point dtype, not {real.dtype} and {imag.dtype}")
    return TensorSpec(broadcast(real.shape, imag.shape), np.complex128 if real.dtype.itemsize > 4 else np.complex64)


def _complex(real: Array, imag: Array, /) -> Array:
    """Unlike `real + 1j * imag`, it keeps an infinity in one part out of the other."""
    spec: Any = _complex_rule(TensorSpec(real.shape, real.dtype), TensorSpec(imag.shape, imag.dtype))
    result = np.empty(spec.shape, spec.dtype)
    result.real, result.imag = real, imag
    return result


def _stages(steps: Any, operands: Any) -> list[tuple[Op, Any, Attrs]]:
    """Each step is an op's name, its attributes as pairs, and how many operands it takes after its first input."""
    stages: list[tuple[Op, Any, Attrs]] = []
    for name, attrs, count in steps:
        stages.append((lookup(name), operands[: integer(count, "a count")], dict(attrs)))
        operands = operands[count:]
    return stages


def _target(x: TensorSpec, stages: list[tuple[Op, Any, Attrs]]) -> TensorSpec:
    for op, operands, attrs in stages:
        choice(op.name, "a view's op", *THROUGH)
        ((x,), _) = infer_outputs(op, [x, *operands], attrs)
    return x


def _write_rule(x: TensorSpec, /, *operands: TensorSpec, steps: Any) -> TensorSpec:
    """`x` after the last step has been done in place, on the view that the others lead to."""
    *views, (op, own, attrs) = _stages(steps, operands)
    if op.inplace is None or op.stateful or op is WRITE:
        raise InvalidArgumentError(f"{op.name} cannot be done in place")
    target = _target(x, views)
    ((result,), _) = infer_outputs(op, [target, *own], attrs)
    if result.dtype != target.dtype:
        raise DTypeError(f"in-place {op.name} gives {result.dtype}, but the target is {target.dtype}", op=op.name)
    if result != target:
        raise InvalidArgumentError(f"in-place {op.name} gives shape {result.shape}, not {target.shape}", op=op.name)
    return x


def _write_workspace(x: TensorSpec, /, *operands: TensorSpec, steps: Any) -> int:
    *views, (op, own, attrs) = _stages(steps, operands)
    return workspace_bytes(op, [_target(x, views), *own], attrs)


def _write_in_place(x: Array, /, *operands: Array, steps: Any) -> Array:
    *views, (last, own, attrs) = _stages(steps, operands)
    view = x
    for op, positions, how in views:
        if op.name == "getitem":
            key = indexing.checked_key(view, how["index"], positions)
            view = view[key if any(item is ... for item in key) else (*key, ...)]
        else:
            view = op.kernel(view, **how)
    if view.size and not np.may_share_memory(view, x):
        raise InvalidArgumentError(f"the steps {steps} lead to a copy, so there is nothing to write through")
    assert last.inplace is not None
    last.inplace(view, *own, **attrs)
    return x


THROUGH = ("getitem", "reshape", "permute_dims", "real", "imag")  # the views that `WRITE` can follow

WINDOWS = define("numpy.windows", _windows_rule, _windows, allocates=False, demand=_unless_contiguous)
REINTERPRET = define("numpy.view", _reinterpret_rule, _reinterpret, allocates=False, demand=_unless_contiguous)
COMPLEX_OF = define("numpy.complex", _complex_rule, _complex, elementwise=True)
WRITE = define(
    "numpy.write",
    _write_rule,
    lambda x, *operands, steps: _write_in_place(x.copy(), *operands, steps=steps),
    inplace=_write_in_place,
    ordered=True,
    pinned=True,
    workspace=_write_workspace,
)
