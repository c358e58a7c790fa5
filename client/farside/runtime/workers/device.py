"""A device of a worker."""

from __future__ import annotations

from collections.abc import Iterable

from farside.core.dtypes import DType
from farside.core.errors import UnimplementedError
from farside.ops.table import Op
from farside.runtime.devices import Device, DeviceSet
from farside.runtime.workers.worker import RemoteWorker


class RemoteDevice(Device):
    """It outlives restarts of the worker and changes of its address."""

    def __init__(self, name: str, context: DeviceSet, worker: RemoteWorker, index: int) -> None:
        super().__init__(name)
        self.context = context
        self.worker = worker
        self.index = index  # among the worker's devices

    def _check_able(self, ops: Iterable[Op], dtypes: Iterable[DType]) -> None:
        """Raise unless the worker has these ops and dtypes."""
        if lack := self.worker.abilities.lack(ops, dtypes):
            op, remedy = lack
            raise UnimplementedError(f"{self.worker.task} {remedy}", op=op.name if op else None, device=self.name)
