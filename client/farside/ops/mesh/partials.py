"""What a member works out from its own rows, towards a result that depends on all of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import Array, float_info
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.blocks import fold
from farside.ops.reductions import squared_distance
from farside.ops.shapes import check_broadcasts_to, elements, flag, many_axes, reduced
from farside.ops.table import OPS, define

_PANEL_ELEMENTS = 1 << 16  # a panel of this size stays in the cache while it is factorised


def _deviation_rule(x: TensorSpec, centre: TensorSpec, /, *, axis: Any, keepdims: Any) -> TensorSpec:
    """The sum of the squared distances from `centre`, which has `x`'s rank, in its precision."""
    check_broadcasts_to(centre.shape, x.shape, "the centre")
    return TensorSpec(reduced(x.shape, many_axes(axis, x.ndim), keepdims), float_info(centre.dtype).dtype)


def _deviation(x: Array, centre: Array, /, *, axis: Any, keepdims: bool) -> Array:
    return fold(squared_distance, [x, centre], many_axes(axis, x.ndim), keepdims, float_info(centre.dtype).dtype)


def _qr_rule(x: TensorSpec, /, *, with_q: Any) -> list[TensorSpec]:
    """R, and Q if it is wanted, of a matrix that is factorised a panel of rows at a time. Their signs are open."""
    if x.ndim != 2:
        raise InvalidArgumentError(f"expected a matrix, not shape {x.shape}")
    q, r = OPS["linalg.qr"].infer(x)  # type: ignore[misc]
    return [r, q] if flag(with_q, "with_q") else [r]


def _panel(columns: int) -> int:
    return max(8 * columns, _PANEL_ELEMENTS // max(1, columns))


def _qr(x: Array, /, *, with_q: bool) -> list[Any]:
    rows, columns = x.shape
    if rows < 2 * _panel(columns) or not columns:
        return list(np.linalg.qr(x))[::-1] if with_q else [np.linalg.qr(x, "r")]
    count = rows // _panel(columns)
    dtype = _qr_rule(TensorSpec(x.shape, x.dtype), with_q=False)[0].dtype
    stack, q = np.empty((count, columns, columns), dtype), np.empty(x.shape if with_q else (count, 0), dtype)
    for n, (panel, place) in enumerate(zip(np.array_split(x, count), np.array_split(q, count), strict=True)):
        if with_q:
            place[...], stack[n] = np.linalg.qr(panel)
        else:
            stack[n] = np.linalg.qr(panel, "r")
    r, *outer = _qr(stack.reshape(-1, columns), with_q=with_q)
    if not with_q:
        return [r]
    for place, factor in zip(np.array_split(q, count), outer[0].reshape(stack.shape), strict=True):
        place[...] = place @ factor
    return [r, q]


def _qr_workspace(x: TensorSpec, /, *, with_q: bool) -> int:
    """NumPy's copies of one panel, and the panels' triangles at every level."""
    columns = elements(x, [1])
    panel = min(elements(x), 2 * _panel(columns) * columns)
    triangles = 3 * elements(x) * columns // _panel(columns)
    return (5 * panel + triangles) * np.result_type(x.dtype, np.float64).itemsize


DEVIATION = define("mesh.deviation", _deviation_rule, _deviation)
QR = define("mesh.qr", _qr_rule, _qr, workspace=_qr_workspace)
