"""Loopback ports, and the processes behind them."""

from __future__ import annotations

import contextlib
import socket


def free_addresses(count: int) -> list[str]:
    """For peers that cannot pick their own. Nothing else runs in a job's namespace, so the ports stay free."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def pid_at(address: str) -> int:
    import psutil

    for connection in psutil.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port_of(address),) and connection.pid:
            return int(connection.pid)
    raise LookupError(f"no process listens at {address}")
