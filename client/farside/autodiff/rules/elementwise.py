"""Gradients of the ops that work element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from farside.array_api import elementwise as xp
from farside.array_api.searching import where
from farside.array_api.tensor import Tensor, binary, call
from farside.autodiff.registry import Complex, RecordedOp, builtin
from farside.core.dtypes import COMPLEX, REAL_FLOATING
from farside.ops.backward import TANH
from farside.runtime import LocalHandle

_Formula = Callable[[Tensor, Tensor], Tensor]

# The gradient from that of the output and the input.
_BY_INPUT: dict[str, _Formula] = {
    "acos": lambda g, x: -g / xp.sqrt(1 - x * x),
    "acosh": lambda g, x: g / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),
    "asin": lambda g, x: g / xp.sqrt(1 - x * x),
    "asinh": lambda g, x: g / (xp.hypot(x, 1) if x.dtype in REAL_FLOATING else xp.sqrt(x * x + 1)),
    "atan": lambda g, x: g / (1 + x * x),
    "atanh": lambda g, x: g / (1 - x * x),
    "cos": lambda g, x: -g * xp.sin(x),
    "cosh": lambda g, x: g * xp.sinh(x),
    "expm1": lambda g, x: g * xp.exp(x),
    "log": lambda g, x: g / x,
    "log10": lambda g, x: g / (x * math.log(10)),
    "log1p": lambda g, x: g / (1 + x),
    "log2": lambda g, x: g / (x * math.log(2)),
    "numpy.deg2rad": lambda g, x: g * (math.pi / 180),
    "numpy.fabs": lambda g, x: g * xp.sign(x),
    "numpy.frexp_fraction": lambda g, x: call("numpy.ldexp", g, -call("numpy.frexp_exponent", x)),
    "numpy.modf_fraction": lambda g, x: g,
    "numpy.rad2deg": lambda g, x: g * (180 / math.pi),
    "sin": lambda g, x: g * xp.cos(x),
    "sinh": lambda g, x: g * xp.cosh(x),
    "square": lambda g, x: g * (x + x),
}
# The gradient from that of the output and the output.
_BY_OUTPUT: dict[str, _Formula] = {
    "exp": lambda g, y: g * y,
    "numpy.cbrt": lambda g, y: g / (3 * y * y),
    "numpy.exp2": lambda g, y: g * y * math.log(2),
    "reciprocal": lambda g, y: -g * y * y,
    "sqrt": lambda g, y: g / (y + y),
    "tan": lambda g, y: g * (1 + y * y),
    "tanh": lambda g, y: binary(TANH, g, y),
}


@builtin(" ".join(_BY_INPUT), inputs=True, complex=Complex.HOLOMORPHIC)
def _by_input(op: RecordedOp, g: Tensor) -> Any:
    return _BY_INPUT[op.name](g, op.inputs[0])


@builtin(" ".join(_BY_OUTPUT), outputs=True, complex=Complex.HOLOMORPHIC)
def _by_output(op: RecordedOp, g: Tensor) -> Any:
    return _BY_OUTPUT[op.name](g, op.outputs[0])


@builtin("backward.tanh", inputs=True, complex=Complex.HOLOMORPHIC)
def _tanh_gradient(op: RecordedOp, g: Tensor) -> Any:
    first, y = op.inputs
    return binary(TANH, g, y) if op.needs[0] else None, g * first * y * -2 if op.needs[1] else None


@builtin("ceil floor floor_divide round trunc numpy.rint numpy.spacing")
@builtin("sign", complex=Complex.REFUSED)
def _steps(op: RecordedOp, g: Tensor) -> Any:
    return [op.zeros(position) if needed else None for position, needed in enumerate(op.needs)]


@builtin("astype positive real")
def _identity(op: RecordedOp, g: Tensor) -> Any:
    return g


@builtin("negative")
def _negative(op: RecordedOp, g: Tensor) -> Any:
    return -g


@builtin("conj")
def _conj(op: RecordedOp, g: Tensor) -> Any:
    return xp.conj(g)


@builtin("imag")
def _imag(op: RecordedOp, g: Tensor) -> Any:
    return g * 1j


def direction(x: Tensor) -> Tensor:
    """`x / abs(x)`, and 0 at 0, in a form that can be differentiated for complex numbers too."""
    return xp.sign(x) if x.dtype not in COMPLEX else x / nonzero_or_one(abs(x))


def nonzero_or_one(x: Tensor) -> Tensor:
    return where(x == 0, 1, x)


@builtin("abs", inputs=True)
def _abs(op: RecordedOp, g: Tensor) -> Any:
    return g * direction(op.inputs[0])


@builtin("add")
def _add(op: RecordedOp, g: Tensor) -> Any:
    return g, g


@builtin("subtract")
def _subtract(op: RecordedOp, g: Tensor) -> Any:
    return g, -g if op.needs[1] else None


def _operands(op: RecordedOp) -> list[Any]:
    """The inputs, with a Python number for each that was one: that is cheaper to issue, and to compute with."""
    return [
        handle.array.item() if isinstance(handle, LocalHandle) and handle.literal and not handle.spec.shape else tensor
        for handle, tensor in zip(op.saved_inputs, op.inputs, strict=True)
    ]


@builtin("multiply", inputs=True, complex=Complex.HOLOMORPHIC)
def _multiply(op: RecordedOp, g: Tensor) -> Any:
    a, b = _operands(op)
    return g * b if op.needs[0] else None, g * a if op.needs[1] else None


@builtin("divide", inputs=True, complex=Complex.HOLOMORPHIC)
def _divide(op: RecordedOp, g: Tensor) -> Any:
    a, b = _operands(op)
    share = g / b
    return share, -share * (a / b) if op.needs[1] else None


@builtin("pow numpy.float_power", inputs=True, complex=Complex.HOLOMORPHIC)
def _pow(op: RecordedOp, g: Tensor) -> Any:
    base, power = op.inputs[0].astype(g.dtype, copy=False), _operands(op)[1]
    if not isinstance(power, Tensor):
        return op.zeros(0) if power == 0 else g * power * (base if power == 2 else base ** (power - 1)), None
    power = power.astype(g.dtype, copy=False)
    # Zero to the power of zero is taken as flat in both, where the formulas would give 0 * inf.
    return (
        g * power * where(power == 0, nonzero_or_one(base), base) ** (power - 1) if op.needs[0] else None,
        g * base**power * xp.log(nonzero_or_one(base)) if op.needs[1] else None,
    )


@builtin("maximum minimum", inputs=True, complex=Complex.REFUSED)
def _extreme(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    shared = where(a == b, g * 0.5, g)
    loses = xp.less if op.name == "maximum" else xp.greater
    return (
        where(loses(a, b), 0, shared) if op.needs[0] else None,
        where(loses(b, a), 0, shared) if op.needs[1] else None,
    )


@builtin("numpy.fmax numpy.fmin", inputs=True, outputs=True, complex=Complex.REFUSED)
def _extreme_of_numbers(op: RecordedOp, g: Tensor) -> Any:
    (a, b), (chosen,) = op.inputs, op.outputs
    shared = where(a == b, g * 0.5, g)
    return [where(x == chosen, shared, 0) if needed else None for x, needed in zip((a, b), op.needs, strict=True)]


@builtin("numpy.fmod", inputs=True)
def _fmod(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    return g, -g * xp.trunc(a / b) if op.needs[1] else None


@builtin("numpy.heaviside", inputs=True)
def _heaviside(op: RecordedOp, g: Tensor) -> Any:
    return op.zeros(0) if op.needs[0] else None, where(op.inputs[0] == 0, g, 0) if op.needs[1] else None


@builtin("numpy.ldexp", inputs=1)
def _ldexp(op: RecordedOp, g: Tensor) -> Any:
    return call("numpy.ldexp", g, op.inputs[1]), None


@builtin("numpy.complex")
def _complex(op: RecordedOp, g: Tensor) -> Any:
    return xp.real(g), xp.imag(g)


@builtin("remainder", inputs=True)
def _remainder(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    return g, -g * (a // b) if op.needs[1] else None


@builtin("copysign", inputs=True, outputs=True)
def _copysign(op: RecordedOp, g: Tensor) -> Any:
    return (
        g * xp.sign(op.inputs[0]) * xp.sign(op.outputs[0]) if op.needs[0] else None,
        op.zeros(1) if op.needs[1] else None,
    )


@builtin("nextafter")
def _nextafter(op: RecordedOp, g: Tensor) -> Any:
    return g, op.zeros(1) if op.needs[1] else None


@builtin("atan2", inputs=True)
def _atan2(op: RecordedOp, g: Tensor) -> Any:
    a, b = op.inputs
    radius = xp.hypot(a, b)
    share = g / radius
    return share * (b / radius) if op.needs[0] else None, -share * (a / radius) if op.needs[1] else None


@builtin("hypot", inputs=True, outputs=True)
def _hypot(op: RecordedOp, g: Tensor) -> Any:
    radius = nonzero_or_one(op.outputs[0])
    return [g * (x / radius) if needed else None for x, needed in zip(op.inputs, op.needs, strict=True)]


@builtin("logaddexp numpy.logaddexp2", inputs=True)
def _logaddexp(op: RecordedOp, g: Tensor) -> Any:
    # From the gap between the inputs. Where they are large, the gap to the output has been rounded away.
    a, b = op.inputs if op.name == "logaddexp" else [x * math.log(2) for x in op.inputs]
    return (
        g * xp.exp(-xp.logaddexp(b - a, 0)) if op.needs[0] else None,
        g * xp.exp(-xp.logaddexp(a - b, 0)) if op.needs[1] else None,
    )


@builtin("where", inputs=True)
def _where(op: RecordedOp, g: Tensor) -> Any:
    condition = op.inputs[0]
    return (
        op.zeros(0) if op.needs[0] else None,
        where(condition, g, 0) if op.needs[1] else None,
        where(condition, 0, g) if op.needs[2] else None,
    )
