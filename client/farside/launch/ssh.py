"""`SSHCluster`: a worker on each of some machines, through the system's ssh."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Unpack

from farside.core.addresses import is_loopback, join_address, split_address
from farside.core.config.cluster_spec import Cluster, checked_job_name
from farside.core.config.worker_options import LAUNCH_OPTIONS, LaunchOptions, PathOrName, takes
from farside.core.errors import InvalidArgumentError
from farside.launch.base import LaunchedCluster, Task
from farside.launch.command_line import interpreter, split_words, worker_arguments
from farside.launch.process import Command
from farside.launch.ssh_login import Login
from farside.launch.ssh_tunnel import Tunnel, free_ports

_log = logging.getLogger("farside.launch")

Hosts = str | Iterable[str]

# The client's own interpreter if the machine has it, as with a shared home folder.
_FIND_PYTHON = 'if test -x "$0"; then exec "$0" "$@"; else exec python3 "$@"; fi'


class SSHCluster(LaunchedCluster):
    """Workers on machines that `ssh` reaches with no password. They end at `close()` or with this process.

    Args:
        hosts: One host for each worker, as ssh takes it, or `{job: hosts}`. A host named twice gets two workers.
        tunnel: Reach the workers through ssh. On one machine they then listen only on its loopback.
        python: The interpreter on the machines, or a command that runs one. By default the path of this one where it
            exists, else `python3`.
        ssh_options: More options for ssh, such as `["-i", "key"]`.
        interface: The network interface that each worker binds and is dialled on. By default it binds the address at
            which ssh reached it, and is dialled by its `HostName`.
        timeout: How long the workers may take to start.

    The other arguments apply to each worker, as in `LocalCluster`. Paths are the workers' own.
    """

    _extra_seconds_to_stop = 5.0  # only the far side can kill a stuck worker, and that takes it four seconds

    @takes(LAUNCH_OPTIONS)
    def __init__(
        self,
        hosts: Hosts | Mapping[str, Hosts],
        *,
        tunnel: bool = False,
        python: PathOrName | Iterable[PathOrName] | None = None,
        ssh_options: str | Iterable[PathOrName] = (),
        interface: str | None = None,
        timeout: float | None = 120,
        flags: str | Iterable[PathOrName] = (),
        **options: Unpack[LaunchOptions],
    ) -> None:
        destinations = _destinations(hosts)
        ssh_options = split_words(ssh_options, "ssh_options")
        logins = {host: Login(host, ssh_options) for host in dict.fromkeys(destinations.values())}
        self._logins = {task: logins[host] for task, host in destinations.items()}
        self._tunnel = tunnel
        self.peer_addresses: Cluster | None = None
        if interface is None and not tunnel:
            _refuse_loopback_among_others(logins.values())
        remote = ["sh", "-c", _FIND_PYTHON, sys.executable] if python is None else interpreter(python)
        bound = interface or (None if tunnel and len(logins) == 1 else "@ssh")
        remote += worker_arguments(options, flags, listen="127.0.0.1:0", interface=bound)
        commands = {
            task: Command(
                login.command(remote, "-oClearAllForwardings=yes"),
                host=None if tunnel or interface else login.host,
                gateway=login.gateway,
                place=login.destination,
            )
            for task, login in self._logins.items()
        }
        super().__init__(commands, timeout=timeout)

    def _finish_launch(self) -> None:
        self._warn_of_loopback_among_others()
        if not self._tunnel:
            return
        self.peer_addresses = {job: dict(tasks) for job, tasks in self.cluster.items()}
        targets: dict[Login, dict[int, str]] = {}
        for ((job, index), login), port in zip(self._logins.items(), free_ports(len(self._logins)), strict=True):
            targets.setdefault(login, {})[port] = self.cluster[job][index]
            self.cluster[job][index] = join_address("127.0.0.1", port)
        tunnels = [Tunnel(login, ports, self._changed) for login, ports in targets.items()]
        self._start(tunnels)
        for tunnel in tunnels:
            tunnel.check()

    def _warn_of_loopback_among_others(self) -> None:
        """On Debian, ssh reaches the client's own machine by its name at 127.0.1.1, and the worker binds that."""
        workers = list(self._workers.values())
        confined = [worker for worker in workers if is_loopback(split_address(worker.address or "")[0])]
        if 0 < len(confined) < len(workers):
            _log.warning(
                "%s bound %s, where ssh reached it, so workers on other machines cannot send to it; name that machine "
                "by an address that they can reach, or pass interface=",
                confined[0].name,
                confined[0].address,
            )

    def _advice(self, output: str) -> str:
        if "Permission denied (" in output or "Host key verification failed" in output:
            return "\nssh cannot ask questions here. Make `ssh HOST true` work with no prompt, by a key or an agent."
        return super()._advice(output)


def _destinations(hosts: Hosts | Mapping[str, Hosts]) -> dict[Task, str]:
    destinations = {}
    for name, listed in hosts.items() if isinstance(hosts, Mapping) else [("worker", hosts)]:
        job = checked_job_name(name)
        if (job, 0) in destinations:
            raise InvalidArgumentError(f"the job {job!r} is given twice; put all its hosts under one entry")
        several = isinstance(listed, Iterable) and not isinstance(listed, str)
        for index, host in enumerate(listed if several else [listed]):
            destinations[job, index] = _destination(host)
    if not destinations:
        raise InvalidArgumentError("a cluster needs at least one host; give a list such as ['node-a', 'me@node-b']")
    return destinations


def _destination(host: object) -> str:
    if not isinstance(host, str) or not re.fullmatch(r"[^\s,\0-][^\s,\0]*", host := host.strip()):
        raise InvalidArgumentError(f"{host!r:.80} is not a host; give a list such as ['node-a', 'me@node-b']")
    name = host.rpartition("@")[2]
    if "://" not in host and (name.count(":") == 1 or "]:" in name):
        split_address(name)
        return f"ssh://{host}"  # the only form in which ssh takes a port
    return host


def _refuse_loopback_among_others(logins: Iterable[Login]) -> None:
    by_kind = {is_loopback(login.host): login.destination for login in logins}
    if len(by_kind) == 2:
        raise InvalidArgumentError(
            f"a worker on {by_kind[False]!r} could not reach one on {by_kind[True]!r}, which is a loopback address; "
            "name that machine as the others know it, or pass interface="
        )
