"""`connect`, and the context that it gives."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

from farside.core.config.server_def import ServerDef, as_server_def
from farside.core.device_spec import DeviceSpec
from farside.core.errors import DeadlineExceededError, FarsideError, InvalidArgumentError, UnavailableError
from farside.core.traffic import Traffic
from farside.core.waiting import Deadline, Promise, check_seconds
from farside.ops.shapes import choice
from farside.runtime import scopes
from farside.runtime.context import display
from farside.runtime.context.executor import executor_for
from farside.runtime.context.membership import Member
from farside.runtime.context.memory import MemoryReport
from farside.runtime.context.state import ContextState, check_not_forked
from farside.runtime.devices import LOCAL, OPEN, Device, DeviceLike, as_spec, resolve_device
from farside.runtime.workers.insight import Metrics, own_metrics, worker_metrics
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.transport.credentials import TLS

_EXIT_SECONDS = 1.0  # how long a process that is ending waits for ops whose results nobody can read any more
_ABANDONED = "farside: left with ops unfinished, so an error in them goes unseen; to wait for them, call close()"


class Watcher(Protocol):
    """A profile, which follows the contexts that come and go while it records."""

    def _on_change(self, context: ContextState) -> None:
        """A context has opened, or its tasks have changed."""

    def _on_closing(self, context: ContextState) -> None:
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


def _publishing() -> Any:
    """It is built on tensors and the mesh, which are built on this."""
    return importlib.import_module("farside.keeping.publishing")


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

    def __init__(self, context: ContextState, heartbeat_timeout: float) -> None:
        self._state = context
        self._heartbeat_timeout = heartbeat_timeout

    @property
    def placement(self) -> str:
        """The placement policy in force here: the enclosing scope's, or else the one given to `connect`."""
        return scopes.SCOPE.get().policy or self._state.placement

    def devices(self, kind: str | None = None) -> list[Device]:
        """The workers' devices, ordered by job and task, and only those of a kind such as "CPU" if one is given."""
        self._state.lifetime.check_open()
        return [device for device in self._state.devices if kind is None or device.spec.device_type == kind.upper()]

    def update(self, cluster: Any, timeout: float | None = 30) -> None:
        """Add, remove or re-address tasks. Others keep their tensors and work. If this raises, nothing changed."""
        self._state.membership.update(_members(cluster, as_server_def(cluster)), timeout)
        for watcher in WATCHERS[:]:
            watcher._on_change(self._state)

    def check_alive(self, task: DeviceLike, timeout: float | None = None) -> bool:
        """Whether a task answers. With no timeout this waits for the verdict on a silent one."""
        worker = self._state.find_worker(task)
        try:
            worker.query(pb.Query.PING, Deadline(2 * self._heartbeat_timeout if timeout is None else timeout))
        except UnavailableError:
            return False
        except DeadlineExceededError:
            return timeout is None and worker.status.outage is None  # it answers pings, so a kernel is holding its GIL
        return True

    def worker_status(self, task: DeviceLike, timeout: float | None = None) -> WorkerStatus:
        status = self._state.find_worker(task).query(pb.Query.STATUS, self._state.lifetime.deadline(timeout)).status
        return WorkerStatus(**{name: getattr(status, name) for name in WorkerStatus.__annotations__})

    def metrics(self, task: DeviceLike, timeout: float | None = None) -> Metrics:
        """A dict of a task's metrics, with keys such as `farside_ops_total{op="add"}`. Its `str` is Prometheus's text.

        The client's own task, "/job:localhost", has the metrics that `farside.monitoring` made in this process.
        """
        deadline = self._state.lifetime.deadline(timeout)
        try:
            worker = self._state.find_worker(task)
        except InvalidArgumentError:
            if as_spec(str(task)).matches(LOCAL.spec):
                return own_metrics()
            raise
        return worker_metrics(worker, deadline)

    def dashboard(self, *, host: str = "127.0.0.1", port: int = 0) -> Any:
        """Serve a page that shows the cluster and this program on it, until its `close()` or the context's.

        Open its `url`, which has a random key. Port 0 is any free one. Asking again gives the one that is open.
        """
        return importlib.import_module("farside.insight.dashboard").for_context(self, host, port)

    def traffic(self) -> Traffic:
        """What this client has sent and received since it connected."""
        return self._state.membership.traffic.read()

    def memory(self, timeout: float | None = None) -> MemoryReport:
        """What holds memory on each worker, by the line that made it. It waits for no op, and prints as a table."""
        return MemoryReport(self._state, timeout)

    def publish(self, name: str, t: Any, timeout: float | None = None) -> None:
        """Have the workers keep a tensor's present value for any client, in place of what had that name."""
        _publishing().publish(self._state, name, t, timeout=timeout)

    def lookup(self, name: str, timeout: float | None = None) -> Any:
        """A tensor with a published value, where that lies. Nothing is copied, and a write changes only this tensor."""
        return _publishing().lookup(self._state, name, timeout=timeout)

    def published(self, timeout: float | None = None) -> list[str]:
        """The names that the workers have, in order."""
        return list(_publishing().published(self._state, timeout=timeout))

    def unpublish(self, name: str, timeout: float | None = None) -> None:
        """Forget a name. Its memory is freed once no client has a tensor that shares it."""
        _publishing().unpublish(self._state, name, timeout=timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for every executor. Raises the current one's error, or else one that nobody has seen."""
        state = self._state
        deadline = state.lifetime.deadline(timeout)
        self._state.settle(deadline)
        executor_for(state, scopes.SCOPE.get()).wait(deadline)
        for executor in state.executors.all:
            if errors := executor.unseen():
                raise errors.error(unseen=True)

    def close(self, timeout: float | None = None) -> None:
        """Wait for issued work, free everything on the workers, and raise an error that nobody has seen.

        The context is closed even if this raises. Closing again does nothing.
        """
        if self._state.lifetime.closed is not None:
            return
        deadline = self._state.lifetime.deadline(timeout)
        try:
            self._state.settle(deadline)
        except BaseException:
            _print(self._end())
            raise
        if errors := self._end():
            for other in errors[1:]:
                errors[0].add_note(f"Also unseen, on another executor: {type(other).__name__}: {other}")
            raise errors[0]

    def __enter__(self) -> Self:
        self._state.lifetime.check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon(patient=issubclass(kind, Exception | SystemExit))

    def __repr__(self) -> str:
        return display.as_text(self._state)

    def _repr_html_(self) -> str:
        return display.as_html(self._state)

    def _end(self) -> list[FarsideError]:
        """Disconnect, and give the errors that nobody has seen."""
        state = self._state
        errors = [unseen.error(unseen=True) for executor in state.executors.all if (unseen := executor.unseen())]
        with contextlib.suppress(ValueError):
            OPEN.remove(state)
        atexit.unregister(self._abandon)
        try:
            for watcher in WATCHERS[:]:
                watcher._on_closing(state)
        finally:
            state.close()
        return errors

    def _abandon(self, patient: bool = True) -> None:
        """Close without raising, when the process or a `with` block is ending for a reason of its own."""
        state = self._state
        if state.lifetime.closed is not None:
            return
        try:
            if patient:
                # An update of a variable may matter to other clients, so it gets as long as it needs.
                writing = any(epoch.writes for executor in state.executors.all for epoch in executor.epochs.values())
                self._state.settle(Deadline(None if writing else _EXIT_SECONDS))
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
    downloads: str = "warn",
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
        downloads: "warn", "allow" or "refuse", for a tensor of over 8 MiB that NumPy or pickle downloads by itself.
    """
    from farside.transport.credentials import default_token
    from farside.transport.grpc.channels import Dialer  # imports gRPC
    from farside.transport.grpc.green import cooperate

    check_not_forked()
    choice(downloads, "downloads", "warn", "allow", "refuse")
    cooperate(Promise)
    server_def = as_server_def(cluster)
    if token is None:
        token = getattr(cluster, "token", None)
    if token is None:
        token = default_token(server_def.token_file)
    heartbeat_timeout = check_seconds("heartbeat_timeout", heartbeat_timeout)
    state = ContextState(
        Dialer(token, tls or getattr(cluster, "tls", None), heartbeat_timeout),
        keep_alive=check_seconds("keep_alive", keep_alive, zero=True),
        asynchronous=bool(asynchronous),
        placement=scopes.check_policy(placement),
    )
    state.downloads = downloads
    try:
        state.membership.update(_members(cluster, server_def), timeout)
        welcomes = [worker.welcome for worker in state.roster.workers]
        state.soft_placement = server_def.allow_soft_placement or all(w.allow_soft_placement for w in welcomes)
        timeouts = [welcome.operation_timeout for welcome in welcomes if welcome.operation_timeout]
        state.lifetime.operation_timeout = server_def.operation_timeout or max(timeouts, default=None)
        if device is not None:
            state.default_device = resolve_device(str(device), state)
        for watcher in WATCHERS[:]:
            watcher._on_change(state)
        context = Context(state, heartbeat_timeout)
        atexit.register(context._abandon)
        OPEN.append(state)
    except BaseException:
        state.close()
        raise
    return context
