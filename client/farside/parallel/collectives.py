"""The collectives, as users call them. Every component gets the same result, to the bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, TensorLike, call, call_many, plain
from farside.core import nest
from farside.core.errors import DTypeError, InvalidArgumentError
from farside.ops.shapes import choice, integer, one_axis
from farside.parallel.custom import CustomDevice
from farside.runtime import default_device, scopes

__all__ = ["all_gather", "all_reduce", "broadcast"]


def all_reduce(t: Any, op: str = "sum") -> Any:
    """Combine the components of a tensor, element by element, with "sum", "mean", "max", "min" or "prod".

    Lists, tuples and dicts of tensors are reduced as one op, and come back in the same form. None stays None.
    """
    choice(op, "op", "sum", "mean", "max", "min", "prod")
    leaves, layout = nest.flatten(t)
    given = [leaf for leaf in leaves if leaf is not None]
    if not given:
        return nest.unflatten(layout, leaves)
    device, tensors = _entered("all_reduce", given)
    with scopes.restored(), device:
        results = iter(call_many("all_reduce", *tensors, reduction=op, verify=any(None in x.shape for x in tensors)))
    return nest.unflatten(layout, [None if leaf is None else next(results) for leaf in leaves])


def all_gather(t: TensorLike, axis: int = 0) -> Tensor:
    """Join the components along an axis, on which their lengths may differ. Scalars become a vector."""
    device, (x,) = _entered("all_gather", [t])
    if not x.ndim:
        x = call("reshape", x, shape=(1,), device=device)
    axis = one_axis(plain(axis), x.ndim)
    length = x.shape[axis]
    return call("all_gather", x, axis=axis, length=length and length * len(device.devices), device=device)


def broadcast(t: TensorLike, source: int = 0) -> Tensor:
    """Give every component the value of component number `source`."""
    device, (x,) = _entered("broadcast", [t])
    count = len(device.devices)
    if not -count <= integer(plain(source), "source") < count:
        raise InvalidArgumentError(f"source must be one of the {count} components, counted from 0, not {source}")
    return call("broadcast", x, source=plain(source) % count, shape=x.shape, device=device)


def _entered(name: str, operands: list[Any]) -> tuple[CustomDevice, list[Tensor]]:
    """The parallel device of the operands, or else of the scope, and the operands as tensors."""
    for operand in operands:
        if not isinstance(operand, Tensor | np.ndarray | np.generic | int | float | complex):
            raise DTypeError(f"{name} takes tensors, not {type(operand).__name__}")
    devices = [operand.device for operand in operands if isinstance(operand, Tensor)]
    for device in (*devices, default_device()):
        if isinstance(device, CustomDevice) and device.devices:
            return device, [x if isinstance(x, Tensor) else asarray(x, device=device) for x in operands]
    raise InvalidArgumentError(
        f"{name} needs a tensor on a ParallelDevice, or one in scope; make such a tensor with its pack() or split(), "
        "and put a cond or while_loop that holds a collective in the device's scope"
    )
