"""One process that has made a worker's imports, and forks several workers from them.

It stays as their parent, since only a parent learns an exit status. On its standard output it tells the launcher
`farside forked INDEX PID` and `farside ended INDEX STATUS`. Nothing of gRPC but its modules may exist yet, and plug-ins
and back ends are loaded by each worker for itself.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from farside_server.cli.daemon import die_with_parent


def fork_workers(streams: Sequence[tuple[int, int]]) -> None:
    """Fork a worker for each pair of descriptors, its standard input and its output. Returns only in the workers."""
    parent = os.getpid()
    workers: dict[int, int] = {}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the launcher ignores it, no status would be kept
    sys.stdout.flush()
    sys.stderr.flush()
    for index, (source, sink) in enumerate(streams):
        if (pid := os.fork()) == 0:
            _become_worker(parent, streams[index:])
            return
        os.close(source)
        os.close(sink)
        workers[pid] = index
        _tell("forked", index, pid)
    _supervise(workers)


def _become_worker(parent: int, streams: Sequence[tuple[int, int]]) -> None:
    """The first of `streams` are this worker's, and the rest are those of workers still to come."""
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    os.setsid()
    source, sink = streams[0]
    os.dup2(source, 0)
    os.dup2(sink, 1)
    os.dup2(sink, 2)
    for source, sink in streams:
        os.close(source)
        os.close(sink)
    if legacy := sys.modules.get("numpy.random"):
        legacy.seed()  # or the plug-ins of all workers would draw the same numbers; Python's `random` sees to itself


def _supervise(workers: dict[int, int]) -> NoReturn:
    def pass_on(*_: object) -> None:
        """To end here would kill the workers, which should drain."""
        for pid in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    while workers:
        pid, status = os.wait()
        if pid in workers:
            _tell("ended", workers.pop(pid), os.waitstatus_to_exitcode(status))
    os._exit(0)


def _tell(event: str, index: int, number: int) -> None:
    os.write(1, f"farside {event} {index} {number}\n".encode())
