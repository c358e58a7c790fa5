"""`farside up`: a local cluster in the foreground, and the two files through which other processes find it.

The token file is locked for as long as the command runs, which tells a live cluster's files from those that a killed
one left behind. The cluster file appears last and whole, so a script may wait for it.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from farside.core.config.syntax import SYNTAX_BY_SUFFIX
from farside.core.errors import AlreadyExistsError, InvalidArgumentError, UnavailableError
from farside.launch.local import LocalCluster
from farside.launch.process import describe_exit

_SIGNATURE = {"written_by": "farside up"}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(workers: int, cluster_file: str, options: Mapping[str, Any]) -> None:
    """Serve until a signal says to stop, or until no worker is left."""
    path = Path(cluster_file).expanduser()
    if not path.name or SYNTAX_BY_SUFFIX.get(path.suffix.lower(), "JSON") not in ("JSON", "YAML"):
        raise InvalidArgumentError(
            f"--cluster-file is written as JSON, so {cluster_file!r} will not do; end it in .json"
        )
    token_path = path.with_name(f"{path.name}.token")
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as `nohup` leaves it
            signal.signal(number, _stop)
    with _claim(path, token_path) as token_file, LocalCluster(workers, **options) as cluster:
        try:
            _publish(cluster, path, token_path, token_file)
            for worker in cluster._workers.values():
                print(f"{worker.name} listening on {worker.address}")
            print(f"Ready: connect with farside.connect({str(path)!r}). Ctrl-C stops the workers.", flush=True)
            _watch(cluster)
        finally:
            if _is_ours(path):
                path.unlink()


def _stop(*_: object) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # stopping takes a few seconds at most, and must remove the files
    sys.exit(0)


@contextlib.contextmanager
def _claim(path: Path, token_path: Path) -> Iterator[TextIO]:
    """The token file, empty, locked and private. Only files that this command wrote are ever replaced."""
    stale = _is_ours(path)
    if os.path.lexists(path) and not stale:
        raise AlreadyExistsError(f"{path} exists and `farside up` did not write it; choose another --cluster-file")
    try:
        descriptor = os.open(token_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise _unwritable(token_path, error) from None
    with open(descriptor, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyExistsError(
                f"another `farside up` is serving {path}; stop it, or choose another --cluster-file"
            ) from None
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077 or (status.st_size and not stale):
            raise AlreadyExistsError(f"{token_path} is in the way; remove it, or choose another --cluster-file")
        try:
            file.truncate()
            path.unlink(missing_ok=True)
            yield file
        finally:
            token_path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    try:
        return path.is_file() and bool(_SIGNATURE.items() <= json.loads(path.read_bytes()).items())
    except (OSError, ValueError, AttributeError):
        return False


def _publish(cluster: LocalCluster, path: Path, token_path: Path, token_file: TextIO) -> None:
    jobs = {job: list(tasks.values()) for job, tasks in cluster.cluster.items()}
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        print(cluster.token, file=token_file, flush=True)
        with draft.open("x") as file:
            print(json.dumps({"cluster": jobs, "token_file": token_path.name, **_SIGNATURE}, indent=2), file=file)
        draft.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        draft.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot write {path}: {error.strerror}; choose another --cluster-file")


def _watch(cluster: LocalCluster) -> None:
    running = list(cluster._workers.values())
    while running:
        time.sleep(0.2)
        for worker in running.copy():
            if (status := worker.exit_status) is not None:
                running.remove(worker)
                print(f"farside: {worker.name} has ended ({describe_exit(status)})", file=sys.stderr)
    raise UnavailableError("every worker has ended")
