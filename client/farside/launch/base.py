"""What every launcher shares: a token, starting all workers at once, their real addresses, and leaving nothing."""

from __future__ import annotations

import atexit
import base64
import collections
import contextlib
import importlib
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Self

from farside.core.addresses import join_address, split_address
from farside.core.config.cluster_spec import Cluster, checked_job_name, whole_number
from farside.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from farside.core.system import POSIX
from farside.core.waiting import check_seconds
from farside.launch.process import Command, WorkerProcess, describe_exit

Task = tuple[str, int]

MAX_TASKS = 4096
_KILL_AFTER_SECONDS = 3.0
_LOGINS_AT_ONCE = 6  # by default sshd drops connections once ten are logging in
_BAD_USAGE = 2  # the daemon's exit status for a wrong option
# What `connect` and a first op import, which may as well happen while the workers start.
_NEEDED_NEXT = (
    "farside.runtime.workers.connection",
    "farside.runtime.workers.transfers",
    "farside.transport.grpc.green",
    "farside.array_api.creation",
    "grpc._channel",
    "numpy.ma",
)

# Held strongly, so that the workers of `connect(LocalCluster(2))` outlive the expression.
_running: set[LaunchedCluster] = set()


class LaunchedCluster:
    """Running workers. `cluster` is `{job: {task index: "host:port"}}`, and `token` is what they ask of a client.

    A subclass supplies the command for each task, built around `worker_arguments`. What more it has to start, it starts
    in `_finish_launch`, where a failure or an interrupt closes the cluster.
    """

    _extra_seconds_to_stop = 0.0

    def __init__(
        self, commands: Mapping[Task, Command], *, timeout: float | None = 120.0, token: str | None = None
    ) -> None:
        # As `secrets.token_urlsafe` makes it, but importing that loads OpenSSL, and the workers would start later.
        self.token = token or base64.urlsafe_b64encode(os.urandom(32)).rstrip(b"=").decode()
        self.cluster: Cluster = {}
        self._timeout = math.inf if timeout is None else check_seconds("timeout", timeout, zero=True)
        self._deadline = time.monotonic() + self._timeout
        self._changed = threading.Event()
        self._processes: list[WorkerProcess] = []
        self._workers = self._make_workers(commands)
        _running.add(self)
        try:
            self._start(list(self._workers.values()))
            for (job, index), worker in self._workers.items():
                host, port = split_address(worker.address or "")
                self.cluster.setdefault(job, {})[index] = join_address(commands[job, index].host or host, port)
            self._finish_launch()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the workers and wait until they are gone. It does nothing a second time, or in a forked child."""
        if not self._running:
            return
        try:
            self._stop()
        finally:
            _running.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.cluster}{'' if self._running else ', closed'}>"

    @property
    def _running(self) -> bool:
        return self in _running

    def _make_workers(self, commands: Mapping[Task, Command]) -> dict[Task, WorkerProcess]:
        """Nothing is started yet."""
        return {
            task: WorkerProcess(
                task_name(task) + (f" on {command.place}" if command.place else ""), command, self.token, self._changed
            )
            for task, command in commands.items()
        }

    def _finish_launch(self) -> None:
        pass

    def _stop(self) -> None:
        deadline = time.monotonic() + _KILL_AFTER_SECONDS + self._extra_seconds_to_stop
        with contextlib.ExitStack() as reaping:
            for process in self._processes:
                reaping.callback(_reap_by, deadline, process)
                process.ask_to_stop()

    def _start(self, processes: Sequence[WorkerProcess]) -> None:
        """Start `processes`, which end with the cluster, and wait until all are ready."""
        self._processes += processes
        while True:
            self._changed.clear()
            for process in processes:
                if (status := process.failure) is not None:
                    failure = InvalidArgumentError if status == _BAD_USAGE else UnavailableError
                    output = process.output()
                    raise failure(
                        f"{process.name} did not start ({describe_exit(status)}). It wrote:\n{output}"
                        f"{self._advice(output)}"
                    )
            late = [process for process in processes if not process.ready]
            if not late:
                return
            logins = collections.Counter(process.gateway for process in late if process.started)
            for process in late:
                if not process.started and (process.gateway is None or logins[process.gateway] < _LOGINS_AT_ONCE):
                    logins[process.gateway] += 1
                    process.start()
            if time.monotonic() > self._deadline:
                raise DeadlineExceededError(
                    f"{', '.join(process.name for process in late)} did not start within {self._timeout:g} s. "
                    f"{late[0].name} wrote:\n{late[0].output()}"
                )
            for process in late:
                process.await_spawn(0.2)  # or its thread would have to win the GIL from the imports at every step
            _import_ahead()
            self._changed.wait(0.2)

    def _advice(self, output: str) -> str:
        """What to do about a command that wrote `output` and failed, on a line of its own."""
        if "No module named" in output and "farside_server" in output:
            return "\nInstall Farside on that machine, or pass python= with an interpreter that has it."
        if "child watchers are only available on the default loop" in output:
            return "\ngevent has patched subprocess but not threads; have patch_all() patch both, or neither."
        return ""


def task_name(task: Task) -> str:
    """A task as messages name it."""
    return f"/job:{task[0]}/task:{task[1]}"


def tasks_of(jobs: int | Mapping[str, int]) -> list[Task]:
    """Every task of a number of workers, or of `{job: number of tasks}`."""
    tasks: list[Task] = []
    for name, count in jobs.items() if isinstance(jobs, Mapping) else [("worker", jobs)]:
        job = checked_job_name(name)
        tasks += [(job, index) for index in range(whole_number(count, f"the number of {job!r} tasks", MAX_TASKS))]
    if not tasks:
        raise InvalidArgumentError("a cluster needs at least one task; give a number such as 2, or {'worker': 2}")
    return tasks


def _import_ahead() -> None:
    for module in _NEEDED_NEXT:
        with contextlib.suppress(ImportError):  # whatever needs it will say so, and gRPC may rename its own
            importlib.import_module(module)


def _reap_by(deadline: float, worker: WorkerProcess) -> None:
    worker.reap(max(0.0, deadline - time.monotonic()))


def _close_all() -> None:
    for cluster in list(_running):
        cluster.close()


def _disown_all() -> None:
    """A forked child neither stops its parent's workers nor keeps them alive."""
    for cluster in _running:
        for worker in cluster._workers.values():
            worker.drop_lifeline()
    _running.clear()


atexit.register(_close_all)
if POSIX:
    os.register_at_fork(after_in_child=_disown_all)
