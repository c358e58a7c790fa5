"""`connect`, and the context that it gives."""

from __future__ import annotations

import atexit
import contextlib
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from farside.core.config.server_def import ServerDef, as_server_def
from farside.core.device_spec import DeviceSpec
from farside.core.errors import DeadlineExceededError, FarsideError, InvalidArgumentError, UnavailableError
from farside.core.traffic import Traffic
from farside.core.waiting import Deadline, Promise, check_seconds
from farside.runtime import context_display, registry, scopes
from farside.runtime.cluster import Cluster, Member
from farside.runtime.devices import LOCAL, Device, DeviceLike, as_spec, resolve_device
from farside.runtime.executor import pipeline_for
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.runtime.insight_queries import Metrics
    from farside.transport.credentials import TLS

_EXIT_SECONDS = 1.0  # how long a process that is ending waits for ops whose results nobody can read any more
_ABANDONED = "farside: left with ops unfinished, so an error in them goes unseen; to wait for them, call close()"


class Watcher(Protocol):
    """A profile, which follows the contexts that come and go while it records."""

    def _on_change(self, cluster: Cluster) -> None:
        """A context has opened, or its tasks have changed."""

    def _on_closing(self, cluster: Cluster) -> None:
        """Its workers are about to forget this client."""


WATCHERS: list[Watcher] = []


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's totals over all its clients."""

    live_tensors: int
    live_bytes: int
    ops_executed: int
    memory_limit: int
    clients: int
    peer_bytes_sent: int


def _members(cluster: Any, server_def: ServerDef) -> list[Member]:
    # A launcher that tunnels says here where the workers find each other.
    among_peers = getattr(cluster, "peer_addresses", None) or server_def.cluster
    filters = [DeviceSpec(job=spec.job, task=spec.task) for spec in server_def.device_filters]
    members = [
        Member(job, index, address, among_peers[job][index])
        for job, tasks in server_def.cluster.items()
        for index, address in tasks.items()
        if not filters or any(spec.matches(DeviceSpec(job=job, task=index)) for spec in filters)
    ]
    if not members:
        raise InvalidArgumentError("the cluster has no task, or none that its device filters let this client see")
    return members


class Context:
    """A client's connection to a cluster. Made by `connect`; as a context manager, it closes on leaving."""

    def __init__(self, cluster: Cluster, heartbeat_timeout: float) -> None:
        self._cluster = cluster
        self._heartbeat_timeout = heartbeat_timeout

    @property
    def placement(self) -> str:
        """The placement policy in force here: the enclosing scope's, or else the one given to `connect`."""
        return scopes.SCOPE.get().policy or self._cluster.placement

    def devices(self, kind: str | None = None) -> list[Device]:
        """The workers' devices, ordered by job and task, and only those of a kind such as "CPU" if one is given."""
        self._cluster.check_open()
        return [device for device in self._cluster.devices if kind is None or device.spec.device_type == kind.upper()]

    def update(self, cluster: Any, timeout: float | None = 30) -> None:
        """Add, remove or re-address tasks. Others keep their tensors and work. If this raises, nothing changed."""
        self._cluster.update(_members(cluster, as_server_def(cluster)), timeout)
        for watcher in WATCHERS[:]:
            watcher._on_change(self._cluster)

    def check_alive(self, task: DeviceLike, timeout: float | None = None) -> bool:
        """Whether a task answers. With no timeout this waits for the verdict on a silent one."""
        link = self._cluster.find_link(task)
        try:
            link.query(pb.Query.PING, Deadline(2 * self._heartbeat_timeout if timeout is None else timeout))
        except UnavailableError:
            return False
        except DeadlineExceededError:
            return timeout is None and link.down is None  # it answers pings, so a kernel is holding its GIL
        return True

    def worker_status(self, task: DeviceLike, timeout: float | None = None) -> WorkerStatus:
        status = self._cluster.find_link(task).query(pb.Query.STATUS, self._cluster.deadline(timeout)).status
        return WorkerStatus(**{name: getattr(status, name) for name in WorkerStatus.__annotations__})

    def metrics(self, task: DeviceLike, timeout: float | None = None) -> Metrics:
        """A dict of a task's metrics, with keys such as `farside_ops_total{op="add"}`. Its `str` is Prometheus's text.

        The client's own task, "/job:localhost", has the metrics that `farside.monitoring` made in this process.
        """
        from farside.runtime.insight_queries import own_metrics, worker_metrics

        deadline = self._cluster.deadline(timeout)
        try:
            link = self._cluster.find_link(task)
        except InvalidArgumentError:
            if as_spec(str(task)).matches(LOCAL.spec):
                return own_metrics()
            raise
        return worker_metrics(link, deadline)

    def traffic(self) -> Traffic:
        """What this client has sent and received since it connected."""
        return self._cluster.traffic.read()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for every executor. Raises the current one's error, or else one that nobody has seen."""
        cluster = self._cluster
        deadline = cluster.deadline(timeout)
        self._settle(deadline)
        pipeline_for(cluster, scopes.SCOPE.get()).wait(deadline)
        for pipeline in cluster.pipelines:
            if incident := pipeline.unseen():
                raise incident.error(unseen=True)

    def close(self, timeout: float | None = None) -> None:
        """Wait for issued work, free everything on the workers, and raise an error that nobody has seen.

        The context is closed even if this raises. Closing again does nothing.
        """
        if self._cluster.closed is not None:
            return
        deadline = self._cluster.deadline(timeout)
        try:
            self._settle(deadline)
        except BaseException:
            _print(self._end())
            raise
        if errors := self._end():
            for other in errors[1:]:
                errors[0].add_note(f"Also unseen, on another executor: {type(other).__name__}: {other}")
            raise errors[0]

    def __enter__(self) -> Self:
        self._cluster.check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon(patient=issubclass(kind, Exception | SystemExit))

    def __repr__(self) -> str:
        return context_display.as_text(self._cluster)

    def _repr_html_(self) -> str:
        return context_display.as_html(self._cluster)

    def _settle(self, deadline: Deadline) -> None:
        for pipeline in self._cluster.pipelines:
            pipeline.settle(deadline)

    def _end(self) -> list[FarsideError]:
        """Disconnect, and give the errors that nobody has seen."""
        cluster = self._cluster
        errors = [incident.error(unseen=True) for pipeline in cluster.pipelines if (incident := pipeline.unseen())]
        with contextlib.suppress(ValueError):
            registry.OPEN.remove(cluster)
        atexit.unregister(self._abandon)
        try:
            for watcher in WATCHERS[:]:
                watcher._on_closing(cluster)
        finally:
            cluster.close()
        return errors

    def _abandon(self, patient: bool = True) -> None:
        """Close without raising, when the process or a `with` block is ending for a reason of its own."""
        cluster = self._cluster
        if cluster.closed is not None:
            return
        try:
            if patient:
                # An update of a variable may matter to other clients, so it gets as long as it needs.
                writing = any(lane.writes for pipeline in cluster.pipelines for lane in pipeline.lanes.values())
                self._settle(Deadline(None if writing else _EXIT_SECONDS))
        except DeadlineExceededError:
            print(_ABANDONED, file=sys.stderr)
        except FarsideError:
            pass  # it was closed meanwhile
        finally:
            _print(self._end())


