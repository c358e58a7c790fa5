"""Black-Scholes in numexpr, which computes a repeated part of an expression each time, so it is cut into stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks.peers import Array
from benchmarks.programs import INTEREST, VOLATILITY, Forms


def _k(d: str) -> str:
    return f"(1 / (1 + 0.2316419 * abs({d})))"


def _tail(d: str, k: str) -> str:
    series = f"0.31938153 + {k} * (-0.356563782 + {k} * (1.781477937 + {k} * (-1.821255978 + {k} * 1.330274429)))"
    return f"exp(-0.5 * {d} * {d}) * {k} * ({series}) * {1 / math.sqrt(2 * math.pi)}"


def _cdf(d: str, tail: str) -> str:
    """`where(d > 0, 1 - tail, tail)`, with only one mention of the tail."""
    return f"where({d} > 0, 1.0, 0.0) + where({d} > 0, -1.0, 1.0) * {tail}"


def _call(first: str, second: str) -> str:
    return f"price * ({first}) - strike * exp({-INTEREST} * years) * ({second})"


_D = f"(log(price / strike) + {INTEREST + VOLATILITY**2 / 2} * years)"
_SPREAD = f"({VOLATILITY} * sqrt(years))"
_DISTANCES = {"d": f"{_D} / {_SPREAD}", "e": f"d - {_SPREAD}"}
# Each stage's name and expression, in order. The last is the result.
_STAGINGS = (
    {**_DISTANCES, "call": _call(_cdf("d", _tail("d", _k("d"))), _cdf("e", _tail("e", _k("e"))))},
    {**_DISTANCES, "k": _k("d"), "m": _k("e"), "call": _call(_cdf("d", _tail("d", "k")), _cdf("e", _tail("e", "m")))},
    {
        "spread": _SPREAD,
        "d": f"{_D} / spread",
        "e": "d - spread",
        "k": _k("d"),
        "m": _k("e"),
        "t": _tail("d", "k"),
        "u": _tail("e", "m"),
        "call": _call("where(d > 0, 1 - t, t)", "where(e > 0, 1 - u, u)"),
    },
)
_STRIPS = (1 << 16, 1 << 18, 1 << 20)


def forms(evaluate: Callable[..., Any], price: Array, strike: Array, years: Array) -> Forms:
    """Every staging, on strips of each length and on whole arrays. `evaluate` is numexpr's."""
    inputs = {"price": price, "strike": strike, "years": years}
    lengths = [*(length for length in _STRIPS if length < len(price)), len(price)]
    scratch = {name: np.empty_like(price) for stages in _STAGINGS for name in stages if name != "call"}

    def solve(stages: Mapping[str, str], length: int) -> Array:
        call = np.empty_like(price)
        for start in range(0, len(call), length):
            strip = {name: array[start : start + length] for name, array in {**inputs, "call": call}.items()}
            strip |= {name: array[: len(strip["call"])] for name, array in scratch.items()}
            for name, expression in stages.items():
                evaluate(expression, local_dict=strip, out=strip[name])
        return call

    return {
        f"{len(stages)} stages on {length:,} at a time": partial(solve, stages, length)
        for stages in _STAGINGS
        for length in lengths
    }
