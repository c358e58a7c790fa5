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


def bind(op: Op, device: torch.device, attrs: Attrs, outputs: Sequence[TensorSpec]) -> Kernel:
    if op is ADOPT:
        return adopter(device)
    if op is SNAPSHOT:
        return snapshotter(View.decode(json.loads(attrs["view"])), outputs[0])
    return Caller(json.loads(attrs["call"]), attrs["sizes"], device).run
