"""Which workers a context has: dialling them, replacing them and passing on their news."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from farside.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from farside.core.traffic import TrafficMeter
from farside.core.waiting import Deadline, Signal
from farside.runtime.devices import DeviceSet
from farside.runtime.execution.pool import ExecutorPool
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.roster import Roster
from farside.runtime.workers.sender import Sender
from farside.runtime.workers.status import State
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:  # these import gRPC, which a program that never connects should not pay for
    from farside.runtime.workers.connection import Connection
    from farside.transport.grpc.channels import Dialer

Name: TypeAlias = tuple[str, int]  # a job and a task

_FAREWELL_SECONDS = 1.0  # how long workers get to confirm that a session is closed
_ROSTERS: weakref.WeakSet[Roster] = weakref.WeakSet()


@dataclass(frozen=True)
class Member:
    """A task as a cluster definition gives it."""

    job: str
    index: int
    address: str
    peer_address: str


class Membership:
    """Fills a roster and a device set. It is the `Listener` of each worker."""

    def __init__(
        self, devices: DeviceSet, roster: Roster, executors: ExecutorPool, dialer: Dialer, keep_alive: float
    ) -> None:
        self.traffic = TrafficMeter()
        self._devices = devices
        self._lifetime = devices.lifetime
        self._roster = roster
        _ROSTERS.add(roster)
        self._executors = executors
        self._dialer = dialer
        self._keep_alive = keep_alive
        self._signal = Signal()  # a worker's status has changed
        self._lock = threading.RLock()  # for replacing the workers and their devices
        self._turn = threading.Lock()  # held for the whole of an update
        self._connections: dict[RemoteWorker, Connection] = {}
        self._devices_by_name: dict[str, RemoteDevice] = {}

    # ---- News from the workers ----

    def on_new_session(self, worker: RemoteWorker) -> None:
        with self._lock:
            if worker in self._roster.workers:
                self._publish(self._roster.workers)

    def on_status(self, worker: RemoteWorker) -> None:
        if worker.status.state is State.DRAINING:
            for executor in self._executors.all:
                executor.close_fast_paths()
        self._signal.notify()

    def on_outage(self, worker: RemoteWorker, reason: str) -> None:
        for executor in self._executors.all:
            executor.on_worker_lost(worker, reason)

    def on_undelivered(self, undelivered: pb.Undelivered) -> None:
        for roster in list(_ROSTERS):  # The receiver may be of another context.
            roster.forward(undelivered)

    # ---- Updating ----

    def update(self, members: Iterable[Member], timeout: float | None) -> None:
        """Make these the tasks. Nothing changes until every new address has answered."""
        deadline = Deadline(timeout)
        wanted = {(member.job, member.index): member for member in members}
        self._lifetime.check_open()
        with self._turn:
            present = {(worker.job, worker.index): worker for worker in self._roster.workers}
            try:
                dialled = self._dial_new(wanted, present)
                self._await(list(dialled.values()), deadline)
                workers = {name: dialled.get(name) or present[name] for name in sorted(wanted)}
                _check_distinct(workers.values())
                self._lifetime.check_open()
                self._commit(present, workers, wanted, deadline)
            finally:
                self._drop_unused()

    def _dial_new(self, wanted: dict[Name, Member], present: dict[Name, RemoteWorker]) -> dict[Name, RemoteWorker]:
        return {
            name: self._dial(member)
            for name, member in wanted.items()
            if name not in present or present[name].address != member.address
        }

    def _drop_unused(self) -> None:
        self._disconnect(
            [worker for worker in self._connections if worker not in self._roster.workers], "was not needed"
        )

    def _commit(
        self,
        present: dict[Name, RemoteWorker],
        workers: dict[Name, RemoteWorker],
        wanted: dict[Name, Member],
        deadline: Deadline,
    ) -> None:
        moved = []
        for name, worker in workers.items():
            old = present.get(name, worker)
            if old is not worker and old.welcome.incarnation == worker.welcome.incarnation:
                workers[name] = old  # the same process under another address, so its tensors stay
                old.address = worker.address
                self._connections[old].redial()
                moved.append(old)
            workers[name].peer_address = wanted[name].peer_address
        for name, old in present.items():
            if workers.get(name) is not old:
                fate = f"was removed and replaced by {wanted[name].address}" if name in wanted else "was removed"
                old.retire(old.describe(f"{fate} in an update of the cluster"))
        self._publish(tuple(workers.values()))
        with contextlib.suppress(DeadlineExceededError):  # one that was down has only to rejoin
            self._signal.wait_until(lambda: not any(worker.status.outage for worker in moved), deadline, "workers")

    def _dial(self, member: Member) -> RemoteWorker:
        from farside.runtime.workers.connection import Connection
        from farside.runtime.workers.transfers import Transfers

        transfers = Transfers(self._dialer, self.traffic)
        worker = RemoteWorker(member.job, member.index, member.address, self._lifetime, transfers, self)
        new_sender = functools.partial(Sender, worker, self._roster.being_fed, self._executors.tidy)
        self._connections[worker] = Connection(worker, self._dialer, self.traffic, self._keep_alive, new_sender)
        self._connections[worker].start()
        return worker

    def _await(self, workers: list[RemoteWorker], deadline: Deadline) -> None:
        refusals = []

        def decided() -> bool:
            statuses = [worker.status for worker in workers]
            refusals.extend([status.refusal for status in statuses if status.refusal])
            return bool(self._lifetime.closed or refusals) or not any(status.outage for status in statuses)

        try:
            self._signal.wait_until(decided, deadline, "workers")
        except DeadlineExceededError:
            silent = [worker for worker in workers if worker.status.outage]
            missing = [worker.describe(f"({self._connections[worker].liveness.last_fault})") for worker in silent]
            raise WorkersMissingError(
                f"no answer within {deadline.timeout:g} s from {'; '.join(missing)}. "
                "Check that each is running and that its address is right, or raise timeout="
            ) from None
        if refusals:
            raise type(refusals[0])(refusals[0].message)

    def _publish(self, workers: tuple[RemoteWorker, ...]) -> None:
        with self._lock:
            self._roster.workers = workers  # before an op can be issued to a new one; see `on_worker_lost`
            devices = []
            for worker in workers:
                for index, offer in enumerate(worker.welcome.devices):
                    name = f"{worker.task}/device:{offer.kind}:{offer.index}"
                    device = self._devices_by_name.setdefault(name, RemoteDevice(name, self._devices, worker, index))
                    device.worker, device.index = worker, index
                    devices.append(device)
            self._devices.replace_devices(tuple(devices))

    # ---- Ending ----

    def _disconnect(self, workers: list[RemoteWorker], why: str) -> None:
        for worker in workers:
            worker.retire(worker.describe(why))
        until = time.monotonic() + _FAREWELL_SECONDS
        for worker in workers:
            if connection := self._connections.pop(worker, None):
                connection.close(until)

    def close(self) -> None:
        """Once the lifetime is over."""
        self._signal.notify()
        self._disconnect(list(self._connections), "was disconnected, because the context was closed")


class WorkersMissingError(UnavailableError, DeadlineExceededError):
    """Workers did not answer in time. It is both things that a caller may reasonably catch."""


def _check_distinct(workers: Iterable[RemoteWorker]) -> None:
    seen: dict[bytes, RemoteWorker] = {}
    for worker in workers:
        other = seen.setdefault(worker.welcome.incarnation, worker)
        if other is not worker:
            raise InvalidArgumentError(
                f"{other.task} at {other.address} and {worker.task} at {worker.address} are one worker; "
                "give each task a worker of its own"
            )
