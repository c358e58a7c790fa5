"""One ssh login that forwards loopback ports of this machine to the workers of another."""

from __future__ import annotations

import contextlib
import shlex
import socket
import threading
from collections.abc import Mapping

from farside.core.errors import UnavailableError
from farside.launch.process import Command, WorkerProcess
from farside.launch.ssh_login import Login

_OPEN = "farside tunnel open"
_PROBE_SECONDS = 2.0


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that are free now. ssh cannot choose its own for a local forward."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Tunnel(WorkerProcess):
    """Forwards each local port in `targets` to its address, until standard input ends, as a worker would."""

    def __init__(self, login: Login, targets: Mapping[int, str], changed: threading.Event) -> None:
        self._targets = targets
        self._open = False
        forwards = [f"-L127.0.0.1:{port}:{address}" for port, address in targets.items()]
        # A forward in the user's configuration may well be held by another login, which must not stop this one.
        argv = login.command(
            ["sh", "-c", f"echo {_OPEN}; exec cat >/dev/null"],
            "-oClearAllForwardings=no",
            "-oExitOnForwardFailure=no",
            *forwards,
        )
        if login.control_path:
            # Forwards made through a master stay until they are cancelled. The shell does so even if we are killed.
            cancel = ["ssh", "-F", "/dev/null", "-S", login.control_path, "-O", "cancel", *forwards, "master"]
            script = f'trap : TERM; trap "" PIPE; "$@"; status=$?; {shlex.join(cancel)} 2>/dev/null; exit $status'
            argv = ["sh", "-c", script, "sh", *argv]
        super().__init__(f"the tunnel to {login.destination}", Command(argv, gateway=login.gateway), "", changed)

    @property
    def ready(self) -> bool:
        return self._open

    def check(self) -> None:
        """Raise unless the forwards work. A server that forbids them says so only when one is used."""
        output = self.output()
        if any(f"cannot listen to port: {port}" in output for port in self._targets):
            raise UnavailableError(f"{self.name} lost a local port to another program; try again. It wrote:\n{output}")
        port, address = next(iter(self._targets.items()))
        try:
            with socket.create_connection(("127.0.0.1", port), _PROBE_SECONDS) as probe:
                reached = bool(probe.recv(1))  # a gRPC server speaks first
        except TimeoutError:
            reached = True  # unless it uses TLS
        except OSError:
            reached = False
        if not reached:
            raise UnavailableError(
                f"{self.name} does not reach the worker at {address}. Check that its sshd has AllowTcpForwarding on, "
                f"or leave out tunnel=True. ssh wrote:\n{self.output()}"
            )

    def _read(self, line: str) -> bool:
        self._open = line.endswith(_OPEN)
        return self._open
