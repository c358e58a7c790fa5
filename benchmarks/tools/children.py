"""Child processes that a workload starts, signals and restarts."""

from __future__ import annotations

import os
import subprocess
import sys
from typing import Self


class Child:
    """`python -m module ...`, which is ready once it prints a line that ends in its address."""

    def __init__(self, module: str, *arguments: str, **environment: str) -> None:
        self._command = [sys.executable, "-m", module, *arguments]
        self._environment = {**os.environ, **environment}
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env=self._environment, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout is not None
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{' '.join(self._command)} ended with status {self.process.wait()} before it was ready")
        self.address = line.split()[-1]

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def daemon(address: str, *flags: str, **environment: str) -> Child:
    """A Farside worker. For those that need no special treatment there is `LocalCluster`."""
    flags = ("--listen", address, "--threads", "1", "--log-level", "warning", *flags)
    return Child("farside_server", "worker", *flags, **environment)


def proxy(target: str, delay: float) -> Child:
    return Child("benchmarks.tools.proxy", target, str(delay))
