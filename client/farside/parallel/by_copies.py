"""The collectives in terms of copies and ordinary ops, for components that cannot send from inside a kernel.

Those are the client's own device, which listens on no port, and custom devices. Each function takes the devices and the
parts of each input, and gives the parts of each output.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from farside.array_api.creation import asarray, zeros
from farside.array_api.tensor import Tensor, call
from farside.ops.group import reduction_dtypes
from farside.runtime import Device

Parts: TypeAlias = list[Tensor]

_STEPS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum", "prod": "multiply"}


def _hub(devices: Sequence[Device]) -> Device:
    return next((device for device in devices if not device.is_local), devices[0])


def _reduce_on(device: Device, parts: Parts, reduction: str = "sum") -> Tensor:
    working, result = reduction_dtypes(parts[0].dtype, reduction)
    values = [part.to_device(device).astype(working, copy=False) for part in parts]
    total = functools.reduce(functools.partial(call, _STEPS[reduction]), values)
    return (total / len(parts) if reduction == "mean" else total).astype(result, copy=False)


def _spread(tensor: Tensor, devices: Sequence[Device]) -> Parts:
    return [tensor.to_device(device) for device in devices]


def _all_reduce(devices: Sequence[Device], *inputs: Parts, reduction: str, **_: Any) -> list[Parts]:
    for parts in inputs:
        reduction_dtypes(parts[0].dtype, reduction)
    return [_spread(_reduce_on(_hub(devices), parts, reduction), devices) for parts in inputs]


def _all_gather(devices: Sequence[Device], parts: Parts, *, axis: int, **_: Any) -> list[Parts]:
    return [_spread(call("concat", *[part.to_device(_hub(devices)) for part in parts], axis=axis), devices)]


def _broadcast(devices: Sequence[Device], parts: Parts, *, source: int, **_: Any) -> list[Parts]:
    return [_spread(parts[source], devices)]


def _reduce_scatter(devices: Sequence[Device], parts: Parts, likes: Parts, *, axis: int) -> list[Parts]:
    total, before = _reduce_on(_hub(devices), parts), (slice(None),) * axis
    runs = itertools.pairwise(itertools.accumulate([like.shape[axis] for like in likes], initial=0))
    return [[total[(*before, slice(*run))].to_device(device) for run, device in zip(runs, devices, strict=True)]]


def _reduce_to(devices: Sequence[Device], parts: Parts, likes: Parts, *, source: int) -> list[Parts]:
    return [
        [
            _reduce_on(device, parts) if index == source else zeros(like.shape, dtype=parts[0].dtype, device=device)
            for index, (device, like) in enumerate(zip(devices, likes, strict=True))
        ]
    ]


def _component_index(devices: Sequence[Device]) -> list[Parts]:
    return [[asarray(index, device=device) for index, device in enumerate(devices)]]


BY_COPIES: dict[str, Callable[..., list[Parts]]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "broadcast": _broadcast,
    "reduce_scatter": _reduce_scatter,
    "reduce_to": _reduce_to,
    "component_index": _component_index,
}
