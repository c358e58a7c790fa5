"""One launched worker, seen through the three standard streams of the command that runs it.

That is all that ssh and srun pass on, so it is the whole protocol: the token is the first line of standard input, the
end of standard input tells the worker to stop, and the worker prints a line with its address when it is ready.

A thread starts the command and lives until the command ends, reading its output so that the pipe never fills. Linux's
parent-death signal follows the thread that made a process, so it must be this thread and not the caller's.
"""

from __future__ import annotations

import collections
import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from farside.core.system import POSIX

_log = logging.getLogger("farside.launch")
READY = re.compile(r"farside worker .*listening on (\S+:[0-9]+)$")
KILLED = -9  # the exit status after SIGKILL
_KEPT_LINES = 40
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class Command:
    """How to run one worker.

    `host` is the name that others dial, where it is not the one that the worker binds. `gateway` names a server that
    the command logs in to, which only so many may do at a time. `place` is the machine, as messages call it.
    """

    argv: Sequence[str]
    env: Mapping[str, str] | None = None
    host: str | None = None
    gateway: str | None = None
    place: str | None = None


class _Process(Protocol):
    """A `Popen`, or what stands for one."""

    pid: int
    stdout: IO[bytes] | None

    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...


class WorkerProcess:
    """A worker's command. `changed` is set when it becomes ready or ends.

    A command that is not one worker, such as a tunnel, overrides `_read` and `ready`.
    """

    def __init__(self, name: str, command: Command, token: str, changed: threading.Event) -> None:
        self.name = name
        self.gateway = command.gateway
        self.address: str | None = None
        self._changed = changed
        self._process: _Process | None = None
        self._lifeline: IO[bytes] | None = None
        self._lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._spawned = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(command, token), name=f"farside {name}", daemon=True)

    def start(self) -> None:
        """Begin to start the command, without waiting for it."""
        self._thread.start()

    def await_spawn(self, timeout: float | None) -> None:
        """If `start` has been called, wait until the command runs or cannot."""
        if self.started:
            self._spawned.wait(timeout)

    @property
    def started(self) -> bool:
        """Whether `start` has been called."""
        return self._thread.ident is not None

    @property
    def ready(self) -> bool:
        """Whether the command has said that it is serving."""
        return self.address is not None

    @property
    def failure(self) -> int | None:
        """The exit status of what has ended, which while starting is a failure."""
        return self.exit_status

    @property
    def pid(self) -> int | None:
        """The command's process id, once it has one."""
        return self._process.pid if self._process else None

    @property
    def exit_status(self) -> int | None:
        """None while the command runs; negative for a signal; 127 if it could not be run."""
        if not self._spawned.is_set():
            return None
        return self._process.poll() if self._process else 127

    def output(self) -> str:
        """The last lines that the worker wrote, indented to stand under a message."""
        if self.failure is not None and threading.current_thread() is not self._thread:
            self._thread.join(1.0)  # its last words may arrive after the news of its end
        return "\n".join(f"    {line}" for line in self._lines.copy()) or "    (nothing)"

    def ask_to_stop(self) -> None:
        """Have the worker drain and exit, even if it is suspended."""
        self._stopping = True
        self.await_spawn(None)
        self.drop_lifeline()
        self._signal("SIGCONT")
        if not self.ready:
            self._signal("SIGTERM")

    def reap(self, timeout: float) -> None:
        """Wait for the command to end, and kill it and its children after `timeout` seconds or on an interrupt."""
        if self._process is None:
            return
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        finally:
            self._signal("SIGKILL")
            self._process.wait()
        self._thread.join(1.0)

    def drop_lifeline(self) -> None:
        """Close this process's end of the worker's standard input."""
        if self._lifeline is not None:
            self._lifeline.close()

    def _read(self, line: str) -> bool:
        """Take note of a line written while starting. True if it was meant for the launcher and not for people."""
        if ready := READY.search(line):
            self.address = ready[1]
        return bool(ready)

    def _keep(self, line: str) -> None:
        self._lines.append(line)
        _log.info("%s: %s", self.name, line)

    def _signal(self, name: str) -> None:
        if self._process is not None and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if POSIX:
                    os.killpg(self._process.pid, signal.Signals[name])
                elif name != "SIGCONT":
                    assert isinstance(self._process, subprocess.Popen)
                    self._process.terminate()

    def _run(self, command: Command, token: str) -> None:
        try:
            self._spawn(command, token)
        except Exception as error:
            self._lines.append(f"cannot run {command.argv[0]}: {error}")
        finally:
            self._spawned.set()
        if self._process is not None:
            self._follow(self._process)
        self._changed.set()

    def _spawn(self, command: Command, token: str) -> None:
        with self._open_lifeline(token) as stdin:
            self._process = run_command(command, stdin)

    def _open_lifeline(self, token: str) -> IO[bytes]:
        """Make the worker's standard input, with the token in it, and give the worker's end."""
        reader, writer = os.pipe()
        self._lifeline = open(writer, "wb", buffering=0)  # noqa: SIM115 - open for as long as the worker should live
        self._lifeline.write(f"{token}\n".encode())
        return open(reader, "rb", buffering=0)

    def _follow(self, process: _Process) -> None:
        with process.stdout or io.BytesIO() as stream:
            while chunk := stream.readline(_LONGEST_LINE):
                line = chunk.decode(errors="replace").rstrip()
                if not self.ready and self._read(line):
                    self._changed.set()
                else:
                    self._keep(line)
        status = process.wait()
        if self.ready and not self._stopping and status not in (0, KILLED):
            _log.warning("%s crashed (%s). It wrote:\n%s", self.name, describe_exit(status), self.output())


def run_command(command: Command, stdin: IO[bytes] | int, descriptors: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """A session of its own, or on Windows a group, keeps the terminal's Ctrl-C away from it."""
    return subprocess.Popen(
        command.argv,
        env=command.env,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def describe_exit(status: int) -> str:
    """An exit status in words."""
    return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
