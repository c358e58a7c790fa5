"""`Server`: a worker inside the calling process."""

from __future__ import annotations

import errno
import logging
import socket
import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, Unpack

from farside.core.addresses import is_loopback, join_address, split_address
from farside.core.config.server_def import as_server_def
from farside.core.config.worker_options import WORKER_OPTIONS, WorkerOptions, takes
from farside.core.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)
from farside.core.system import check_can_serve
from farside.core.wire import protocol
from farside.transport.credentials import TLS, default_token, read_pem, token_bytes
from farside.transport.grpc.channels import Dialer
from farside.transport.grpc.green import cooperate
from farside.transport.terms import serving_context, socket_obstacle
from farside_server.config import configure
from farside_server.execution.machine import default_limit
from farside_server.rpc.data_port import DataPort, open_listeners
from farside_server.rpc.servicer import Servicer
from farside_server.rpc.transports import Transports
from farside_server.sessions.session import Session
from farside_server.sessions.worker import Worker

if TYPE_CHECKING:
    from farside_server.insight.metrics_port import MetricsPort

_log = logging.getLogger("farside.worker")

_TIDY_INTERVAL = 0.2
_FAREWELL_SECONDS = 0.5
_DATA_CONNECTIONS = 256  # for transfers, beside one for each client's messages


def _insight(worker: Worker, session: Session, payload: bytes) -> bytes:
    from farside_server.insight.queries import answer

    return answer(worker, session, payload)


