"""What every launcher shares: a token, starting all workers at once, their real addresses, and leaving nothing."""

from __future__ import annotations

import atexit
import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Self

from farside.core.addresses import join_address, split_address
from farside.core.cluster_spec import Cluster, checked_job_name, whole_number
from farside.core.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError
from farside.launch.process import Command, WorkerProcess, describe_exit

Task = tuple[str, int]
PathOrName = str | os.PathLike[str]

MAX_TASKS = 4096
_DRAIN_SECONDS = 1.0
_KILL_AFTER_SECONDS = 3.0
_BAD_USAGE = 2  # the daemon's exit status for a wrong option

# Held strongly, so that the workers of `connect(LocalCluster(2))` outlive the expression.
_running: set[LaunchedCluster] = set()


class LaunchedCluster:
    """Running workers. `cluster` is `{job: {task index: "host:port"}}`, and `token` is what they ask of a client.

    A subclass supplies the command for each task, built around `worker_arguments`.
    """

    def __init__(self, commands: Mapping[Task, Command], *, timeout: float = 120.0) -> None:
        self.token = secrets.token_urlsafe(32)
        self.cluster: Cluster = {}
        changed = threading.Event()
        self._workers = {
            (job, index): WorkerProcess(f"/job:{job}/task:{index}", command, self.token, changed)
            for (job, index), command in commands.items()
        }
        _running.add(self)
        try:
            for worker in self._workers.values():
                worker.start()
            self._wait_until_ready(changed, timeout)
            for (job, index), worker in self._workers.items():
                host, port = split_address(worker.address or "")
                self.cluster.setdefault(job, {})[index] = join_address(commands[job, index].host or host, port)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the workers and wait until they are gone. It does nothing a second time, or in a forked child."""
        if self not in _running:
            return
        deadline = time.monotonic() + _KILL_AFTER_SECONDS
        with contextlib.ExitStack() as reaping:
            reaping.callback(_running.discard, self)
            for worker in self._workers.values():
                reaping.callback(_reap_by, deadline, worker)
                worker.ask_to_stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.cluster}{'' if self in _running else ', closed'}>"

    def _wait_until_ready(self, changed: threading.Event, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            changed.clear()
            for worker in self._workers.values():
                if (status := worker.exit_status) is not None:
                    failure = InvalidArgumentError if status == _BAD_USAGE else UnavailableError
                    raise failure(
                        f"{worker.name} did not start ({describe_exit(status)}). It wrote:\n{worker.output()}"
                    )
            late = [worker for worker in self._workers.values() if worker.address is None]
            if not late:
                return
            if time.monotonic() > deadline:
                raise DeadlineExceededError(
                    f"{', '.join(worker.name for worker in late)} did not start within {timeout:g} s. "
                    f"{late[0].name} wrote:\n{late[0].output()}"
                )
            changed.wait(0.2)


def tasks_of(jobs: int | Mapping[str, int]) -> list[Task]:
    """Every task of a number of workers, or of `{job: number of tasks}`."""
    tasks: list[Task] = []
    for name, count in jobs.items() if isinstance(jobs, Mapping) else [("worker", jobs)]:
        job = checked_job_name(name)
        tasks += [(job, index) for index in range(whole_number(count, f"the number of {job!r} tasks", MAX_TASKS))]
    if not tasks:
        raise InvalidArgumentError("a cluster needs at least one task; give a number such as 2, or {'worker': 2}")
    return tasks


def worker_arguments(
    listen: str,
    *,
    plugins: PathOrName | Iterable[PathOrName] = (),
    data_dir: PathOrName | None = None,
    devices: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
) -> list[str]:
    """What follows `python` on a launched worker's command line."""
    options = {
        "listen": listen,
        "drain-timeout": _DRAIN_SECONDS,
        "log-level": "warning",
        "data-dir": None if data_dir is None else os.fspath(data_dir),
        "devices": devices,
        "threads": threads,
        "memory-limit": memory_limit,
    }
    arguments = ["-m", "farside_server", "worker", "--launched"]
    for name, value in options.items():
        if value is not None:
            arguments += [f"--{name}", str(value)]
    for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
        if not isinstance(plugin, str | os.PathLike):
            raise InvalidArgumentError(f"the plug-in {plugin!r:.80} is neither a module's name nor a file's path")
        arguments += ["--plugin", os.fspath(plugin)]
    return arguments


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
os.register_at_fork(after_in_child=_disown_all)
