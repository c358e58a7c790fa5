"""The life of a worker process: its ready line, what stops it, and the bounds on how long stopping takes.

SIGTERM, SIGINT and, for a launched worker, the end of standard input each start a drain. Three bounds follow in turn:
`Server.stop` gives up on running work; a thread leaves by force if `stop` itself is stuck; and if a kernel holds the
GIL, so that no Python code can run here, another process kills this one: the launcher if it is the parent, or else
`watchdog.py`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, NoReturn, Self

if TYPE_CHECKING:
    from farside_server.server import Server

_log = logging.getLogger("farside.worker")
_MARGIN_SECONDS = 1.5  # between one bound and the next
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """On Linux, have the kernel kill this process when its parent ends, which works even while it is suspended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


class Daemon:
    """Takes over the process's signals on entry, and ends the process when `serve` is done."""

    def __init__(self, drain_timeout: float, *, launched: bool, parent_kills: bool) -> None:
        self.launcher_token: str | None = None
        self._drain_timeout = drain_timeout
        self._launched = launched
        self._parent_kills = parent_kills
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._serving = False
        self._signalled = False
        # A pipe, since a signal handler must not take a lock that the code it interrupts may hold.
        self._reasons, self._add_reason = os.pipe()

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        if self._launched:
            self.launcher_token = sys.stdin.buffer.readline().decode().strip()
            if not self.launcher_token:
                raise SystemExit("farside: error: the launcher sent no token on standard input")
            threading.Thread(target=self._follow_lifeline, name="farside lifeline", daemon=True).start()
        if not self._parent_kills:
            self._start_watchdog()
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismiss_watchdog()

    def serve(self, server: Server) -> NoReturn:
        """Start `server`, announce it, and drain it when told to stop."""
        from farside_server.execution.heap import limit_arenas

        limit_arenas(server._worker.config.memory_limit)
        server.start()
        self._serving = True
        # Launchers read the line's first two words and its last three, so a note can stand only between them.
        note = server._confined_to and f"(bound to {server._confined_to}, for this machine only)"
        with contextlib.suppress(OSError):
            print(*filter(None, ["farside worker", server.name, note, "listening on", server.target]), flush=True)
        reason = os.read(self._reasons, 100).decode()
        threading.Thread(target=self._exit_when_overdue, name="farside deadline", daemon=True).start()
        _log.info("%s: stopping within %g s", reason, self._drain_timeout)
        server.stop(grace=self._drain_timeout)
        self._exit()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C means "now". A second SIGTERM does not: supervisors send one to a process and to its group.
        if not self._serving or (self._signalled and number == signal.SIGINT):
            self._exit()
        self._signalled = True
        os.write(self._add_reason, signal.Signals(number).name.encode())

    def _follow_lifeline(self) -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 4096):
                pass
        if not self._serving:
            self._exit()
        os.write(self._add_reason, b"the launcher has let go")

    def _exit_when_overdue(self) -> None:
        time.sleep(self._drain_timeout + _MARGIN_SECONDS)
        _log.warning("work is still running after the drain timeout; leaving without it")
        self._exit()

    def _exit(self) -> NoReturn:
        # Not `sys.exit`, which would wait for any thread that is inside a kernel.
        try:
            self._dismiss_watchdog()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(0)

    def _start_watchdog(self) -> None:
        script = os.path.join(os.path.dirname(__file__), "watchdog.py")
        patience = self._drain_timeout + 2 * _MARGIN_SECONDS
        lifeline = [os.dup(0)] if self._launched else []
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", script, *map(str, [os.getpid(), patience, *lifeline])],
            pass_fds=lifeline,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._watchdog.stdin is not None
        os.set_blocking(self._watchdog.stdin.fileno(), False)
        signal.set_wakeup_fd(self._watchdog.stdin.fileno(), warn_on_full_buffer=False)

    def _dismiss_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watchdog.wait(1.0)
