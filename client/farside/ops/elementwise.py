"""Ops that work element by element."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farside.core.dtypes import COMPLEX, INTEGRAL, Array, DType, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.codec import cached_spec
from farside.ops.blocks import by_element, quick_if_small
from farside.ops.shapes import broadcast, check_keeps_imaginary
from farside.ops.table import VIEW, Kernel, Rule, Scalars, define

# NumPy 2 has each of these under the standard's name.
_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp floor isfinite isinf isnan log
    log1p log2 log10 logical_not negative positive reciprocal sign signbit sin sinh sqrt square tan tanh
    trunc"""
_ARITHMETIC = """
    add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor floor_divide maximum minimum multiply
    remainder subtract"""
# Their result is never an integer, so a Python integer need not fit the other operand's dtype.
_NON_INTEGER = """
    atan2 copysign divide equal greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor
    nextafter not_equal"""


def elementwise_rule(name: str, kernel: Kernel, arity: int) -> Rule:
    @functools.cache
    def result(*dtypes: DType) -> Any:
        return kernel(*[np.empty(0, dtype) for dtype in dtypes]).dtype

    def infer(*specs: TensorSpec, **attrs: Any) -> TensorSpec:
        if len(specs) != arity:
            raise InvalidArgumentError(f"{name} takes {arity} input{'s' * (arity > 1)}, not {len(specs)}")
        if attrs:
            raise InvalidArgumentError(f"{name} takes no attributes, but got {', '.join(attrs)}")
        try:
            dtype = result(*[spec.dtype for spec in specs])
        except TypeError:
            dtypes = " and ".join(str(spec.dtype) for spec in specs)
            raise DTypeError(f"{name} is not defined for {dtypes}; convert with astype first") from None
        return cached_spec(broadcast(*[spec.shape for spec in specs]), dtype)

    return infer


def _into_first(ufunc: Kernel) -> Kernel:
    return lambda x1, x2: ufunc(x1, x2, out=x1)


def _pow_in_place(x1: Array, x2: Array) -> Any:
    # NumPy would stop at the first such element, with the earlier ones written.
    if x1.dtype in INTEGRAL and x1.size and x2.min() < 0:
        raise InvalidArgumentError("integers cannot be raised to negative integer powers; convert to a float first")
    return np.pow(x1, x2, out=x1)


def _expm1(x: Array) -> Any:
    if x.dtype not in COMPLEX or (ordinary := np.isfinite(x) & (x != 0)).all():
        return np.expm1(x)
    return np.where(ordinary, np.expm1(x), np.exp(x) - 1)  # NumPy's special values are not the standard's.


def _complex_in_blocks(kernel: Kernel) -> Kernel:
    """For a kernel that has temporaries only if its input is complex."""
    return lambda x: by_element(kernel, [x], x.dtype) if x.dtype in COMPLEX else kernel(x)


def _astype_rule(x: TensorSpec, /, *, dtype: Any) -> TensorSpec:
    check_keeps_imaginary(x.dtype, as_dtype(dtype))
    return TensorSpec(x.shape, dtype)


def _astype(x: Array, /, *, dtype: Any) -> Array:
    return x.astype(dtype)


def _where_rule(condition: TensorSpec, x1: TensorSpec, x2: TensorSpec, /) -> TensorSpec:
    return TensorSpec(broadcast(condition.shape, x1.shape, x2.shape), np.result_type(x1.dtype, x2.dtype))


_define = functools.partial(define, elementwise=True)

for _name in _UNARY.split():
    _kernel = getattr(np, _name)
    _define(
        _name, elementwise_rule(_name, _kernel, 1), _kernel, into=_kernel if isinstance(_kernel, np.ufunc) else None
    )
for _names, _scalars in ((_ARITHMETIC, Scalars.WEAK), (_NON_INTEGER, Scalars.WEAK_OR_OWN)):
    for _name in _names.split():
        _kernel = getattr(np, _name)
        _define(
            _name,
            elementwise_rule(_name, _kernel, 2),
            _kernel,
            inplace=_into_first(_kernel),
            into=_kernel,
            scalars=_scalars,
        )
for _name, _kernel in (("expm1", _expm1), ("round", np.round)):
    _general = _complex_in_blocks(_kernel)
    _define(
        _name, elementwise_rule(_name, getattr(np, _name), 1), _general, specialize=quick_if_small(_kernel, _general)
    )
_define("real", elementwise_rule("real", np.real, 1), np.real, **VIEW)
_define(
    "imag",
    elementwise_rule("imag", np.imag, 1),
    np.imag,
    allocates=False,
    demand=lambda x: x.nbytes * (x.dtype not in COMPLEX),
)
_define("pow", elementwise_rule("pow", np.pow, 2), np.pow, inplace=_pow_in_place, scalars=Scalars.WEAK)
_define("astype", _astype_rule, _astype)
_define("where", _where_rule, np.where, scalars=Scalars.WEAK, promoted=slice(1, None))
