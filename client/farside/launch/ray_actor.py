"""What runs on a Ray node: an actor that holds one worker daemon as its child, so that the two end together."""

from __future__ import annotations

import contextlib
import threading

from farside.core.addresses import join_address, split_address
from farside.core.errors import FarsideError, UnavailableError
from farside.launch.base import LaunchedCluster, Task
from farside.launch.local import child_command
from farside.launch.process import describe_exit


class FarsideWorker:
    """Ray may restart this actor at any point and repeat the call in progress, so both calls are safe to repeat."""

    def __init__(self) -> None:
        self._daemon: LaunchedCluster | None = None
        self._lock = threading.Lock()
        self._stopped = False

    def start(self, task: Task, token: str, arguments: list[str], previous: str | None) -> str | FarsideError:
        """Run the daemon, on its previous port if that is free, and give its address or else the error."""
        import ray

        def launch(port: int) -> LaunchedCluster:
            listen = join_address(ray.util.get_node_ip_address(), port)
            command = child_command([*arguments, "--listen", listen])
            return LaunchedCluster({task: command}, timeout=None, token=token)

        with self._lock:
            if self._stopped:
                return UnavailableError("the cluster is closed")
            if self._daemon is None and previous is not None:
                with contextlib.suppress(UnavailableError):
                    self._daemon = launch(split_address(previous)[1])
            try:
                self._daemon = self._daemon or launch(0)
            except FarsideError as error:
                return error  # raised, it would reach the client inside Ray's own class and traceback
            return self._daemon.cluster[task[0]][task[1]]

    def watch(self) -> str:
        """Wait until there is no daemon, and say why."""
        daemon = self._daemon
        if daemon is None:
            return "lost its Ray actor"
        (worker,) = daemon._workers.values()
        while (status := worker.exit_status) is None:
            daemon._changed.wait(1.0)
            daemon._changed.clear()
        daemon.close()
        self._daemon = None
        return f"ended ({describe_exit(status)}), having written:\n{worker.output()}"

    def stop(self) -> None:
        """Let the daemon drain, and wait until it is gone."""
        with self._lock:
            self._stopped = True
            if daemon := self._daemon:
                daemon.close()