def _print(errors: list[FarsideError]) -> None:
    for error in errors:
        print(f"farside: an op failed and nothing saw its error: {type(error).__name__}: {error}", file=sys.stderr)


def connect(
    cluster: Any = None,
    *,
    device: DeviceLike | None = None,
    timeout: float | None = 30,
    token: str | None = None,
    tls: TLS | None = None,
    asynchronous: bool = True,
    placement: str = "silent",
    keep_alive: float = 600,
    heartbeat_timeout: float = 15,
) -> Context:
    """Connect to every worker of a cluster, and make the new context the current one until it is closed.

    Args:
        cluster: A ServerDef, a launched cluster, a `{job: addresses}` dict, one "host:port" or a list of them, a file,
            or None for TF_CONFIG.
        device: Where an op runs when neither a scope nor its inputs say. By default, on the client.
        timeout: How long to wait for workers that have not started yet.
        token: By default the launched cluster's, the one in the cluster file's `token_file`, or FARSIDE_TOKEN.
        tls: A `farside.TLS`, if the workers use it.
        asynchronous: The kind of each thread's default executor.
        placement: The policy for inputs on other devices; see `placement_policy`.
        keep_alive: How long a worker keeps this client's tensors after losing touch with it.
        heartbeat_timeout: How long a worker may be silent before it counts as down.
    """
    from farside.transport.channels import Dialer  # imports gRPC
    from farside.transport.credentials import default_token
    from farside.transport.green import cooperate

    registry.check_not_forked()
    cooperate(Promise)
    server_def = as_server_def(cluster)
    if token is None:
        token = getattr(cluster, "token", None)
    if token is None:
        token = default_token(server_def.token_file)
    heartbeat_timeout = check_seconds("heartbeat_timeout", heartbeat_timeout)
    state = Cluster(
        Dialer(token, tls or getattr(cluster, "tls", None), heartbeat_timeout),
        keep_alive=check_seconds("keep_alive", keep_alive, zero=True),
        asynchronous=bool(asynchronous),
        placement=scopes.check_policy(placement),
    )
    try:
        state.update(_members(cluster, server_def), timeout)
        welcomes = [link.welcome for link in state.links]
        state.soft_placement = server_def.allow_soft_placement or all(w.allow_soft_placement for w in welcomes)
        timeouts = [welcome.operation_timeout for welcome in welcomes if welcome.operation_timeout]
        state.operation_timeout = server_def.operation_timeout or max(timeouts, default=None)
        if device is not None:
            state.default_device = resolve_device(str(device), state)
        for watcher in WATCHERS[:]:
            watcher._on_change(state)
        context = Context(state, heartbeat_timeout)
        atexit.register(context._abandon)
        registry.OPEN.append(state)
    except BaseException:
        state.close()
        raise
    return context
