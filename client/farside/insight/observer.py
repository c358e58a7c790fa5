"""What `farside status` and a dashboard learn of one task, and the observer that asks it."""

from __future__ import annotations

import dataclasses
import enum
import threading
import time
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError
from farside.core.waiting import Deadline
from farside.core.wire import protocol
from farside.transport.faults import Broken
from farside.transport.grpc.channels import Dialer
from farside.transport.grpc.probe import Probe, probe, probe_seconds
from farside.transport.survey import survey
from farside_protos import insight_pb2 as pb

_SURVEY_SECONDS = 30.0  # between tries of the data port, each of which takes seconds behind a firewall


class State(enum.StrEnum):
    UP = "up"
    BUSY = "busy"  # it answers pings, so a kernel is holding its GIL
    DRAINING = "draining"
    REFUSED = "refused"  # it runs, but would not take a client with this cluster, these credentials and this release
    DOWN = "down"


@dataclass(frozen=True)
class Connection:
    """A task's path to one of its clients, or to another task."""

    to: str
    path: str
    reason: str | None


@dataclass(frozen=True)
class Report:
    """One task's row. Its fields are the keys of `--json`, and are None where they are not known."""

    task: str
    address: str
    state: State
    reason: str | None = None
    version: str | None = None
    devices: list[str] | None = None
    clients: int | None = None
    live_tensors: int | None = None
    live_bytes: int | None = None
    memory_limit: int | None = None
    queue_depth: int | None = None
    ops_executed: int | None = None
    bytes_sent: int | None = None
    bytes_received: int | None = None
    ops_per_second: float | None = None
    bytes_per_second: float | None = None
    path: str | None = None  # that a client here would take
    path_reason: str | None = None  # why it is not a faster one
    connections: list[Connection] | None = None

    @property
    def serving(self) -> bool:
        return self.state in (State.UP, State.BUSY)


class Observer:
    """Keeps `report` up to date for one task. `looked` is set once the first question has had its answer, or none."""

    def __init__(self, job: str, index: int, address: str, dialer: Dialer) -> None:
        self._job, self._index, self._address, self._dialer = job, index, address, dialer
        self.description: pb.Description | None = None  # its latest answer, unless it has been down since
        self._path, self._survey_at = ("", ""), 0.0
        self.report = self._bare(State.DOWN, "no answer")
        self.looked = threading.Event()

    def run(self, interval: float | None) -> None:
        while True:
            began = time.monotonic()
            try:
                self.report = self.look()
            finally:
                self.looked.set()
            if interval is None:
                return
            time.sleep(max(0.0, began + interval - time.monotonic()))

    def _bare(self, state: State, reason: str | None) -> Report:
        return Report(f"/job:{self._job}/task:{self._index}", self._address, state, reason)

    def _ask(self) -> bytes | None:
        return probe(self._dialer, self._address)

    def _survey(self, deadline: Deadline) -> tuple[str, str]:
        return survey(self._dialer, self._address, deadline)

    def look(self) -> Report:
        deadline = Deadline(probe_seconds(self._dialer))  # the survey has what the probe leaves of that
        try:
            if (data := self._ask()) is None:
                return self._bare(State.BUSY, "it is alive, but too busy to answer")
            now = pb.Description.FromString(data)
        except Broken as broken:
            self.description, self._survey_at = None, 0.0
            return self._bare(State.DOWN, broken.reason)
        except FarsideError as error:
            return self._bare(State.REFUSED, error.message.replace("as token= or", "with --token-file or"))
        except DecodeError:
            return self._bare(State.REFUSED, "its answer is malformed; check the address")
        before, self.description = self.description, now
        ops_per_second, bytes_per_second = _rates(before, now)
        if time.monotonic() >= self._survey_at:
            self._path = self._survey(deadline)
            self._survey_at = time.monotonic() + _SURVEY_SECONDS * bool(self._path[0])
        return dataclasses.replace(
            self._bare(*self._judge(now)),
            version=now.version,
            devices=[f"{device.kind}:{device.index}" for device in now.devices],
            clients=now.status.clients,
            live_tensors=now.status.live_tensors,
            live_bytes=now.status.live_bytes,
            memory_limit=now.status.memory_limit,
            queue_depth=now.queue_depth,
            ops_executed=now.status.ops_executed,
            bytes_sent=now.bytes_sent,
            bytes_received=now.bytes_received,
            ops_per_second=ops_per_second,
            bytes_per_second=bytes_per_second,
            path=self._path[0] or None,
            path_reason=self._path[1] or None,
            connections=[Connection(path.other, path.name, path.reason or None) for path in now.paths],
        )

    def _judge(self, now: pb.Description) -> tuple[State, str | None]:
        if now.protocol != protocol.VERSION:
            return State.REFUSED, f"it speaks protocol version {now.protocol}, and this release {protocol.VERSION}"
        if now.job and (now.job, now.task) != (self._job, self._index):
            return (
                State.REFUSED,
                f"it was started as /job:{now.job}/task:{now.task}; give the cluster that it was given",
            )
        return (State.DRAINING, "it is shutting down") if now.draining else (State.UP, None)


class LightObserver(Observer):
    """For a process that has other work to do. It keeps one connection until `close`, and tries no paths."""

    def __init__(self, job: str, index: int, address: str, dialer: Dialer) -> None:
        super().__init__(job, index, address, dialer)
        self._lock = threading.Lock()  # guards the next two
        self._probe: Probe | None = None
        self._closed = False

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._hang_up()

    def _hang_up(self) -> None:
        with self._lock:
            connection, self._probe = self._probe, None
        if connection is not None:
            connection.close()

    def _ask(self) -> bytes | None:
        with self._lock:
            if self._closed:
                return None
            connection = self._probe = self._probe or Probe(self._dialer, self._address)
        try:
            return connection.ask()
        except Broken:
            self._hang_up()  # or gRPC would wait ever longer before it dialled again
            raise

    def _survey(self, deadline: Deadline) -> tuple[str, str]:
        return "", ""


def _rates(before: pb.Description | None, now: pb.Description) -> tuple[float | None, float | None]:
    """Ops and bytes a second, by the worker's own clock. There are none at first, or across a restart."""
    if before is None:
        return None, None
    seconds = now.clock - before.clock
    ops = now.status.ops_executed - before.status.ops_executed
    nbytes = now.bytes_sent + now.bytes_received - before.bytes_sent - before.bytes_received
    return (ops / seconds, nbytes / seconds) if seconds > 0 and ops >= 0 and nbytes >= 0 else (None, None)
