"""A session's queues, each with its runner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence

from farside.core.errors import InvalidArgumentError, ResourceExhaustedError
from farside.core.wire import protocol
from farside_protos import worker_pb2 as pb
from farside_server.backends.devices import Device
from farside_server.execution.queue import Queue
from farside_server.execution.runner import Runner
from farside_server.execution.services import Services

_FEW = 2  # cheaper to go on looking at than to drop and add again


class Runners:
    def __init__(
        self, task: str, devices: Sequence[Device], services: Services, take_census: Callable[[], bytes]
    ) -> None:
        # Those that have work or news, so that idle ones cost nothing. Replaced, never changed, by the reader.
        self.active: tuple[Runner, ...] = ()
        self.closed = False
        self._task = task
        self._devices = devices
        self._services = services
        self._take_census = take_census
        self._by_queue: dict[int, Runner] = {}
        self._lock = threading.Lock()  # for adding one, and for closing

    def __iter__(self) -> Iterator[Runner]:
        return iter(list(self._by_queue.values()))

    def __len__(self) -> int:
        return len(self._by_queue)

    @property
    def busy(self) -> bool:
        return any(runner.busy for runner in self.active)

    def get(self, queue_id: int) -> Runner:
        """A queue comes into being when it is first named."""
        if runner := self._by_queue.get(queue_id):
            return runner
        executor, index = protocol.split_queue_id(queue_id)
        if index >= len(self._devices) or executor >> 32:
            raise InvalidArgumentError(f"queue {queue_id:#x} names a device or an executor that cannot exist")
        with self._lock:
            if queue_id not in self._by_queue:
                if self.closed:
                    raise InvalidArgumentError("the session has ended")
                if len(self._by_queue) >= protocol.MAX_QUEUES:
                    raise ResourceExhaustedError(f"a client may have {protocol.MAX_QUEUES} queues on a worker")
                device = self._devices[index]
                queue = Queue(queue_id, f"{self._task}/device:{device.kind}:{device.index}")
                queue.take_census = self._take_census
                self._by_queue[queue_id] = Runner(self._services, queue, device)
            return self._by_queue[queue_id]

    def queue(self, queue_id: int) -> Queue:
        return self.get(queue_id).queue

    def submit(self, segments: Sequence[pb.Segment], has_news: Callable[[Queue], bool]) -> None:
        if len(self.active) > _FEW:
            self.active = tuple([runner for runner in self.active if runner.busy or has_news(runner.queue)])
        for segment in segments:
            runner = self.get(segment.queue)
            if runner not in self.active:
                self.active += (runner,)
            runner.submit(segment)

    def close(self) -> list[threading.Thread | None]:
        with self._lock:
            self.closed = True
        for runner in self:
            runner.queue.close()
        return [runner.thread.close() for runner in self]
