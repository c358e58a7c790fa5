"""The default back end. Its values are ndarrays, so the op table's own functions serve as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farside.core.tensor_spec import TensorSpec
from farside.ops.binding import bind
from farside.ops.environment import Resource
from farside.ops.table import Kernel, Op
from farside_server.backends.protocol import Retry


class NumpyBackend:
    small_ops_are_quick = fuses = True
    torch_version = ""
    memory = None

    bind = staticmethod(bind)

    def retrying(self, retry: Retry) -> NumpyBackend:
        return self

    def inplace(self, op: Op, specs: Sequence[TensorSpec]) -> Kernel | None:
        return op.inplace

    def demand(self, op: Op) -> Callable[..., int] | None:
        return op.demand

    def accept(self, value: Any) -> Any:
        return value if isinstance(value, Resource) else np.asarray(value)
