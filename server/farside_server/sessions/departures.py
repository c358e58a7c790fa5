"""Tensors that leave a queue, for another of the same session or for another worker."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from farside.core.addresses import split_address
from farside.core.errors import InvalidArgumentError, ResourceExhaustedError
from farside.core.wire.codec import encode_failure
from farside.ops.environment import Resource
from farside_protos import worker_pb2 as pb
from farside_server.execution.inbox import Arrival
from farside_server.execution.memory import MemoryBudget
from farside_server.execution.outflow import Item
from farside_server.sessions.peers import PeerSender
from farside_server.sessions.runners import Runners

MAX_PEERS = 4096
IMMOVABLE = encode_failure(InvalidArgumentError("a variable cannot leave its device; read its value first"))


class Departures:
    def __init__(
        self, session_id: bytes, runners: Runners, budget: MemoryBudget, new_sender: Callable[[pb.Endpoint], PeerSender]
    ) -> None:
        self._session_id = session_id
        self._runners = runners
        self._budget = budget
        self._to_host = functools.partial(budget.to_host, session=session_id)
        self._new_sender = new_sender
        self._senders: dict[tuple[str, bytes], PeerSender] = {}  # by address and session
        self._lock = threading.Lock()  # for changing them

    @property
    def busy(self) -> bool:
        return any(sender.busy for sender in list(self._senders.values()))

    def paths(self) -> dict[str, tuple[str, str]]:
        """For each task that has been sent to, the name of the transport and why it is not a faster one."""
        return {sender.task: sender.route.path() for sender in list(self._senders.values())}

    def send(self, source: int, to: pb.Endpoint, item: Item) -> bool:
        """Start an item on its way from the queue `source`. Says whether it has yet to be delivered."""
        near = self._runners.get(to.queue) if to.session == self._session_id else None
        if isinstance(item.value, Resource) and (
            near is None or near.queue.device_name != self._runners.queue(source).device_name
        ):
            item.value, item.failure = None, IMMOVABLE
        if near is not None:
            if item.value is not None:
                self._budget.hold(item.value)
            near.queue.deliver(item.op_id, item.slot, Arrival(item.value, item.failure))
        elif sender := self._senders.get((to.address, to.session)) or self._add_sender(to):
            item.to_host = self._to_host
            sender.add(item)
            return True
        return False

    def _add_sender(self, to: pb.Endpoint) -> PeerSender | None:
        key = (to.address, to.session)
        split_address(to.address)
        with self._lock:
            if key in self._senders or self._runners.closed:
                return self._senders.get(key)
            # An idle sender to an earlier session at that address, or to that task elsewhere, is of no more use.
            stale = [old for old, sender in self._senders.items() if sender.serves(to) and not sender.busy]
            if len(self._senders) - len(stale) >= MAX_PEERS:
                raise ResourceExhaustedError(f"a client may have a worker send to {MAX_PEERS} others")
            dropped = [self._senders.pop(old) for old in stale]
            new = self._senders[key] = self._new_sender(to)
        for sender in dropped:
            sender.close()
        return new

    def close(self) -> list[threading.Thread | None]:
        """Once the runners are closed."""
        with self._lock:
            senders = list(self._senders.values())
        return [thread for sender in senders for thread in sender.close()]
