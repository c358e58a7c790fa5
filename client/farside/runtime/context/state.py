"""The state behind a `Context`, and the contexts that are open in this process."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, cast

from farside.core.device_spec import DeviceSpec
from farside.core.errors import FailedPreconditionError, InvalidArgumentError
from farside.core.waiting import Deadline
from farside.runtime.context.membership import Membership
from farside.runtime.devices import OPEN, Device, DeviceLike, DeviceSet, current_devices
from farside.runtime.execution.holdings import Holding, holdings, known_sites
from farside.runtime.execution.pool import ExecutorPool
from farside.runtime.handles import Handle
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.roster import Roster
from farside.runtime.workers.worker import RemoteWorker, ask_all
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from farside.transport.grpc.channels import Dialer

_CLOSED = "this context is closed, and its tensors are gone; call farside.connect() for a new one"
_FORKED = (
    "this process was forked from one with an open context, and gRPC does not survive a fork; "
    "start child processes with multiprocessing's 'spawn' method, and connect in each"
)
_forked_while_open = False


class ContextState(DeviceSet):
    """The only kind of `DeviceSet`. The folders below this one know a context as no more than that."""

    devices: tuple[RemoteDevice, ...]

    def __init__(self, dialer: Dialer, *, keep_alive: float, asynchronous: bool, placement: str) -> None:
        super().__init__(placement)
        self.asynchronous = asynchronous
        self.per_thread = threading.local()  # has each thread's default `executor`
        self.functions: dict[bytes, Handle] = {}  # the latest that were sent, by their pickles
        self.dialer = dialer
        self.on_close: list[Callable[[], None]] = []  # each closes something that must not outlive the context
        self.roster = Roster()
        self.executors = ExecutorPool(self.lifetime, self.roster)
        self.membership = Membership(self, self.roster, self.executors, dialer, keep_alive)

    def find_worker(self, task: DeviceLike) -> RemoteWorker:
        self.lifetime.check_open()
        spec = task.spec if isinstance(task, Device) else task if isinstance(task, DeviceSpec) else None
        spec = spec or DeviceSpec.parse(str(task))
        for device in self.devices:
            if spec.matches(device.spec):
                return device.worker
        tasks = ", ".join(worker.task for worker in self.roster.workers)
        raise InvalidArgumentError(f"no task matches {str(task)!r}; the tasks are {tasks}")

    def settle(self, deadline: Deadline) -> None:
        """Wait for the ops that every executor has issued so far."""
        for executor in self.executors.all:
            executor.settle(deadline)

    def holdings(self, workers: Sequence[RemoteWorker], deadline: Deadline) -> list[list[Holding]]:
        """What holds the memory of each of some workers."""
        for worker in workers:
            worker.require_keeping("say what holds its memory")
        epochs = self.executors.epochs()
        sites = known_sites(epochs)
        replies = ask_all(workers, pb.Query.CENSUS, deadline)
        return [holdings(worker, x.payload, epochs, sites) for worker, x in zip(workers, replies, strict=True)]

    def close(self) -> None:
        self.lifetime.closed = _CLOSED
        self.functions.clear()
        try:
            for close in self.on_close[:]:
                close()
        finally:
            self.membership.close()

    def disown(self) -> None:
        """In the child of a fork, where the threads are gone and any lock may be held for good."""
        self.lifetime.closed = _FORKED
        for worker in self.roster.workers:
            worker.disown(_FORKED)
        for executor in self.executors.all:
            for epoch in executor.epochs.values():
                epoch.close_fast_path()


current_context = cast("Callable[[], ContextState | None]", current_devices)


def context_of(device: RemoteDevice) -> ContextState:
    return device.context  # type: ignore[return-value]


def open_contexts() -> list[ContextState]:
    return cast("list[ContextState]", OPEN[:])


def check_not_forked() -> None:
    if _forked_while_open:
        raise FailedPreconditionError(_FORKED)


def _after_fork() -> None:
    global _forked_while_open
    for context in open_contexts():
        _forked_while_open = True
        context.disown()
    OPEN.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
