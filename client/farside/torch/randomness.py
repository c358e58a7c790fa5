"""Each device's generator. Its state is a tensor on the worker, which random ops take and change."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

import torch

from farside.core.errors import FarsideError, InvalidArgumentError
from farside.ops.aten.operators import SEEDED_STATE, STATE, STATE_BYTES
from farside.runtime import RemoteDevice
from farside.torch.issuing import Kernel, handle_of, kernel_for
from farside.torch.places import device_at
from farside.torch.private import NAME

_seeded_state = kernel_for(SEEDED_STATE)


class _Stream(NamedTuple):
    """A device's state, and what it takes to set that again if the ops that set it are discarded."""

    state: torch.Tensor
    seed: int  # that it was made from
    given: torch.Tensor | None = None  # what was last copied into it
    receipt: torch.Tensor | None = None  # made right after that copy, so nothing has been drawn since unless this ran


class _Generators:
    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        # A state is made when it is first needed, so seeding needs no worker.
        self.streams: dict[RemoteDevice, _Stream] = {}

    def keep(self, stream: _Stream) -> _Stream:
        in_use = {device: kept for device, kept in self.streams.items() if not device.context.lifetime.closed}
        self.streams = {**in_use, handle_of(stream.state).device: stream}
        return stream


_generators = _Generators()


def _state_for(seed: int, index: int) -> torch.Tensor:
    return _seeded_state(seed - (1 << 64) if seed >= 1 << 63 else seed, torch.device(NAME, index))


def seed_all(seed: int) -> None:
    _generators.seed, _generators.streams = int(seed), {}


def initial_seed() -> int:
    return int(_generators.seed)


def seed_one(seed: int, index: int) -> None:
    _generators.keep(_Stream(_state_for(int(seed), index), int(seed)))


def _has_value(tensor: torch.Tensor) -> bool:
    try:
        if tensor.device.type == NAME:
            handle_of(tensor).check()
    except FarsideError:
        return False
    return True


def _never_ran(tensor: torch.Tensor) -> bool:
    handle = handle_of(tensor)
    return handle.id > handle.epoch.good and handle.epoch.state_of(handle.id) != "lost"


def _set(stream: _Stream, given: torch.Tensor, index: int) -> _Stream:
    stream.state.copy_(arrived := given.to(torch.device(NAME, index)))
    return stream._replace(given=given, receipt=arrived.new_empty(0))


def _stream_of(index: int) -> _Stream:
    stream = _generators.streams.get(device_at(index))
    if stream is None:
        return _generators.keep(_Stream(_state_for(_generators.seed, index), _generators.seed))
    if _has_value(stream.state if stream.receipt is None else stream.receipt):
        return stream
    given = stream.given if stream.receipt is not None and _never_ran(stream.receipt) else None
    state, seed = stream.state, stream.seed
    if not _has_value(state):
        # If it was lost with its worker, the same seed would repeat its numbers.
        seed = seed if _never_ran(state) else secrets.randbits(63)
        state = _state_for(seed, index)
    stream = _Stream(state, seed)
    return _generators.keep(_set(stream, given, index) if given is not None and _has_value(given) else stream)


def state_of(index: int) -> torch.Tensor:
    return _stream_of(index).state


def set_state(state: torch.Tensor, index: int) -> None:
    if not isinstance(state, torch.Tensor) or state.dtype is not torch.uint8 or state.shape != (STATE_BYTES,):
        raise InvalidArgumentError("this is not a state that torch.farside.get_rng_state() gave")
    _generators.keep(_set(_stream_of(index), state.clone() if state.is_cpu else state, index))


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
