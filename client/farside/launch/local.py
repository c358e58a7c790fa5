"""`LocalCluster`: worker daemons on this machine."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack

from farside.core.config.worker_options import LAUNCH_OPTIONS, OFF, LaunchOptions, PathOrName, takes
from farside.core.cores import default_threads, usable_cores
from farside.core.system import check_can_serve
from farside.launch.base import LaunchedCluster, Task, task_name, tasks_of
from farside.launch.command_line import worker_arguments
from farside.launch.forgotten import warn_of_forgotten
from farside.launch.forking import Forker, can_fork
from farside.launch.process import Command, WorkerProcess
from farside.transport.terms import DATA_PORT_VARIABLE, data_port_setting


class LocalCluster(LaunchedCluster):
    """Real worker processes on loopback, which end at `close()` or with this process, however it ends.

    `jobs` is a number of workers or `{job: number of tasks}`. The other arguments apply to each worker, as the flags
    of `farside worker` do. Without `threads`, the cores are shared out between the workers' BLAS pools.
    """

    _forker: Forker | None = None

    @takes(LAUNCH_OPTIONS, allow_code=True)
    def __init__(
        self,
        jobs: int | Mapping[str, int] = 2,
        *,
        flags: str | Iterable[PathOrName] = (),
        timeout: float | None = 120.0,
        **options: Unpack[LaunchOptions],
    ) -> None:
        tasks = tasks_of(jobs)
        options.setdefault("allow_code", True)
        if options.get("data_dir") is None:
            options["data_dir"] = os.getcwd()
        if options.get("threads") is None:
            options["threads"] = _fair_share(len(tasks))
        arguments = worker_arguments(options, flags, listen="127.0.0.1:0")
        warn_of_forgotten(LocalCluster)
        super().__init__(dict.fromkeys(tasks, child_command(arguments)), timeout=timeout)

    def _make_workers(self, commands: Mapping[Task, Command]) -> dict[Task, WorkerProcess]:
        if len(commands) == 1 or not can_fork():
            return super()._make_workers(commands)
        self._forker = Forker(map(task_name, commands), next(iter(commands.values())), self.token, self._changed)
        return dict(zip(commands, self._forker.workers, strict=True))

    def _start(self, processes: Sequence[WorkerProcess]) -> None:
        if self._forker is not None:
            self._processes.append(self._forker)  # first, so that it is the last to be waited for
            self._forker.start()
        super()._start(processes)


def child_command(arguments: Iterable[str]) -> Command:
    """A worker that dies with this process and imports what it would: the same Farside, and the same plug-ins."""
    check_can_serve()
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    if data_port_setting() != OFF:
        env.pop(DATA_PORT_VARIABLE, None)  # they cannot all have one port
    return Command([sys.executable, *arguments, "--die-with-parent"], env)


def _fair_share(workers: int) -> int:
    return min(max(1, usable_cores() // workers), default_threads())
