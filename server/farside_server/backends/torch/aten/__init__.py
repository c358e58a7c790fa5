"""The kernels of `farside.ops.aten`, which run a client's PyTorch ops."""

from __future__ import annotations

import json
from collections.abc import Sequence

import torch

from farside.core.tensor_spec import TensorSpec
from farside.ops.aten import ADOPT, CALL, SNAPSHOT
from farside.ops.aten.views import View
from farside.ops.table import Attrs, Kernel, Op
from farside_server.backends.torch.aten.calls import Caller
from farside_server.backends.torch.aten.storages import adopter, snapshotter

OPS = (CALL, ADOPT, SNAPSHOT)


def bind(op: Op, device: torch.device, attrs: Attrs, outputs: Sequence[TensorSpec]) -> tuple[Kernel, bool]:
    """The kernel, and whether it has changed nothing when it fails, so that it may run again."""
    if op is ADOPT:
        return adopter(device, outputs[0]), True
    if op is SNAPSHOT:
        return snapshotter(View.decode(json.loads(attrs["view"])), outputs[0]), True
    caller = Caller(json.loads(attrs["call"]), outputs, device)
    return caller.run, not caller.writes
