"""Local workers that one process forks, so that they share one import of NumPy, gRPC and Farside.

That process is a new interpreter, never the caller's. Each worker has its own pipes and its own session, as one that is
started alone does. But it is not a child of this process, so its id and its exit status come in lines from its parent.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from importlib.machinery import PathFinder
from typing import IO

from farside.launch.process import KILLED, Command, WorkerProcess, run_command

_NEWS = re.compile(r"(.*)farside (forked|ended) ([0-9]+) (-?[0-9]+)")


def can_fork() -> bool:
    """Only Linux ends a child with its parent and has libraries that bear a fork. Plain pipes would block greenlets."""
    if sys.platform != "linux" or {"gevent.monkey", "eventlet.patcher"} & sys.modules.keys():
        return False
    server = PathFinder.find_spec("farside_server")  # as the workers will find it, which may be in an older release
    folders = (server and server.submodule_search_locations) or []
    return any(os.path.exists(os.path.join(folder, "cli", "forking.py")) for folder in folders)


class Forker(WorkerProcess):
    """The parent of `workers`, which is started before them. It ends when they all have, and they end if it does."""

    def __init__(self, names: Iterable[str], command: Command, token: str, changed: threading.Event) -> None:
        super().__init__("the workers' parent process", command, token, changed)
        self.workers = [_ForkedWorker(name, self, command, token, changed) for name in names]

    @property
    def ready(self) -> bool:
        """Whether the last worker has been forked."""
        return self.workers[-1].pid is not None

    def _spawn(self, command: Command, token: str) -> None:
        with contextlib.ExitStack() as theirs:
            pairs = [worker.open_streams(token, theirs) for worker in self.workers]
            flags = [word for source, sink in pairs for word in ("--fork", str(source), str(sink))]
            self._process = run_command(
                dataclasses.replace(command, argv=[*command.argv, *flags]),
                subprocess.DEVNULL,
                [descriptor for pair in pairs for descriptor in pair],
            )

    def _run(self, command: Command, token: str) -> None:
        try:
            super()._run(command, token)
        finally:
            status = self.exit_status
            for worker in self.workers:
                worker.forked.end(KILLED if worker.pid or status is None else status)
            self._changed.set()

    def _keep(self, line: str) -> None:
        if not (news := _NEWS.fullmatch(line)):
            super()._keep(line)
            return
        unfinished_line, event, index, number = news.groups()
        if unfinished_line:
            super()._keep(unfinished_line)
        forked = self.workers[int(index)].forked
        if event == "forked":
            forked.pid = int(number)
        else:
            forked.end(int(number))
        self._changed.set()


class _Forked:
    """What a `Popen` would tell of a forked worker. Its `pid` is 0 until the fork."""

    def __init__(self) -> None:
        self.pid = 0
        self.stdout: IO[bytes] | None = None
        self._status: int | None = None
        self._ended = threading.Event()

    def end(self, status: int) -> None:
        if self._status is None:
            self._status = status
            self._ended.set()

    def poll(self) -> int | None:
        return self._status

    def wait(self, timeout: float | None = None) -> int:
        self._ended.wait(timeout)
        if self._status is None:
            raise subprocess.TimeoutExpired("farside worker", timeout or 0)
        return self._status


class _ForkedWorker(WorkerProcess):
    """Until it is forked, its parent's output and fate are its own."""

    def __init__(self, name: str, parent: Forker, command: Command, token: str, changed: threading.Event) -> None:
        super().__init__(name, command, token, changed)
        self.forked = _Forked()
        self._parent = parent

    @property
    def ready(self) -> bool:
        """Whether it is serving, and its id is known."""
        return super().ready and self.pid is not None

    def output(self) -> str:
        """The last lines that it wrote, or its parent's if that has not forked it or failed to fork another."""
        own = self.pid and (self._parent.ready or self._parent.failure is None)
        return super().output() if own else self._parent.output()

    @property
    def pid(self) -> int | None:
        """Its process id, once it is forked."""
        return self.forked.pid or None

    def open_streams(self, token: str, theirs: contextlib.ExitStack) -> tuple[int, int]:
        """Make its input and its output, and give its own end of each, which `theirs` closes in this process."""
        with self._open_lifeline(token) as stdin:
            source = _above_standard_streams(stdin, theirs)
        reader, writer = os.pipe()
        self.forked.stdout = open(reader, "rb")  # noqa: SIM115 - its thread closes it
        with open(writer, "wb") as stdout:
            return source, _above_standard_streams(stdout, theirs)

    def _spawn(self, command: Command, token: str) -> None:
        self._parent.await_spawn(None)
        self._process = self.forked

    def _signal(self, name: str) -> None:
        if self.pid:
            super()._signal(name)
        else:
            self._parent._signal(name)


def _above_standard_streams(file: IO[bytes], closing: contextlib.ExitStack) -> int:
    """A copy of the descriptor that is not 0, 1 or 2, as it would be in a program that has closed those."""
    import fcntl

    descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
    closing.callback(os.close, descriptor)
    return descriptor