class Server:
    """A worker. Give it a ServerDef (or anything that `connect` takes) that names its task, or only `listen`.

    Args:
        listen: The "host:port" to bind, instead of the task's address in the cluster. Port 0 picks a free one.
        token: The secret that every call must carry. By default the cluster file's, or FARSIDE_TOKEN.
        tls: The certificate to serve with, and the authority to trust.

    The other arguments are as the flags of `farside worker`. Without `data_dir`, file ops are refused.
    """

    @takes(WORKER_OPTIONS)
    def __init__(
        self,
        server_def: Any = None,
        *,
        listen: str | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        check_can_serve()
        cooperate(SimpleQueue)
        definition = None if server_def is None and listen is not None else as_server_def(server_def)
        if definition is not None and (listen is None or definition.job_name is not None):
            own_address = definition.own_address()
            listen = listen or own_address
        assert listen is not None
        self._host, self._port = split_address(listen)
        if token is None:
            token = default_token(definition.token_file if definition else None)
        self._token = token_bytes(token)
        self._tls = tls
        self._metrics: list[MetricsPort] = []
        self._confined_to = ""  # the addresses bound, if a name that others may dial gave only loopback ones
        config = self._config = configure(definition, options, default_limit())
        if config.allow_code and not self._token:
            raise PermissionDeniedError(
                "--allow-code needs a token, or anyone who can reach the port could run anything as this user; "
                "give it one with --token-file or FARSIDE_TOKEN"
            )
        self._metrics_port = config.metrics_port
        self._worker = Worker(config, Dialer(token, tls, heartbeat_timeout=15, data_port=config.data_port), _insight)
        self._transports = Transports()
        self._servicer: Servicer | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._tidier = threading.Thread(target=self._tidy, name="farside leases", daemon=True)

    @property
    def target(self) -> str:
        """The "host:port" that the worker listens on. After `start`, the port is the real one."""
        return join_address(self._host, self._port)

    @property
    def metrics_url(self) -> str | None:
        """Where Prometheus finds the metrics, if they are served. After `start`, the port is the real one."""
        return None if self._metrics_port is None else f"http://{join_address(self._host, self._metrics_port)}/metrics"

    @property
    def name(self) -> str | None:
        """The task's name, or None if each client's cluster gives it one."""
        config = self._worker.config
        return None if config.job is None else protocol.task_name(config.job, config.task, config.replica)

    def start(self) -> Self:
        """Bind the address and serve. Starting a running server does nothing."""
        with self._lock:
            if self._stopped.is_set():
                raise FailedPreconditionError("a server that has stopped cannot start again; make a new one")
            if self._servicer is None:
                self._servicer = self._bind()
                if self._config.threads is not None:
                    import threadpoolctl

                    threadpoolctl.threadpool_limits(self._config.threads)
                self._servicer.start()
                self._tidier.start()
                self._announce()
        return self

    def stop(self, grace: float | None = 5.0) -> None:
        """Tell the clients, give issued work `grace` seconds to finish, then free the port and every tensor."""
        until = time.monotonic() + (grace or 0.0)
        with self._lock:
            servicer, self._servicer = self._servicer, None
            if servicer is not None:
                worker = self._worker
                servicer.health.begin_draining()
                worker.begin_draining()
                while time.monotonic() < until:
                    drained = all(session.drained for session in worker.sessions())  # first, as downloads follow it
                    if drained and not servicer.transferring and not servicer.health.informing:
                        break
                    time.sleep(0.005)
                worker.end_all(_FAREWELL_SECONDS)
                servicer.stop()
                self._transports.close()
                self._close_metrics()
                _log.info("stopped")
            self._stopped.set()
            if servicer is not None:
                self._tidier.join()

    def join(self, timeout: float | None = None) -> bool:
        """Wait until the server has stopped, and say whether it has."""
        return self._stopped.wait(timeout)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _tidy(self) -> None:
        while not self._stopped.wait(_TIDY_INTERVAL):
            self._worker.tidy()
            self._transports.tidy()

    def _bind(self) -> Servicer:
        hosts = self._resolve()
        if not (self._token or self._config.insecure or all(map(is_loopback, hosts))):
            raise PermissionDeniedError(
                f"{self.target} can be reached from other machines, and the worker has no token; "
                "give it one with --token-file or FARSIDE_TOKEN, or pass --insecure to let anyone in"
            )
        servicer = Servicer(self._worker, self._transports, self._token)
        try:
            for host in hosts:
                try:
                    self._port = servicer.bind(join_address(host, self._port), self._tls)
                except RuntimeError:
                    raise UnavailableError(f"cannot listen on {self.target}; is the port in use?") from None
                if self._metrics_port is not None:
                    from farside_server.insight.metrics_port import MetricsPort

                    self._metrics.append(MetricsPort(self._worker, host, self._metrics_port))
                    self._metrics_port = self._metrics[-1].port
            self._open_data_port(hosts, servicer)
        except UnavailableError:
            servicer.start()  # gRPC frees what it has bound only when a started server stops
            servicer.stop()
            self._close_metrics()
            raise
        self._transports.port = self._port
        if all(map(is_loopback, hosts)) and not is_loopback(self._host):
            self._confined_to = " and ".join(join_address(host, self._port) for host in hosts)
        return servicer

    def _open_data_port(self, hosts: list[str], servicer: Servicer) -> None:
        port, tls = self._config.data_port, self._tls
        if not isinstance(port, int):
            return
        if obstacle := socket_obstacle():
            self._transports.obstacle = f"in the worker, {obstacle}"
            return
        try:
            context = None if tls is None else serving_context(tls, read_pem(tls)[0])
            listeners = open_listeners(hosts, port)
        except OSError as error:
            if not port:
                self._transports.obstacle = f"the worker could not open one ({error})"
                return
            raise UnavailableError(
                f"cannot open the data port {join_address(self._host, port)} ({error}); "
                "choose another with --data-port, 0 for any free one, or off"
            ) from None
        most = self._config.max_clients + _DATA_CONNECTIONS
        self._transports.data_port = DataPort(listeners, context, servicer.data_methods, most)

    def _close_metrics(self) -> None:
        while self._metrics:
            self._metrics.pop().close()

    def _resolve(self) -> list[str]:
        """The addresses of the host that this machine has. Each is tried here, as gRPC does not say what is wrong."""
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InvalidArgumentError(
                f"cannot listen on {self.target}: its name does not resolve ({error}); correct it, or pass --listen"
            ) from None
        hosts = []
        for family, kind, _, _, address in found:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
                hosts.append(str(address[0]))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    in_use = error.errno == errno.EADDRINUSE
                    problem = "the port is in use; stop what holds it," if in_use else f"{error.strerror};"
                    raise UnavailableError(
                        f"cannot listen on {self.target}: {problem} or choose another port"
                    ) from None
        if not hosts:
            raise InvalidArgumentError(
                f"cannot listen on {self.target}: that is not an address of this machine; "
                "check the job and the task, or pass --listen with the address to bind"
            )
        return list(dict.fromkeys(hosts))

    def _announce(self) -> None:
        config = self._worker.config
        _log.info(
            "serving %s on %s with %d CPU device(s) and a memory limit of %d MiB, %s a token, %s TLS",
            self.name or "whichever task its clients call it",
            self.target,
            config.devices,
            config.memory_limit >> 20,
            "with" if self._token else "without",
            "with" if self._tls else "without",
        )
        for place, limit in self._worker.budget.limits().items():
            if place is not None:
                _log.info("the memory limit of %s is %d MiB", place, limit >> 20)
        if data_port := self._transports.data_port:
            _log.info("the data port is %s", join_address(self._host, data_port.port))
        else:
            _log.info("there is no data port: %s", self._transports.obstacle)
        if self._confined_to:
            _log.warning(
                "bound only %s, which no other machine can reach, since %s is a loopback name here (see /etc/hosts); "
                "to serve others, pass --listen 0.0.0.0:%d or this machine's address, with a token",
                self._confined_to,
                self._host,
                self._port,
            )
        if self._metrics:
            _log.info("serving metrics, without a token, at %s", self.metrics_url)
