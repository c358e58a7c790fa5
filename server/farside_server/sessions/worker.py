"""A worker's state across its clients: devices, sessions, leases and the memory budget."""

from __future__ import annotations

import functools
import hmac
import itertools
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

import farside
from farside.core.device_spec import DeviceSpec
from farside.core.dtypes import ALL_NAMES
from farside.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from farside.core.traffic import TrafficMeter
from farside.core.wire import protocol
from farside.core.wire.codec import encode_failure
from farside.ops.code.kernels import bundles_held
from farside.ops.table import OPS
from farside.transport.grpc.channels import Dialer
from farside_protos import worker_pb2 as pb
from farside_server.backends.devices import make_devices
from farside_server.config import Config
from farside_server.execution.accounts import Totals
from farside_server.execution.heap import return_free_memory
from farside_server.execution.ledger import place_of
from farside_server.execution.memory import Check, MemoryBudget
from farside_server.execution.queue import Queue
from farside_server.sessions.census import take_census
from farside_server.sessions.published import Published
from farside_server.sessions.session import Host, Session
from farside_server.sessions.stream import Stream

_log = logging.getLogger("farside.worker")

# Until a client has been out of touch this long it may be about to resume, so it is asked for its copies, not evicted.
_EVICTION_GRACE = 1.0
# Sessions kept on their leases, as a multiple of the clients allowed at a time.
_DETACHED_PER_CLIENT = 4


