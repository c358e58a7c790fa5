"""Random draws. Each is a pure function of its first two inputs: a stream's seed, and the number of the draw."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.core.dtypes import EXACT, Array, as_dtype
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.shapes import (
    INDEX,
    check_broadcasts_to,
    check_integral,
    conversion_bytes,
    elements,
    flag,
    integer,
    integers,
)
from farside.ops.table import define


def _check_key(seed: TensorSpec, counter: TensorSpec) -> None:
    if any(part.ndim or part.dtype != INDEX for part in (seed, counter)):
        raise InvalidArgumentError(f"the seed and the counter must be int64 scalars, not {seed} and {counter}")


def generator(seed: Array, counter: Array) -> np.random.Generator:
    sequence = np.random.SeedSequence(int(seed) % 2**64, spawn_key=(int(counter) % 2**64,))
    return np.random.Generator(np.random.PCG64(sequence))


def _real_rule(seed: TensorSpec, counter: TensorSpec, /, *, shape: Any, dtype: Any = "float64") -> TensorSpec:
    _check_key(seed, counter)
    if as_dtype(dtype) not in (np.float32, np.float64):
        raise DTypeError(f"real numbers are drawn as float32 or float64, not {as_dtype(dtype)}")
    return TensorSpec(integers(shape, "size"), dtype)


def _random(seed: Array, counter: Array, /, *, shape: Any, dtype: Any = "float64") -> Any:
    return generator(seed, counter).random(shape, dtype)


def _standard_normal(seed: Array, counter: Array, /, *, shape: Any, dtype: Any = "float64") -> Any:
    return generator(seed, counter).standard_normal(shape, dtype)


def _integers_rule(
    seed: TensorSpec,
    counter: TensorSpec,
    low: TensorSpec,
    high: TensorSpec,
    /,
    *,
    shape: Any,
    dtype: Any = "int64",
    endpoint: Any = False,
) -> TensorSpec:
    _check_key(seed, counter)
    flag(endpoint, "endpoint")
    result = TensorSpec(integers(shape, "size"), dtype)
    if result.dtype not in EXACT:
        raise DTypeError(f"integers are drawn in an integer dtype, not {result.dtype}")
    for bound, name in ((low, "low"), (high, "high")):
        check_integral(bound, name)
        check_broadcasts_to(bound.shape, result.shape, name)
    return result


def _integers(
    seed: Array, counter: Array, low: Array, high: Array, /, *, shape: Any, dtype: Any = "int64", endpoint: bool = False
) -> Any:
    return generator(seed, counter).integers(low, high, shape, dtype, endpoint)


def _integers_workspace(seed: TensorSpec, counter: TensorSpec, /, *bounds: TensorSpec, **attrs: Any) -> int:
    """NumPy checks and converts bounds that are arrays."""
    return sum(8 * elements(bound) + conversion_bytes(bound, INDEX) for bound in bounds)


def _permutation_rule(seed: TensorSpec, counter: TensorSpec, /, *, n: Any) -> TensorSpec:
    _check_key(seed, counter)
    return TensorSpec((integer(n, "n"),), INDEX)


def _permutation(seed: Array, counter: Array, /, *, n: int) -> Any:
    return generator(seed, counter).permutation(n)


define("random.random", _real_rule, _random)
define("random.standard_normal", _real_rule, _standard_normal)
define("random.integers", _integers_rule, _integers, workspace=_integers_workspace)
define("random.permutation", _permutation_rule, _permutation)
