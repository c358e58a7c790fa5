"""The training step in Farside."""

from __future__ import annotations

from collections.abc import Callable

import farside as far
from benchmarks.peers import Array, Forms
from benchmarks.peers.farside_peer import W0
from benchmarks.training import INITIAL, INPUTS, RATE, TARGETS


class Model:
    def __init__(self, device: str = W0) -> None:
        self._device = device
        with far.device(device):
            self._inputs, self._targets = far.asarray(INPUTS), far.asarray(TARGETS)
            self._weights = [far.Variable(far.asarray(array)) for array in INITIAL]

    def step(self) -> None:
        w1, b1, w2, b2 = self._weights
        with far.GradientTape() as tape:
            loss = far.mean(far.square(far.tanh(self._inputs @ w1 + b1) @ w2 + b2 - self._targets))
        for weight, gradient in zip(self._weights, tape.gradient(loss, self._weights), strict=True):
            weight.assign_sub(RATE * gradient)

    def go_on(self, step: Callable[[], None], count: int) -> list[Array]:
        with far.device(self._device):
            for _ in range(count):
                step()
        return [weight.numpy() for weight in self._weights]

    def trainer(self, step: Callable[[], None]) -> Callable[[int], list[Array]]:
        def train(count: int) -> list[Array]:
            for weight, array in zip(self._weights, INITIAL, strict=True):
                weight.assign(array)
            return self.go_on(step, count)

        return train


def forms() -> tuple[Forms, Forms]:
    model = Model()
    return {"tape": model.trainer(model.step)}, {"far.function": model.trainer(far.function(model.step))}
