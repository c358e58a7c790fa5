"""An optimizer makes its state in its first step. If that step does not run, the next one has to make it again."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from farside.core.wire.protocol import NEVER
from farside.torch.kernels import is_ours
from farside.torch.places import devices_in_use, in_use, pinned_for


class _FirstStep:
    """A step that began while some parameters had no state."""

    def __init__(self, state: dict[Any, Any], parameters: list[torch.Tensor]) -> None:
        self.state, self.parameters, self.returned = state, parameters, False
        epochs = [pinned_for(device).epoch_on(device) for device in devices_in_use()]
        self.last_ops = {epoch: NEVER for epoch in epochs if epoch is not None}

    def end(self) -> None:
        if not self.returned:
            self.returned, self.last_ops = True, {epoch: epoch.last for epoch in self.last_ops}
            self.parameters = [parameter for parameter in self.parameters if self.state.get(parameter)]

    def settle(self) -> bool:
        """Drop the state if a failure has cut the step short. Gives whether its fate is known."""
        done = all(epoch.done >= last for epoch, last in self.last_ops.items())
        if not any(epoch.good < last for epoch, last in self.last_ops.items()):
            return done
        for parameter in filter(is_ours, self.parameters):
            self.state.pop(parameter, None)
        return True


_unsettled: weakref.WeakKeyDictionary[Any, list[_FirstStep]] = weakref.WeakKeyDictionary()


def _before_step(optimizer: Any, *call: Any) -> None:
    if torch.compiler.is_compiling() or not in_use():
        return
    steps = [step for step in _unsettled.pop(optimizer, ()) if not step.settle()]
    state = optimizer.state
    if fresh := [x for group in optimizer.param_groups for x in group["params"] if not state.get(x) and not x.is_cpu]:
        steps.append(_FirstStep(state, fresh))
    if steps:
        _unsettled[optimizer] = steps


def _after_step(optimizer: Any, *call: Any) -> None:
    if not torch.compiler.is_compiling() and (steps := _unsettled.get(optimizer)):
        for step in steps:
            step.end()
        steps[:] = [step for step in steps if step.parameters]


def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
