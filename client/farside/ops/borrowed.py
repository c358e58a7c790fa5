"""NumPy's own functions as ops, for the long tail that needs no second implementation.

The lists are fixed. Everything on them is pure, and takes no callable, path, address or pickle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farside.core.dtypes import Array, as_dtype
from farside.core.errors import InternalError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.blocks import by_element
from farside.ops.elementwise import elementwise_rule
from farside.ops.indexing import OPERAND
from farside.ops.shapes import choice, elements
from farside.ops.table import Kernel, Scalars, define

# Those that work element by element and are not the standard's. They fuse, and need no more than `elementwise` says.
UFUNCS = """
    bitwise_count cbrt deg2rad exp2 fabs float_power fmax fmin fmod gcd heaviside lcm ldexp logaddexp2 rad2deg rint
    spacing"""
_WITH_TEMPORARIES = {
    "i0": np.i0,
    "frexp_fraction": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1],
    "modf_fraction": lambda x: np.modf(x)[0],
}


def _ufunc_named(name: str) -> np.ufunc:
    if not isinstance(found := vars(np).get(name), np.ufunc) or found.signature:
        raise InvalidArgumentError(f"NumPy has no ufunc named {name!r:.50} that works element by element")
    return found


def _or_none(dtype: Any) -> Any:
    return None if dtype is None else as_dtype(dtype)


def _reduce(x: Array, ufunc: str, dtype: Any, axes: Any, keepdims: bool, where: Any, *initial: Any) -> Any:
    options = {"initial": initial[0]} if initial else {}
    return _ufunc_named(ufunc).reduce(x, axes, _or_none(dtype), keepdims=keepdims, where=where, **options)


def _at(x: Array, ufunc: str, *args: Any) -> Array:
    _ufunc_named(ufunc).at(x := x.copy(), *args)
    return x


# Each with the most arguments that it may be given, and its temporaries, in arrays as large as all its inputs.
FUNCTIONS: dict[str, tuple[Kernel, int, int]] = {
    "accumulate": (lambda x, ufunc, dtype, axis: _ufunc_named(ufunc).accumulate(x, axis, _or_none(dtype)), 4, 1),
    "at": (_at, 4, 1),
    "reduce": (_reduce, 7, 1),
    "reduceat": (lambda x, ufunc, dtype, at, axis: _ufunc_named(ufunc).reduceat(x, at, axis, _or_none(dtype)), 5, 1),
    "argpartition": (np.argpartition, 3, 2),
    "insert": (np.insert, 4, 2),
    "interp": (np.interp, 6, 2),
    "packbits": (lambda a, axis, bitorder: np.packbits(a, axis, bitorder=bitorder), 3, 0),
    "partition": (np.partition, 3, 1),
    "polydiv": (np.polydiv, 2, 3),
    "ravel_multi_index": (lambda index, *args: np.ravel_multi_index(tuple(index), *args), 4, 1),
    "unpackbits": (lambda a, axis, count, bitorder: np.unpackbits(a, axis, count=count, bitorder=bitorder), 4, 0),
    "unravel_index": (np.unravel_index, 3, 1),
    "unwrap": (lambda p, discont, axis, period: np.unwrap(p, discont, axis, period=period), 4, 6),
}


def _rule(most: int, *specs: TensorSpec, args: Any, results: Any, along: Any = None) -> list[TensorSpec]:
    """The caller says what it expects, as pairs of a shape and a dtype, and the kernel holds NumPy to that.

    `args` has OPERAND in the place of each input. A shape of None is the first input's. Then `along` may name the axes
    that the function needs whole, so that a mesh can split the others.
    """
    if type(args) is not tuple or len(args) > most or not 0 < args.count(OPERAND) == len(specs):
        raise InvalidArgumentError(f"{args!r:.200} are not at most {most} arguments for {len(specs)} inputs")
    choice(type(along), "the type of along", tuple, type(None))
    return [TensorSpec(specs[0].shape if shape is None else shape, dtype) for shape, dtype in results]


def run_quietly(function: Kernel, arrays: Any, args: Any) -> tuple[Any, ...]:
    remaining = iter(arrays)
    given = [next(remaining) if isinstance(arg, str) and arg == OPERAND else arg for arg in args]
    with np.errstate(all="ignore"):
        results = function(*given)
    return results if isinstance(results, tuple) else (results,)


def _kernel(name: str, *arrays: Array, args: Any, **attrs: Any) -> list[Array]:
    function, most, _ = FUNCTIONS[name]
    specs = _rule(most, *[TensorSpec(x.shape, x.dtype) for x in arrays], args=args, **attrs)
    results = zip(run_quietly(function, arrays, args), specs, strict=True)
    found = [np.asarray(result, spec.dtype) for result, spec in results]
    if not all(spec.accepts(x.shape, x.dtype) for x, spec in zip(found, specs, strict=True)):
        raise InternalError(f"numpy.{name} gave the shapes {[x.shape for x in found]}, but {specs} were expected")
    return found


def _workspace(copies: int, *specs: TensorSpec, results: Any, **attrs: Any) -> int:
    widest = max(8, *[spec.dtype.itemsize for spec in specs], *[dtype.itemsize for _, dtype in results])
    return copies * widest * sum(map(elements, specs))


def _in_blocks(function: Kernel) -> Callable[[Array], Array]:
    return lambda x: by_element(function, [x], function(np.empty(0, x.dtype)).dtype)


for _name in UFUNCS.split():
    _ufunc = getattr(np, _name)
    _scalars = Scalars.OWN if _name in ("float_power", "ldexp") else Scalars.WEAK
    _infer = elementwise_rule(_name, _ufunc, _ufunc.nin)
    define(f"numpy.{_name}", _infer, _ufunc, into=_ufunc, scalars=_scalars, elementwise=True)
for _name, _function in _WITH_TEMPORARIES.items():
    define(f"numpy.{_name}", elementwise_rule(_name, _function, 1), _in_blocks(_function), elementwise=True)
for _name, (_, _most, _copies) in FUNCTIONS.items():
    define(
        f"numpy.{_name}",
        functools.partial(_rule, _most),
        functools.partial(_kernel, _name),
        workspace=functools.partial(_workspace, _copies),
    )
