"""What runs on Ray's nodes: an actor for each task, whose child is the worker daemon, and a directory of addresses.

Ray restarts an actor that dies, and the actor a daemon that dies. The directory outlives both, so a new daemon can take
its predecessor's port. What an actor prints, Ray shows on the client.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from farside.core.addresses import join_address, split_address
from farside.core.errors import FarsideError, UnavailableError
from farside.launch.base import LaunchedCluster, Task, task_name
from farside.launch.local import child_command
from farside.launch.process import describe_exit

_RETRY_SECONDS = 2.0
_DIRECTORY_SECONDS = 60.0


class FarsideDirectory:
    """Each task's latest address."""

    def __init__(self) -> None:
        self._addresses: dict[Task, str] = {}

    def read(self) -> dict[Task, str]:
        return self._addresses

    def write(self, task: Task, address: str) -> None:
        self._addresses[task] = address


class FarsideWorker:
    """Keeps one daemon running, from a thread of its own."""

    def __init__(self, task: Task, token: str, arguments: list[str], directory: str) -> None:
        import ray

        self._ray = ray
        self._task, self._token, self._arguments, self._directory = task, token, arguments, directory
        self._outcome: str | FarsideError = UnavailableError(f"{task_name(task)} did not start; see Ray's logs")
        self._tried = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_running, name="farside keeper", daemon=True)
        self._thread.start()

    def started(self) -> str | FarsideError:
        """The daemon's address, or else the error. Raised, that would reach the client inside a class of Ray's."""
        while self._thread.is_alive() and not self._tried.wait(1.0):
            pass
        return self._outcome

    def stop(self) -> None:
        """Let the daemon drain, and wait until it is gone."""
        self._stopping.set()
        self._thread.join()

    def _keep_running(self) -> None:
        name = task_name(self._task)
        previous = (self._ask("read") or {}).get(self._task)
        if previous:
            _say(f"restarting {name}, which lost its Ray actor")
        while not self._stopping.is_set():
            try:
                daemon = self._launch(previous)
            except FarsideError as error:
                self._outcome = error
                self._tried.set()
                if previous is None:
                    return
                _say(str(error))
                self._stopping.wait(_RETRY_SECONDS)
                continue
            with daemon:
                address = self._outcome = daemon.cluster[self._task[0]][self._task[1]]
                self._ask("write", self._task, address)
                self._tried.set()
                if previous not in (None, address):
                    _say(f"{name} has moved to {address}; call context.update(cluster) to follow it")
                previous = address
                (worker,) = daemon._workers.values()
                while (status := worker.exit_status) is None:
                    if self._stopping.wait(0.2):
                        return
            _say(f"restarting {name}, which ended ({describe_exit(status)}). It wrote:\n{worker.output()}")

    def _launch(self, previous: str | None) -> LaunchedCluster:
        def on_port(port: int) -> LaunchedCluster:
            listen = join_address(self._ray.util.get_node_ip_address(), port)
            command = child_command([*self._arguments, "--listen", listen])
            return LaunchedCluster({self._task: command}, timeout=None, token=self._token)

        if previous is not None:
            with contextlib.suppress(UnavailableError):
                return on_port(split_address(previous)[1])
        return on_port(0)

    def _ask(self, method: str, *arguments: object) -> Any:
        """The directory's answer. Without one, the worker still serves."""
        try:
            call = getattr(self._ray.get_actor(self._directory), method).remote(*arguments)
            return self._ray.get(call, timeout=_DIRECTORY_SECONDS)
        except (self._ray.exceptions.RayError, ValueError) as error:
            _say(f"the client will not learn of a new address for {task_name(self._task)}: {error}")
            return None


def _say(message: str) -> None:
    print(f"farside: {message}", file=sys.stderr, flush=True)