class Worker:
    def __init__(self, config: Config, dialer: Dialer, insight: Callable[[Worker, Session, bytes], bytes]) -> None:
        self.config = config
        self.devices = make_devices(config.devices, config.backend, config.max_gpus)
        self.peer_traffic = TrafficMeter()  # what this worker sends to others
        self.served_traffic = TrafficMeter()  # the calls that it answers
        self.budget = MemoryBudget(
            config.memory_limit,
            self._queues,
            recall_copies=self._recall_copies,
            evict_client=self._evict,
            on_host=True,
        )
        for device in self.devices:
            if memory := device.backend.memory:
                self.budget.add_gpu(memory, config.gpu_memory_limit, functools.partial(self._evict, place=memory.place))
        self.draining = threading.Event()
        self.published = Published(self.budget)
        self._host = Host(
            config,
            self.devices,
            self.budget,
            dialer,
            self.peer_traffic,
            self.draining,
            self.status,
            functools.partial(insight, self),
            self.end_session,
            self.published,
            self._census,
            lambda session_id: self._sessions.get(session_id),
        )
        self._incarnation = secrets.token_bytes(16)
        self._lock = threading.Lock()  # guards the tables below, which are by session id, and `_ended`
        self._sessions: dict[bytes, Session] = {}
        self._streams: dict[bytes, Stream] = {}  # of those that are in touch
        self._detached_at: dict[bytes, float] = {}  # of the others
        self._numbers = itertools.count(1)
        self._ended = Totals()
        self._winding_down: list[threading.Thread] = []
        self._untrimmed = False

    def sessions(self) -> list[Session]:
        return list(self._sessions.values())

    def session(self, session_id: bytes, task: str = "") -> Session:
        """`task` is the one that another worker meant to call."""
        if session := self._sessions.get(session_id):
            return session
        config, names = self.config, {session.task for session in self.sessions()}
        if config.job is not None:
            names = {protocol.task_name(config.job, config.task, config.replica)}
        if not task or task in names:
            raise UnavailableError("the worker no longer has this client's session")
        here = f"on host {socket.gethostname()}"
        raise UnavailableError(
            (
                f"from the sender, that address leads to another worker, {min(names)} {here}"
                if names
                else f"the worker that answers, {here}, has no client, so it was restarted or is another worker"
            )
            + ". Workers dial the addresses in the client's cluster, so each must mean the same on every machine, "
            "which a loopback address or a tunnel does not"
        )

    def is_guest_key(self, offered: bytes) -> bool:
        return any(hmac.compare_digest(offered, session.guest_key) for session in self.sessions())

    # ---- Coming and going ----

    def attach(self, hello: pb.Hello) -> tuple[pb.Welcome, Stream | None]:
        """Start or resume a session. There is no stream if the client asked to resume one that is gone."""
        task = self._check(hello)
        with self._lock:
            session = self._sessions.get(hello.session)
            if session is None and not hello.create:
                return self._welcome(None), None
            if session is None:
                if self.draining.is_set():
                    raise UnavailableError("it is shutting down")
                if len(self._streams) >= self.config.max_clients:
                    raise ResourceExhaustedError(
                        f"it serves {self.config.max_clients} clients already; close one, or raise --max-clients"
                    )
                session = self._sessions[hello.session] = Session(self._host, hello, task, next(self._numbers))
            old, stream = self._streams.get(session.id), Stream(session)
            self._streams[session.id], session.on_news = stream, stream.notify
            self._detached_at.pop(session.id, None)
        if old is not None:
            old.stop()
        _log.info("%s %s", session.label, f"connected to {task}" if hello.create else "resumed its session")
        session.replies.outbox.confirm(hello.received)
        try:
            for halt in hello.halts:
                session.runners.queue(halt.queue).halt(halt)
        except Exception as error:
            session.reject(error)
        return self._welcome(session), stream

    def _check(self, hello: pb.Hello) -> str:
        config = self.config
        if hello.protocol != protocol.VERSION:
            raise FailedPreconditionError(
                f"it speaks protocol version {protocol.VERSION} (Farside {farside.__version__}) and the client version "
                f"{hello.protocol}; install the same release on both"
            )
        if len(hello.session) != 16 or not hello.keep_alive >= 0 or not hello.heartbeat_timeout > 0:
            raise InvalidArgumentError("the greeting has no valid session id, keep_alive or heartbeat_timeout")
        task = protocol.task_name(hello.job[:200], hello.task, config.replica)
        DeviceSpec.parse(protocol.task_name(hello.job[:200].replace(":", "_"), hello.task))  # older clients allow one
        if config.job is not None and (config.job, config.task) != (hello.job, hello.task):
            own = protocol.task_name(config.job, config.task, config.replica)
            raise InvalidArgumentError(
                f"it was started as {own}, not {task}; give the client and the worker the same cluster"
            )
        return task

    def _welcome(self, session: Session | None) -> pb.Welcome:
        config = self.config
        return pb.Welcome(
            protocol=protocol.VERSION,
            version=farside.__version__,
            incarnation=self._incarnation,
            session_gone=session is None,
            received=session.replies.received if session else 0,
            devices=[
                pb.Welcome.Device(
                    kind=x.kind,
                    index=x.index,
                    opens=x.backend.fuses and not config.log_device_placement,
                    torch=x.backend.torch_version,
                )
                for x in self.devices
            ],
            replica=config.replica,
            plugin_ops={name: op.version for name, op in OPS.items() if op.version},
            device_filters=map(str, config.device_filters),
            allow_soft_placement=config.allow_soft_placement,
            operation_timeout=config.operation_timeout,
            memory_limit=config.memory_limit,
            abilities=pb.Abilities(
                ops=[name for name, op in OPS.items() if not op.version],
                dtypes=ALL_NAMES,
                runs_code=config.allow_code,
                python=protocol.PYTHON,
                keeps_data=True,
            ),
            guest_key=session.guest_key if session else None,
        )

    def detach(self, stream: Stream) -> None:
        """A connection has ended. Unless another has replaced it, the session's lease starts."""
        session = stream.session
        stream.stop()
        stream.finished.set()
        with self._lock:
            if self._streams.get(session.id) is not stream:
                return
            del self._streams[session.id]
            session.on_news, self._detached_at[session.id] = None, time.monotonic()
        _log.info("lost touch with %s; keeping its tensors for %g s", session.label, session.keep_alive)

    def end_session(self, session: Session, why: str, *, only_detached: bool = False) -> None:
        with self._lock:
            if self._sessions.get(session.id) is not session or (only_detached and session.id in self._streams):
                return
            for table in (self._sessions, self._streams, self._detached_at):
                table.pop(session.id, None)
            for runner in session.runners:
                self._ended.add(runner.totals())
            self._ended.queue_depth = 0
        threads = session.end(encode_failure(UnavailableError(why)))
        with self._lock:
            self._winding_down = [thread for thread in self._winding_down if thread.is_alive()] + threads
            self._untrimmed = True
        _log.info("the session of %s has ended: %s", session.label, why)

    def _detached(self) -> list[tuple[float, Session]]:
        """The sessions that are out of touch, with how long they have been, longest first."""
        with self._lock:
            found = [(time.monotonic() - since, self._sessions[key]) for key, since in self._detached_at.items()]
        return sorted(found, key=lambda pair: -pair[0])

    def tidy(self) -> None:
        """Expire leases, and give back idle memory. Called a few times a second."""
        detached = self._detached()
        surplus = len(detached) - _DETACHED_PER_CLIENT * self.config.max_clients
        for rank, (silence, session) in enumerate(detached):
            if silence > session.keep_alive or rank < surplus:
                self.end_session(session, "its lease expired", only_detached=True)
        self.budget.tidy()
        if self._untrimmed:
            self._untrimmed = False
            self.budget.drop_idle_buffers()
            return_free_memory()

    def _recall_copies(self, nbytes: int, check: Check | None) -> bool:
        asked = [(s, s.recall.ask(nbytes)) for s in self.sessions() if s.recall.possible and self._may_answer(s)]
        freed = [s.recall.wait(request, check, functools.partial(self._may_answer, s)) for s, request in asked]
        return any(freed)

    def _may_answer(self, session: Session) -> bool:
        now = time.monotonic()
        return now - self._detached_at.get(session.id, now) < _EVICTION_GRACE

    def _evict(self, needy: bytes, place: str | None = None) -> bool:
        for silence, session in self._detached():
            if session.id == needy or place not in map(place_of, session.values()):
                continue
            if silence < _EVICTION_GRACE:
                time.sleep(_EVICTION_GRACE - silence)
            else:
                self.end_session(session, "another client needed its memory", only_detached=True)
            return True
        return False

    # ---- Accounts ----

    def _queues(self) -> Iterator[Queue]:
        for session in self.sessions():
            yield from [runner.queue for runner in session.runners]

    def totals(self) -> Totals:
        """Over all sessions, past and present."""
        totals = Totals()
        with self._lock:
            totals.add(self._ended)
            for session in self.sessions():
                for runner in session.runners:
                    totals.add(runner.totals())
        return totals

    def paths(self) -> dict[str, tuple[str, str]]:
        """Those of the clients that are in touch, and then those to other workers."""
        paths = {stream.session.label: stream.path for stream in list(self._streams.values()) if stream.path[0]}
        for session in self.sessions():
            paths |= session.departures.paths()
        return paths

    def _census(self, session: Session, most: int) -> bytes:
        own = [runner.queue for runner in session.runners]
        others = [runner.queue for other in self.sessions() if other is not session for runner in other.runners]
        return take_census(own, others, self.published.values(), self.budget.live_bytes(), most).SerializeToString()

    def status(self) -> pb.Status:
        values, functions = {id(value) for session in self.sessions() for value in session.values()}, bundles_held()
        values.update(id(value) for _, value in self.published.values())
        return pb.Status(
            live_tensors=len(values - functions.keys()),
            live_bytes=max(0, self.budget.live_bytes() - sum(functions[key] for key in values & functions.keys())),
            ops_executed=self.totals().ops.total(),
            memory_limit=sum(self.budget.limits().values()),
            clients=len(self._streams),
            peer_bytes_sent=self.peer_traffic.read().bytes_sent,
        )

    # ---- Stopping ----

    def begin_draining(self) -> None:
        self.draining.set()
        for session in self.sessions():
            session.notify()

    def end_all(self, patience: float) -> None:
        """End every session, and wait a little for their clients to be told and their threads to finish."""
        until = time.monotonic() + patience
        streams = list(self._streams.values())
        for session in self.sessions():
            self.end_session(session, "was stopped; it rejoins when it is restarted, without its tensors")
        for stream in streams:
            stream.finished.wait(max(0.0, until - time.monotonic()))
        for thread in self._winding_down:
            thread.join(max(0.0, until - time.monotonic()))
        self.published.clear()
        self.budget.drop_idle_buffers()
        self.budget.tidy(stopping=True)
