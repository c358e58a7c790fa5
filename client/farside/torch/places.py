"""Which worker's device each torch device stands for."""

from __future__ import annotations

import threading
from collections.abc import Iterable

import torch

from farside.core.device_spec import DeviceSpec
from farside.core.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from farside.runtime import (
    SCOPE,
    ContextState,
    Device,
    DeviceLike,
    Pinned,
    RemoteDevice,
    Scope,
    context_of,
    current_context,
    resolve_device,
)


class _Choices:
    """For one context."""

    def __init__(self) -> None:
        self.devices: list[RemoteDevice] = []  # `farside:0` and so on, while this context is the current one
        self.pinned: Pinned | None = None


_choices: dict[ContextState, _Choices] = {}
_lock = threading.Lock()


def _choices_of(context: ContextState) -> _Choices:
    if (choices := _choices.get(context)) is None:
        with _lock:
            for closed in [known for known in _choices if known.lifetime.closed]:
                del _choices[closed]
            choices = _choices.setdefault(context, _Choices())
    return choices


def _pin(context: ContextState, scope: Scope) -> Pinned:
    choices = _choices_of(context)
    with _lock:
        choices.pinned = choices.pinned or Pinned(context, scope)
        return choices.pinned


def pinned_for(device: RemoteDevice) -> Pinned:
    device.context.lifetime.check_open()
    return _choices_of(context_of(device)).pinned or _pin(context_of(device), Scope())


def in_use() -> bool:
    return any(choices.pinned for choices in list(_choices.values()))


def check_runs_torch(device: RemoteDevice) -> None:
    if lack := device.worker.abilities.lack_of_torch(device.index, torch.__version__):
        raise UnimplementedError(f"{device.worker.task} {lack}", device=device.name)


def use(devices: DeviceLike | Iterable[DeviceLike]) -> None:
    """Let `farside:0`, `farside:1` and so on stand for these devices of workers, while this context is the current one.

    Tensors that exist stay where they are. If no torch op has run in the context yet, this also chooses the executor
    that all will go to, which is the current one.
    """
    chosen = []
    for name in [devices] if isinstance(devices, str | Device | DeviceSpec) else devices:
        device = resolve_device(name)
        if not isinstance(device, RemoteDevice):
            raise InvalidArgumentError(f"a torch device has to be one device of a worker, which {device} is not")
        check_runs_torch(device)
        if device in chosen:
            raise InvalidArgumentError(f"{device} is given twice")
        chosen.append(device)
    if not chosen:
        raise InvalidArgumentError("use() needs at least one device")
    for device in chosen:
        _pin(context_of(device), SCOPE.get())
    _choices_of(current_context() or context_of(chosen[0])).devices = chosen


def devices_in_use() -> list[RemoteDevice]:
    """Empty if there is none. The default is kept once a tensor is made, so workers that join renumber nothing."""
    context = current_context()
    if context is None:
        return []
    if chosen := _choices_of(context).devices:
        return chosen
    able = [device for device in context.devices if device.worker.abilities.runs_torch(device.index)]
    return [device for device in able if device.spec.device_type == "GPU"] or able


def device_at(index: int | None) -> RemoteDevice:
    context, devices = current_context(), devices_in_use()
    if context is None:
        raise FailedPreconditionError("the torch device 'farside' needs workers; call farside.connect() first")
    if not devices:
        for device in context.devices[:1]:
            check_runs_torch(device)
        raise FailedPreconditionError("this context has no worker")
    if (index or 0) >= len(devices):
        names = ", ".join(f"farside:{n} is {device}" for n, device in enumerate(devices))
        raise InvalidArgumentError(f"there is no device farside:{index}; {names}")
    _choices_of(context).devices = devices
    return devices[index or 0]
