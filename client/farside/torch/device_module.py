"""`torch.farside`, which torch calls as it does `torch.cuda`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from farside.core.errors import UnimplementedError
from farside.torch import places, randomness


class _Current(threading.local):
    index = 0


_current = _Current()


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _current.index if index is None or index < 0 else index


def synchronize(device: Any = None) -> None:
    """Wait for all torch ops issued so far, on every device, and raise the earliest failure if there is one."""
    devices = places.devices_in_use()
    for pinned in {places.pinned_for(device) for device in devices}:
        pinned.executor.wait()
    for index, each in enumerate(devices):
        if each.spec.device_type == "GPU" and places.pinned_for(each).epoch_on(each):
            torch.zeros((), device=f"farside:{index}").item()  # a GPU runs behind its worker


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return places.in_use()


def device_count() -> int:
    return len(places.devices_in_use())


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if _index(device):
        raise UnimplementedError("'farside' always means 'farside:0'; name the index, or call farside.torch.use()")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    """It says only whose generator the functions below mean."""
    outer, _current.index = _current.index, _index(device)
    try:
        yield
    finally:
        _current.index = outer


def manual_seed(seed: int) -> None:
    randomness.seed_one(seed, _current.index)


manual_seed_all = randomness.seed_all
initial_seed = randomness.initial_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    """A tensor on that device, so that checkpointing need not wait for the worker."""
    return randomness.state_of(_index(device)).clone()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    randomness.set_state(new_state, _index(device))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def empty_cache() -> None:
    """A worker gives freed memory back by itself."""
