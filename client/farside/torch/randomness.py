"""Each device's generator. Its state is a tensor on the worker, which random ops take and change."""

from __future__ import annotations

import secrets
from typing import Any

import torch

from farside.core.errors import FarsideError, InvalidArgumentError
from farside.ops.aten.operators import SEEDED_STATE, STATE, STATE_BYTES
from farside.runtime import RemoteDevice
from farside.torch.issuing import Kernel, handle_of, kernel_for
from farside.torch.places import device_at
from farside.torch.private import NAME

_seeded_state = kernel_for(SEEDED_STATE)


class _Generators:
    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        # A state is made when it is first needed, so seeding needs no worker.
        self.states: dict[RemoteDevice, torch.Tensor] = {}

    def keep(self, state: torch.Tensor) -> torch.Tensor:
        in_use = {device: kept for device, kept in self.states.items() if not device.context.lifetime.closed}
        self.states = {**in_use, handle_of(state).device: state}
        return state


_generators = _Generators()


def _state_for(seed: int, index: int) -> torch.Tensor:
    return _seeded_state(seed - (1 << 64) if seed >= 1 << 63 else seed, torch.device(NAME, index))


def seed_all(seed: int) -> None:
    _generators.seed, _generators.states = int(seed), {}


def initial_seed() -> int:
    return int(_generators.seed)


def seed_one(seed: int, index: int) -> None:
    _generators.keep(_state_for(int(seed), index))


def state_of(index: int) -> torch.Tensor:
    state, seed = _generators.states.get(device_at(index)), _generators.seed
    if state is not None:
        try:
            handle_of(state).check()
            return state
        except FarsideError:  # It was discarded, or lost with its worker, and the same seed would repeat its numbers.
            seed = secrets.randbits(63)
    return _generators.keep(_state_for(seed, index))


def set_state(state: torch.Tensor, index: int) -> None:
    if not isinstance(state, torch.Tensor) or state.dtype is not torch.uint8 or state.shape != (STATE_BYTES,):
        raise InvalidArgumentError("this is not a state that torch.farside.get_rng_state() gave")
    _generators.keep(state.to(torch.device(NAME, index), copy=True))


def _index_of(args: Any, kwargs: dict[str, Any]) -> int:
    for value in (kwargs.get("device"), *args, *kwargs.values()):
        device = value.device if isinstance(value, torch.Tensor) else value
        if isinstance(device, torch.device) and device.type == NAME:
            return device.index or 0
    raise InvalidArgumentError("a random op was given nothing that is on a worker")


def drawing(kernel: Kernel, position: int | None) -> Kernel:
    """A random op's kernel. `position` is that of its parameter `generator`."""

    def draw(*args: Any, **kwargs: Any) -> Any:
        index, generator = _index_of(args, kwargs), kwargs.get("generator")
        if position is not None and position < len(args):
            generator, args = args[position], (*args[:position], None, *args[position + 1 :])
        elif generator is not None:
            kwargs["generator"] = None
        if generator is None:
            kwargs[STATE] = state_of(index)
        else:
            kwargs[STATE] = _state_for(int(torch.randint(1 << 62, (), generator=generator, device="cpu")), index)
        return kernel(*args, **kwargs)

    return draw
