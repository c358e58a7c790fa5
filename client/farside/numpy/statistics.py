"""Weighted averages and covariances."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, EXACT, result_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.numpy.conversion import Arr, along, as_array, as_arrays, axes_of, op, permuted, refuse_if, shaped_as
from farside.numpy.creation import full_like
from farside.numpy.shapes import atleast_2d
from farside.ops.shapes import same_size


class _NoWeight(InvalidArgumentError, ZeroDivisionError):
    pass


def weights_for(a: Arr, weights: Any, axis: Any) -> Arr:
    """Weights of the array's shape, or of that along `axis`, made to broadcast against it."""
    if (weights := as_array(weights, None, a)).shape == a.shape:
        return weights
    if axis is None:
        raise DTypeError(f"weights of shape {weights.shape} for an array of shape {a.shape} need an axis")
    axes = axes_of(axis, a.ndim)
    if weights.shape != tuple([a.shape[own] for own in axes]):
        raise InvalidArgumentError(f"weights of shape {weights.shape} do not fit the axes {axes} of shape {a.shape}")
    sizes = [size if own in axes else 1 for own, size in enumerate(a.shape)]
    return shaped_as(permuted(weights, np.argsort(axes).tolist()), sizes)


def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    a = as_array(a, None, weights)
    if weights is None:
        result = a.mean(axis, keepdims=keepdims)
        return (result, full_like(result, a.size / result.size)[()]) if returned else result
    weights = weights_for(a, weights, axis)
    dtype = result_dtype(a.dtype, weights.dtype, *[np.float64] * (a.dtype in EXACT))
    total = weights.sum(axis, dtype, keepdims=keepdims)
    refuse_if(total == 0, "the weights sum to zero, so they cannot be normalised", _NoWeight)
    result = (a * weights.astype(dtype, copy=False)).sum(axis, keepdims=keepdims) / total
    return (result, op("broadcast_to", total, shape=result.shape)) if returned else result


def _checked_weights(weights: Any, name: str, x: Arr) -> Arr:
    weights = as_array(weights, np.float64, x)
    if weights.shape != x.shape[1:]:
        raise InvalidArgumentError(f"{name} must have one weight for each of {x.shape[1]} samples, not {weights.shape}")
    refuse_if(weights < 0, f"{name} must not be negative")
    if name == "fweights":
        refuse_if(weights != weights.round(), "fweights must be whole numbers", DTypeError)
    return weights


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Arr:
    given = as_arrays(m) if y is None else as_arrays(m, y)
    same_size(max(2, *[x.ndim for x in given]), 2, "a covariance is of vectors or matrices")
    if ddof is not None and ddof != int(ddof):
        raise InvalidArgumentError(f"ddof must be an integer, not {ddof}")
    dtype = result_dtype(*[x.dtype for x in given], np.float64) if dtype is None else dtype
    turned = [not rowvar and (len(atleast_2d(x)) != 1 if n else x.ndim == 2) for n, x in enumerate(given)]
    rows = [
        (x.T if turn else x).astype(dtype, copy=False) for x, turn in zip(map(atleast_2d, given), turned, strict=True)
    ]
    if not len(rows[0]):
        return op("zeros", shape=(0, 0), device=rows[0].device)
    x, ddof = rows[0] if y is None else op("concat", *rows), int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        x = weighted = x - x.mean(1, keepdims=True)
        freedom: Any = max(x.shape[1] - ddof, 0)
    else:
        counts = 1.0 if fweights is None else _checked_weights(fweights, "fweights", x)
        trust = 1.0 if aweights is None else _checked_weights(aweights, "aweights", x)
        weights: Arr = counts * trust
        centre, total = average(x, 1, weights), weights.sum()
        x = (x - along(centre, 0, 2)).astype(dtype, copy=False)
        weighted, freedom = x * weights, op("maximum", total - ddof * (weights * trust).sum() / total, 0)
    return ((x @ weighted.T.conj()) / freedom).squeeze()


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Arr:
    if not (c := cov(x, y, rowvar, dtype=dtype)).ndim:
        return c / c
    spread = op("sqrt", op("real", c.diagonal()))
    c = c / along(spread, 0, 2) / spread
    return op("numpy.complex", c.real.clip(-1, 1), c.imag.clip(-1, 1)) if c.dtype in COMPLEX else c.clip(-1, 1)
