"""The ops by which the runtime moves values between queues."""

from __future__ import annotations

from typing import Any

from farside.core.dtypes import DType
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.ops.environment import Environment
from farside.ops.table import define


def _same(x: Any) -> Any:
    return x


def _declared(*, shape: tuple[int, ...], dtype: DType) -> TensorSpec:
    return TensorSpec(shape, dtype)


def _receive(env: Environment, *, shape: tuple[int, ...], dtype: DType) -> Any:
    value = env.receive(0, 0)
    if value.shape != shape or value.dtype != dtype:
        raise InvalidArgumentError(f"expected a {dtype} tensor of shape {shape}, got {value.dtype} {value.shape}")
    return value


# The identity. Placed on another device it is an explicit copy, which every placement policy allows.
TO_DEVICE = define("to_device", _same, _same, allocates=False, elementwise=True)
# Takes what another queue sent. It has a place in its queue's order, but is not counted as an op.
RECEIVE = define("receive", _declared, _receive, stateful=True, allocates=False)
