"""The state behind a context: its links, devices and executors."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from farside.core.device_spec import DeviceSpec
from farside.core.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from farside.core.traffic import TrafficMeter
from farside.core.waiting import Deadline, Signal
from farside.core.wire.codec import detached
from farside.runtime.devices import Device, RemoteDevice
from farside.runtime.incident import Cause
from farside.runtime.lane import Lane
from farside.runtime.link import Link
from farside.runtime.pipeline import Pipeline
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.runtime.connection import Connection
    from farside.runtime.remote_handle import RemoteHandle
    from farside.transport.channels import Dialer

Name: TypeAlias = tuple[str, int]  # a job and a task

_ADOPTION_TRIES = 32
_MAX_CAUSES = 1024
_TIDY_SECONDS = 1.0  # seldom enough that short-lived threads go on finding their signatures in place
_FAREWELL_SECONDS = 1.0  # how long workers get to confirm that a session is closed


@dataclass(frozen=True)
class Member:
    """A task as a cluster definition gives it."""

    job: str
    index: int
    address: str
    peer_address: str


class Cluster:
    def __init__(self, dialer: Dialer, *, keep_alive: float, asynchronous: bool, placement: str) -> None:
        self.asynchronous = asynchronous
        self.placement = placement
        self.default_device: Device | None = None
        self.soft_placement = False
        self.operation_timeout: float | None = None
        self.traffic = TrafficMeter()
        self.signal = Signal()  # a link went up or down
        # Each is given a lane and the entries that are leaving its log, under the executor's lock. For profiles.
        self.log_observers: tuple[Callable[[Lane, list[Any]], None], ...] = ()
        # Each is told of an "upload" or a "download" that has just ended, its tensor, and since when. For profiles.
        self.transfer_observers: tuple[Callable[[str, RemoteHandle, float], None], ...] = ()
        self.per_thread = threading.local()
        self.closed: str | None = None

        # These are replaced, never changed, so they are read without a lock.
        self.links: tuple[Link, ...] = ()
        self.devices: tuple[RemoteDevice, ...] = ()
        self.resolved: dict[Any, Device] = {}
        self.pipelines: tuple[Pipeline, ...] = ()

        self._dialer = dialer
        self._keep_alive = keep_alive
        self._lock = threading.RLock()  # for replacing the above
        self._probes = itertools.count()
        self._tidy_at = 0.0
        self._updating = threading.Lock()
        self._connections: dict[Link, Connection] = {}
        self._devices_by_name: dict[str, RemoteDevice] = {}
        self._causes: dict[Hashable, Cause] = {}

    def check_open(self) -> None:
        if self.closed is not None:
            raise FailedPreconditionError(self.closed)

    def deadline(self, timeout: float | None) -> Deadline:
        self.check_open()
        return Deadline.inherited(self.operation_timeout) if timeout is None else Deadline(timeout)

    def flush(self, but: Link | None = None) -> None:
        """Send at once every batch that is waiting for more ops."""
        for link in self.links:
            if not link.idle and link is not but:
                link.hurry()

    def take_pipeline(self, owner: object, asynchronous: bool) -> Pipeline:
        self.check_open()
        pipelines = self.pipelines
        for _ in range(min(len(pipelines), _ADOPTION_TRIES)):
            pipeline = pipelines[next(self._probes) % len(pipelines)]
            if pipeline.adopt(owner, asynchronous):
                return pipeline
        with self._lock:
            pipeline = Pipeline(self, len(self.pipelines))
            pipeline.adopt(owner, asynchronous)
            self.pipelines = (*self.pipelines, pipeline)
        return pipeline

    def tidy(self) -> None:
        """Called by the links' threads, a few times a second."""
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            for pipeline in self.pipelines:
                pipeline.reclaim()

    def cause_of(self, failure: pb.Failure, call_site: str | None = None) -> Cause:
        """The one `Cause` for a failure, by whichever route news of it comes."""
        key = (failure.executor, failure.op_id, failure.device, failure.kind)
        cause = self._causes.get(key)
        if cause is None:
            cause = self._causes.setdefault(key, Cause(detached(failure), call_site or self._call_site(failure)))
            for old in list(self._causes)[:-_MAX_CAUSES]:
                self._causes.pop(old, None)
        return cause

    def _call_site(self, failure: pb.Failure) -> str | None:
        device = self._devices_by_name.get(failure.device)
        if device is None or failure.executor >= len(self.pipelines):
            return None
        lane = self.pipelines[failure.executor].lanes.get(device)
        entry = lane.first_after(failure.op_id - 1) if lane else None
        return entry[1].call_site if entry and entry[0] == failure.op_id else None

    # ---- News from the links ----

    def on_devices_changed(self, link: Link) -> None:
        with self._lock:
            if link in self.links:
                self._set_links(self.links)

    def on_link_down(self, link: Link, reason: str) -> None:
        if link in self.links:
            for pipeline in self.pipelines:
                pipeline.on_link_down(link, reason)

    def revoke_permits(self) -> None:
        for pipeline in self.pipelines:
            pipeline.revoke()

    def forward(self, undelivered: pb.Undelivered) -> None:
        for link in self.links:
            session = link.session
            if session.id == undelivered.to.session:
                session.controls.append(pb.Control(delivery=undelivered.delivery))
                link.hurry()

    # ---- Membership ----

    def update(self, members: Iterable[Member], timeout: float | None) -> None:
        """Make these the tasks. Nothing changes until every new address has answered."""
        deadline = Deadline(timeout)
        wanted = {(member.job, member.index): member for member in members}
        self.check_open()
        with self._updating:
            present = {(link.job, link.index): link for link in self.links}
            try:
                dialled = self._dial_new(wanted, present)
                self._await(list(dialled.values()), deadline)
                links = {name: dialled.get(name) or present[name] for name in sorted(wanted)}
                _check_distinct(links.values())
                self.check_open()
                self._commit(present, links, wanted, deadline)
            finally:
                self._drop_unused()

    def _dial_new(self, wanted: dict[Name, Member], present: dict[Name, Link]) -> dict[Name, Link]:
        dialled: dict[Name, Link] = {}
        for name, member in wanted.items():
            if name not in present or present[name].address != member.address:
                dialled[name] = self._make_link(member)
                self._connections[dialled[name]].start()
        return dialled

    def _drop_unused(self) -> None:
        self._disconnect([link for link in self._connections if link not in self.links], "was not needed")

    def _commit(
        self, present: dict[Name, Link], links: dict[Name, Link], wanted: dict[Name, Member], deadline: Deadline
    ) -> None:
        moved = []
        for name, link in links.items():
            old = present.get(name, link)
            if old is not link and old.welcome.incarnation == link.welcome.incarnation:
                links[name] = old  # the same process under another address, so its tensors stay
                old.address = link.address
                self._connections[old].redial()
                moved.append(old)
            links[name].peer_address = wanted[name].peer_address
        for name, old in present.items():
            if links.get(name) is not old:
                fate = f"was removed and replaced by {wanted[name].address}" if name in wanted else "was removed"
                old.retire(old.describe(f"{fate} in an update of the cluster"))
        self._set_links(tuple(links.values()))
        with contextlib.suppress(DeadlineExceededError):  # one that was down has only to rejoin
            self.signal.wait_until(lambda: not any(link.down for link in moved), deadline, "workers")

    def _make_link(self, member: Member) -> Link:
        from farside.runtime.bulk_client import BulkClient  # these import gRPC
        from farside.runtime.connection import Connection

        link = Link(self, member.job, member.index, member.address)
        link.bulk = BulkClient(link, self._dialer)
        self._connections[link] = Connection(link, self._dialer, self._keep_alive)
        return link

    def _await(self, links: list[Link], deadline: Deadline) -> None:
        def decided() -> bool:
            return bool(self.closed) or any(link.refusal for link in links) or all(not link.down for link in links)

        try:
            self.signal.wait_until(decided, deadline, "workers")
        except DeadlineExceededError:
            missing = [link.describe(f"({self._connections[link].last_fault})") for link in links if link.down]
            raise WorkersMissingError(
                f"no answer within {deadline.timeout:g} s from {'; '.join(missing)}. "
                "Check that each is running and that its address is right, or raise timeout="
            ) from None
        for link in links:
            if refusal := link.refusal:
                raise type(refusal)(refusal.message)

    def _set_links(self, links: tuple[Link, ...]) -> None:
        with self._lock:
            devices = []
            for link in links:
                for index, offer in enumerate(link.welcome.devices):
                    name = f"{link.task}/device:{offer.kind}:{offer.index}"
                    device = self._devices_by_name.setdefault(name, RemoteDevice(name, self, link, index))
                    device.link, device.index = link, index
                    devices.append(device)
            self.links = links
            self.devices = tuple(devices)
            self.resolved = {}

    def find_link(self, task: Device | DeviceSpec | str) -> Link:
        self.check_open()
        spec = task.spec if isinstance(task, Device) else task if isinstance(task, DeviceSpec) else None
        spec = spec or DeviceSpec.parse(str(task))
        for device in self.devices:
            if spec.matches(device.spec):
                return device.link
        tasks = ", ".join(link.task for link in self.links)
        raise InvalidArgumentError(f"no task matches {str(task)!r}; the tasks are {tasks}")

    # ---- Ending ----

    def _disconnect(self, links: list[Link], why: str) -> None:
        for link in links:
            link.retire(link.describe(why))
        until = time.monotonic() + _FAREWELL_SECONDS
        for link in links:
            if connection := self._connections.pop(link, None):
                connection.close(until)

    def close(self) -> None:
        self.closed = "this context is closed, and its tensors are gone; call farside.connect() for a new one"
        self.signal.notify()
        self._disconnect(list(self._connections), "was disconnected, because the context was closed")

    def disown(self, reason: str) -> None:
        """In the child of a fork, where the threads are gone and any lock may be held for good."""
        self.closed = reason
        for link in self.links:
            link.down = link.session.lost = self.closed
        for pipeline in self.pipelines:
            for lane in pipeline.lanes.values():
                lane.revoke()


class WorkersMissingError(UnavailableError, DeadlineExceededError):
    """Workers did not answer in time. It is both things that a caller may reasonably catch."""


def _check_distinct(links: Iterable[Link]) -> None:
    seen: dict[bytes, Link] = {}
    for link in links:
        other = seen.setdefault(link.welcome.incarnation, link)
        if other is not link:
            raise InvalidArgumentError(
                f"{other.task} at {other.address} and {link.task} at {link.address} are one worker; "
                "give each task a worker of its own"
            )
