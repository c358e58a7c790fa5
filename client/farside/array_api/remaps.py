"""Views that are not made by indexing: how each is read, written back, and laid out in NumPy's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farside.array_api.keys import Key
from farside.core.dtypes import COMPLEX
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.indexing import ELLIPSIS, OPERAND, WINDOW
from farside.ops.table import OPS, Attrs, Op
from farside.ops.views import COMPLEX_OF, REINTERPRET, WINDOWS
from farside.runtime import Handle, apply

Strides: TypeAlias = tuple[int, ...]

_READ_ONLY = ("broadcast_to", "linalg.diagonal", WINDOWS.name)


class Remap(NamedTuple):
    """A view that one op makes of its base. It stands wherever a `Key` does."""

    op: Op
    attrs: Attrs
    operands: tuple[()] = ()
    selection: None = None


def is_writable(key: Key | Remap, base: TensorSpec) -> bool:
    return key.op.name not in _READ_ONLY and (key.op.name != "imag" or base.dtype in COMPLEX)


def read_only() -> InvalidArgumentError:
    return InvalidArgumentError(
        "assignment destination is read-only, as a broadcast, a diagonal or a sliding window is; write to a copy()"
    )


def undone(remap: Remap, base: Handle, value: Handle) -> Handle:
    """What the base has to be for the view to have this value."""
    name = remap.op.name
    if name == "reshape":
        return apply(OPS["backward.reshape_like"], (value, base), {}, base.device)[0]
    if name == "permute_dims":
        return apply(remap.op, (value,), {"axes": tuple(np.argsort(remap.attrs["axes"]).tolist())}, base.device)[0]
    if remap.op is REINTERPRET:
        return apply(remap.op, (value,), {"dtype": base.spec.dtype}, base.device)[0]
    (other,) = apply(OPS["imag" if name == "real" else "real"], (base,), {}, base.device)
    return apply(COMPLEX_OF, (value, other) if name == "real" else (other, value), {}, base.device)[0]


def c_strides(spec: TensorSpec) -> Strides:
    """A size that is not known counts as 2, which orders the strides as any other would."""
    sizes = _sizes(spec)
    return tuple([spec.dtype.itemsize * math.prod(sizes[axis + 1 :]) for axis in range(spec.ndim)])


def _sizes(spec: TensorSpec) -> list[int]:
    return [2 if size is None else max(size, 1) for size in spec.shape]


def is_c_ordered(spec: TensorSpec, strides: Strides) -> bool:
    pairs = zip(spec.shape, strides, c_strides(spec), strict=True)
    return spec.nbytes == 0 or all(size == 1 or ours == usual for size, ours, usual in pairs)


def strides_of(key: Key | Remap, base: TensorSpec, strides: Strides, view: TensorSpec) -> Strides | None:
    """The strides that NumPy would give a view, or None if it would have to copy."""
    name, attrs = key.op.name, key.attrs
    if name == "getitem":
        return _indexed(attrs["index"], strides)
    if name == "reshape":
        return c_strides(view) if is_c_ordered(base, strides) else _reshaped(_sizes(base), strides, _sizes(view))
    if name == "permute_dims":
        return tuple([strides[axis] for axis in attrs["axes"]])
    if name == "broadcast_to":
        kept = [0 if size == 1 else stride for size, stride in zip(base.shape, strides, strict=True)]
        return (*[0] * (view.ndim - base.ndim), *kept)
    if name == "linalg.diagonal":
        return (*strides[:-2], strides[-2] + strides[-1])
    if key.op is WINDOWS:
        return (*strides, strides[attrs["axis"]])
    if key.op is REINTERPRET and view.shape != base.shape:
        return (*strides[:-1], view.dtype.itemsize)
    return strides


def _indexed(template: Sequence[Any], strides: Strides) -> Strides:
    rest, result = list(strides), []
    for place, entry in enumerate(template):
        if entry is None:
            result.append(0)
        elif entry == ELLIPSIS:
            spare = len(rest) - sum(later is not None for later in template[place + 1 :])
            result, rest = result + rest[:spare], rest[spare:]
        elif entry == OPERAND:
            del rest[0]
        else:
            result.append(rest.pop(0) * (entry[2] if entry[0] == WINDOW else entry[2] or 1))
    return (*result, *rest)


def _reshaped(old: list[int], strides: Strides, new: list[int]) -> Strides | None:
    """From the back: axes that follow on in memory make one run, and each new axis has to lie within a run."""
    runs: list[list[int]] = []
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if size > 1 and runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, stride])
    result, left, step = [], 1, strides[-1]
    for size in reversed(new):
        if left == 1 and runs:
            left, step = runs.pop(0)
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
