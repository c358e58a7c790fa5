"""What a stateful kernel can reach on a worker: its device, its peers and the memory budget."""

from __future__ import annotations

import time
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError
from farside_protos import worker_pb2 as pb
from farside_server.backends import Device
from farside_server.plans import Plan
from farside_server.queue import Queue, Stopped

if TYPE_CHECKING:
    from farside_server.session import Session


class Surroundings:
    """The `Environment` of the op that a queue is running."""

    def __init__(self, session: Session, queue: Queue, device: Device) -> None:
        self._session = session
        self._queue = queue
        self._device = device
        self._budget = session.worker.budget
        self._running: tuple[int, Plan] | None = None
        self._joins = 0
        self._reserved = 0
        self.waited = 0.0  # seconds spent waiting for peers
        self.bind = device.backend.bind

    def enter(self, op_id: int, plan: Plan) -> None:
        self._running, self._joins = (op_id, plan), 0

    def leave(self) -> None:
        """What the op reserved is now in the store, or freed."""
        self._running = None
        if self._reserved:
            self._budget.settle(self._reserved)
            self._reserved = 0

    @property
    def device_name(self) -> str:
        return self._queue.device_name

    @property
    def shared(self) -> MutableMapping[str, Any]:
        return self._device.shared

    @property
    def data_dir(self) -> str | None:
        return self._session.worker.config.data_dir

    def _peer(self, peer: int) -> tuple[int, pb.Endpoint]:
        assert self._running is not None
        op_id, plan = self._running
        if not 0 <= peer < len(plan.peers):
            raise InvalidArgumentError(f"{plan.name} was issued with {len(plan.peers)} peers, so it has no peer {peer}")
        return op_id, plan.peers[peer]

    def join(self) -> tuple[int, int, int]:
        assert self._running is not None
        peers = self._running[1].peers
        for index, peer in enumerate(peers):
            if peer.queue == self._queue.id and peer.session == self._session.id:
                self._joins += 1
                return index, len(peers), self._joins - 1
        raise InvalidArgumentError("this op works only when it is issued to several devices together")

    def send(self, peer: int, slot: int, value: Array) -> None:
        op_id, endpoint = self._peer(peer)
        self._session.send(self._queue, endpoint, op_id, slot, value, None)

    def receive(self, peer: int, slot: int) -> Any:
        op_id, endpoint = self._peer(peer)
        began = time.perf_counter()
        try:
            return self._queue.receive(op_id, slot, endpoint.task)
        finally:
            self.waited += time.perf_counter() - began

    def reserve(self, nbytes: int) -> None:
        self._budget.reserve(nbytes, self._session)
        self._reserved += nbytes

    def check_cancelled(self) -> None:
        if self._running is not None and self._running[0] >= self._queue.limit:
            raise Stopped
