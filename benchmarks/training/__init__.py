"""One SGD step of a 64-128-10 tanh network, batch 128, float32, squared error, in each system that has gradients.

Each `on_*` module has `forms()`: its eager forms and its traced ones, which train from INITIAL and give the weights.
"""

from __future__ import annotations

import functools

import numpy as np

from benchmarks.peers import Array
from benchmarks.tools.timing import expect

RATE = 0.01

_chance = np.random.default_rng(0)
INPUTS, TARGETS = (_chance.standard_normal((128, width), np.float32) for width in (64, 10))
INITIAL = [0.1 * _chance.standard_normal(shape, np.float32) for shape in ((64, 128), (128,), (128, 10), (10,))]


def by_hand(steps: int) -> list[Array]:
    weights = w1, b1, w2, b2 = [array.copy() for array in INITIAL]
    for _ in range(steps):
        hidden = np.tanh(INPUTS @ w1 + b1)
        at_output = (hidden @ w2 + b2 - TARGETS) * (2 / TARGETS.size)
        at_hidden = (at_output @ w2.T) * (1 - hidden * hidden)
        gradients = (INPUTS.T @ at_hidden, at_hidden.sum(0), hidden.T @ at_output, at_output.sum(0))
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= RATE * gradient
    return weights


_expected = functools.cache(by_hand)


def check(steps: int, weights: list[Array]) -> None:
    """Compare how far each weight moved, since after a few steps the weights themselves are close to any answer."""
    for start, weight, expected in zip(INITIAL, weights, _expected(steps), strict=True):
        expect(weight - start, expected - start, f"the weights after {steps} steps", tolerance=2e-3)
