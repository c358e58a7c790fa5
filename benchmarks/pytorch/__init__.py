"""A torch device for each peer. torch has room for one foreign device type, so a process opens only one kind."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.tools.children import Child, proxy

_RGPU_PORT = 9720  # The job has a network of its own.


@contextlib.contextmanager
def device_of(peer: str, delay: float | None = None) -> Iterator[str]:
    """With a `delay`, the traffic passes a proxy that holds it for so many seconds each way."""
    with contextlib.ExitStack() as stack:
        if peer == "pytorch-local":
            yield "cpu"
            return
        address = (_farside_worker if peer == "pytorch-farside" else _rgpu_server)(stack)
        if delay is not None:
            address = stack.enter_context(proxy(address, delay)).address
        if peer == "pytorch-farside":
            import farside as far
            import farside.torch

            stack.enter_context(far.connect([address]))
            yield "farside"
        else:
            os.environ["RGPU_OPSERVER"] = address
            import rgpu  # noqa: F401

            yield "rgpu"


def _farside_worker(stack: contextlib.ExitStack) -> str:
    flags = ("--listen", "127.0.0.1:0", "--backend", "torch", "--log-level", "warning")
    return stack.enter_context(Child("farside_server", "worker", *flags)).address


def _rgpu_server(stack: contextlib.ExitStack) -> str:
    command = [sys.executable, "-m", "rgpu.server", "--device", "cpu", "--port", str(_RGPU_PORT)]
    server = stack.enter_context(subprocess.Popen(command, env={"OMP_WAIT_POLICY": "passive", **os.environ}))
    stack.callback(server.kill)
    while server.poll() is None:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", _RGPU_PORT)):
            return f"127.0.0.1:{_RGPU_PORT}"
        time.sleep(0.1)
    raise RuntimeError(f"rgpu's server ended with status {server.returncode}")
