"""What a stateful kernel can reach on a worker: its device, its peers and the memory budget."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, MutableMapping, Sized
from contextlib import AbstractContextManager
from typing import Any

from farside.core.cores import default_threads
from farside.core.dtypes import Array, DType
from farside.core.errors import InvalidArgumentError, PermissionDeniedError
from farside.ops.environment import Resource
from farside.ops.state import RECEIVE
from farside_protos import worker_pb2 as pb
from farside_server.backends.devices import Device
from farside_server.backends.protocol import DeviceFullError
from farside_server.execution.ledger import Ledger, place_of
from farside_server.execution.outflow import Item
from farside_server.execution.plans import Plan
from farside_server.execution.printing import printing_to
from farside_server.execution.queue import Queue, Stopped
from farside_server.execution.services import Services

# What a running op has made is covered by its reservation only until it drops it. So a value that it sends must either
# be counted a second time, which it may do for this share of the limit, or be delivered before the op goes on.
_SENDING_SHARE = 16
_PATIENCE = 0.02  # for a peer, which may itself be waiting for one of the ops that are held back here


class WorkerEnvironment:
    """The `Environment` of the op that a queue is running."""

    is_the_clients = False

    def __init__(self, services: Services, queue: Queue, device: Device) -> None:
        self._services = services
        self._queue = queue
        self._device = device
        memory = device.backend.memory
        self.budget = services.budget.at(memory.place if memory else None)
        self.backend = device.backend.retrying(self._retry)
        self.op_id = 0  # of the last op to ask for memory
        self._plan: Plan | None = None
        self._sent: Ledger | None = None
        self._joins = 0
        self._reserved = 0
        self.waited = 0.0  # seconds spent waiting for peers
        self.unsettled: Sized = ()  # the earlier ops of the queue that are held back
        self.settle_them: Callable[[], None] = lambda: None
        self.bind, self.inplace = self.backend.bind, self.backend.inplace

    def _retry(self, attempt: Callable[[], Any]) -> Any:
        return self.budget.retry(attempt, self._services.session_id, self.check_cancelled)

    def enter(self, plan: Plan) -> None:
        self._plan, self._joins = plan, 0

    def leave(self, made: Iterable[Any] = ()) -> None:
        """What the op reserved is now in what it `made`, or freed. Call this before that is stored."""
        self._plan = self._sent = None
        if self._reserved:
            self.budget.settle(self._reserved, made)
            self._reserved = 0

    @functools.cached_property
    def threads(self) -> int:
        return self._services.config.threads or default_threads()

    @property
    def device_name(self) -> str:
        return self._queue.device_name

    @property
    def shared(self) -> MutableMapping[str, Any]:
        return self._device.shared

    @property
    def data_dir(self) -> str | None:
        return self._services.config.data_dir

    def _peer(self, peer: int) -> pb.Endpoint:
        plan = self._plan
        assert plan is not None
        if not 0 <= peer < len(plan.peers):
            raise InvalidArgumentError(f"{plan.name} was issued with {len(plan.peers)} peers, so it has no peer {peer}")
        return plan.peers[peer]

    def join(self) -> tuple[int, int, int]:
        assert self._plan is not None
        peers = self._plan.peers
        for index, peer in enumerate(peers):
            if peer.queue == self._queue.id and peer.session == self._services.session_id:
                self._joins += 1
                return index, len(peers), self._joins - 1
        raise InvalidArgumentError("this op works only when it is issued to several devices together")

    def send(self, peer: int, slot: int, value: Array) -> None:
        budget, to = self.budget, self._peer(peer)
        item = Item(to.queue, self.op_id, slot, value, None)
        if not self._services.send(self._queue.id, to, item) or not (nbytes := budget.ledger.lacks(value)):
            return
        self._sent = self._sent or Ledger()
        if self._sent.read()[1] + nbytes <= budget.limit // _SENDING_SHARE:
            self._sent.add(value)
            budget.hold(value)
            return
        began = time.perf_counter()
        try:
            budget.outflow.wait_until(lambda: item.value is None, self.check_cancelled)
        except Stopped:
            budget.hold(value)
            raise
        finally:
            self.waited += time.perf_counter() - began

    def aim(self, slot: int, into: Array) -> None:
        self._queue.aim(self.op_id, slot, into)

    def preview(self, peer: int, slot: int, nbytes: int | None) -> Any:
        source, began = self._peer(peer).task, time.perf_counter()
        if self.unsettled and not self._queue.arrives(self.op_id, slot, _PATIENCE):
            self.waited += _PATIENCE
            self._catch_up()
            began = time.perf_counter()
        try:
            value = self._queue.receive(self.op_id, slot, source, nbytes)
        finally:
            self.waited += time.perf_counter() - began
        return value if isinstance(value, Resource) else self._bring(value)

    def _bring(self, value: Any) -> Any:
        """A value waits where it was made. The op that takes it pays for the copy, and fails if that does."""
        if (place := place_of(value)) != self.budget.place and self._plan is not None and self._plan.op is RECEIVE:
            self.reserve(value.nbytes)  # Any other op has reserved room for its results.
        accept = functools.partial(self.backend.accept, value)
        with contextlib.suppress(DeviceFullError):
            return accept()
        return self.budget.at(place).retry(accept, self._services.session_id, self.check_cancelled)

    def _catch_up(self) -> None:
        running = self.op_id, self._plan, self._sent, self._joins, self._reserved
        self._reserved = 0
        self.settle_them()
        self.op_id, self._plan, self._sent, self._joins, self._reserved = running

    def receive(self, peer: int, slot: int) -> Any:
        return self.preview(peer, slot, None)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.budget.empty(shape, dtype)

    def reserve(self, nbytes: int) -> None:
        self.budget.reserve(nbytes, self._services.session_id, self.check_cancelled)
        self._reserved += nbytes

    def reserve_if_free(self, nbytes: int) -> bool:
        if free := self.budget.reserve_if_free(nbytes):
            self._reserved += nbytes
        return free

    def hold(self, value: Array) -> None:
        self.budget.hold(value)

    def running_code(self) -> AbstractContextManager[None]:
        if not self._services.config.allow_code:
            raise PermissionDeniedError("this worker does not run its clients' code; start it with --allow-code")
        return printing_to(self._services.printed)

    def check_cancelled(self) -> None:
        if self.op_id >= self._queue.limit:
            raise Stopped
