"""Running a command where it can reach nothing and leave nothing.

Some peers listen on every interface with no credentials, or start daemons that outlive their client. So a job gets a
network namespace with only loopback, a /dev/shm of its own, and a process namespace, which the kernel empties when the
job ends.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.runner.environments import ROOT

_SET_UP = """
set -e
ip link set lo up
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf  # torch would try the machine's name servers
"$@"
exit  # the shell stays as process 1, to reap orphans
"""
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then takes loopback and looks for no route out
    # Monarch's tracing and metrics would slow every message.
    "ENABLE_OTEL_METRICS": "false",
    "ENABLE_OTEL_TRACING": "false",
    "ENABLE_RECORDER_TRACING": "false",
    "MONARCH_FILE_LOG": "error",
    "MONARCH_PYTHON_LOG_TRACING": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "SCIPY_ARRAY_API": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(ROOT),
}
_UNSET = {
    "PYTHONDONTWRITEBYTECODE",  # without cached bytecode, a checkout would start more slowly than an installed package
    "TF_CONFIG",
    "RAY_ADDRESS",
    "DASK_SCHEDULER_ADDRESS",
    "FARSIDE_SHARED_MEMORY",
    "FARSIDE_DATA_PORT",
}


def _isolated(command: Sequence[str | Path]) -> list[str | Path]:
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, "sh", "-c", _SET_UP, "sh", *command]


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _UNSET and "proxy" not in name.lower()}
    return {**kept, **_ENVIRONMENT, "PATH": f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"}


def obstacle() -> str | None:
    """Why this machine cannot make a sandbox, if it cannot."""
    try:
        probe = subprocess.run(_isolated(["true"]), env=_environment(), capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return f"{probe.stderr.strip()} (status {probe.returncode})" if probe.returncode else None


def run(command: Sequence[str | Path], log: Path, limit: float) -> str | None:
    """Run a command with its output in `log`, and say how it failed, if it did."""
    with log.open("w") as output, tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True) as scratch:
        process = subprocess.Popen(
            _isolated(command),
            cwd=scratch,
            env={**_environment(), "TMPDIR": scratch, "HOME": scratch},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            return f"no end after {limit:g} s"
        finally:
            process.kill()
            process.wait()
    return f"exit status {status}" if status else None
