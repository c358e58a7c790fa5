"""Elementwise kernels. Each that is written out here corrects a case in which torch and NumPy differ."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from farside.core.dtypes import EXACT, FLOATING, INTEGRAL, NUMERIC, ORDERED, REAL_FLOATING, REAL_NUMERIC, SUPPORTED
from farside.core.errors import InvalidArgumentError
from farside_server.backends.torch.table import Cast, native


def _into_first(function: Any) -> Any:
    return lambda x1, x2: function(x1, x2, out=x1)


# By the dtypes for which torch's function of the same name gives NumPy's results.
_ALIKE = {
    REAL_FLOATING: """acos acosh asin asinh atan atan2 atanh copysign cos cosh expm1 hypot log log10 log1p log2
        logaddexp nextafter reciprocal signbit sin sinh sqrt tan tanh""",
    FLOATING: "divide exp",
    EXACT: "bitwise_and bitwise_or bitwise_xor",
    INTEGRAL: "bitwise_left_shift bitwise_right_shift",
    NUMERIC: "negative positive",
    ORDERED: "greater greater_equal less less_equal maximum minimum",
    SUPPORTED: "isfinite isinf isnan logical_and logical_not logical_or logical_xor multiply not_equal",
}
for _dtypes, _names in _ALIKE.items():
    for _name in _names.split():
        _function = getattr(torch, _name)
        native(_name, Cast.UFUNC, dtypes=_dtypes, inplace=_into_first(_function))(_function)
native("abs", Cast.UFUNC, dtypes=NUMERIC)(torch.abs)
native("bitwise_invert", Cast.UFUNC)(torch.bitwise_not)
native("conj", Cast.UFUNC)(torch.conj_physical)
native("equal", Cast.UFUNC, inplace=_into_first(torch.eq))(torch.eq)
native("real")(torch.real)
native("where", Cast.RESULT, cast_inputs=slice(1, None))(lambda mask, x1, x2: torch.where(mask.bool(), x1, x2))
native("square", Cast.UFUNC)(lambda x: x * x)


def _by_parts(function: Any) -> Any:
    """torch scales the second operand by a complex 1, which turns an infinite part into NaN."""

    def kernel(x1: Tensor, x2: Tensor) -> Tensor:
        if x1.is_complex():
            return torch.complex(function(x1.real, x2.real), function(x1.imag, x2.imag))
        return function(x1, x2)

    return kernel


def _by_parts_in_place(function: Any) -> Any:
    def kernel(x1: Tensor, x2: Tensor) -> None:
        if x1.is_complex():
            x1, x2 = torch.view_as_real(x1), torch.view_as_real(x2.resolve_conj())
        function(x1, x2, out=x1)

    return kernel


native("add", Cast.UFUNC, inplace=_by_parts_in_place(torch.add))(_by_parts(torch.add))
native("subtract", Cast.UFUNC, inplace=_by_parts_in_place(torch.sub))(_by_parts(torch.sub))


def _rounding(function: Any) -> Any:
    return lambda x: function(x) if x.is_floating_point() else x


for _name in ("ceil", "floor", "round", "trunc"):
    native(_name, Cast.RESULT, dtypes=ORDERED)(_rounding(getattr(torch, _name)))


@native("astype", Cast.RESULT, empties=True)
def _astype(x: Tensor, /, *, dtype: Any) -> Tensor:
    return x


@native("imag")
def _imag(x: Tensor, /) -> Tensor:
    return x.imag if x.is_complex() else torch.zeros_like(x)


@native("sign", Cast.UFUNC, dtypes=REAL_NUMERIC)
def _sign(x: Tensor, /) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


def _awkward(divisor: Tensor) -> Tensor:
    """Dividing an integer by 0 raises, and the most negative one by -1 kills the process."""
    return (divisor == 0) | (divisor == -1) if divisor.dtype.is_signed else divisor == 0


@native("floor_divide", Cast.UFUNC, widen=True)
def _floor_divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    if x1.is_floating_point():
        return torch.floor_divide(x1, x2)
    awkward = _awkward(x2)
    return torch.where(awkward, x1 * x2, torch.floor_divide(x1, x2.masked_fill(awkward, 1)))


@native("remainder", Cast.UFUNC, widen=True)
def _remainder(x1: Tensor, x2: Tensor, /) -> Tensor:
    if x1.is_floating_point():
        return torch.copysign(torch.remainder(x1, x2), x2)
    return torch.remainder(x1, x2.masked_fill(_awkward(x2), 1))


def _pow(x1: Tensor, x2: Tensor, /, out: Tensor | None = None) -> Tensor:
    if not x2.is_floating_point() and (x2 < 0).any():
        raise InvalidArgumentError("integers cannot be raised to negative integer powers; convert to a float first")
    return torch.pow(x1, x2 if x2.device == x1.device else x1.new_full((), x2.item()), out=out)


native("pow", Cast.UFUNC, dtypes=REAL_NUMERIC, inplace=_into_first(_pow), numbers=slice(1, None))(_pow)
