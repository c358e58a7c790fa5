"""Asking a worker to describe itself, without opening a session."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from farside.transport.faults import Broken, Fault
from farside.transport.grpc.channels import Dialer, diagnose

INSIGHT_SERVICE = "farside.Insight"


def probe_seconds(dialer: Dialer) -> float:
    """Long enough for a ping to be sent and missed, so that a frozen worker is not taken for a busy one."""
    return 1.5 * dialer.heartbeat_timeout


class Probe:
    """One connection to a worker, for any number of questions. Closing it ends a question that is under way."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._dialer = dialer
        self._channel = dialer.channel(address)
        self._method: Any = self._channel.stream_unary(f"/{INSIGHT_SERVICE}/Describe")

    def ask(self) -> bytes | None:
        """An encoded `Description`, or None if the worker answers pings but is too busy to answer in time.

        Raises `Broken` if it cannot be reached, or the error with which it refused.
        """
        connected = threading.Event()

        def request() -> Iterator[bytes]:
            yield b""
            connected.set()  # gRPC asks for more only once the last message is written

        try:
            return bytes(self._method(request(), metadata=self._dialer.metadata, timeout=probe_seconds(self._dialer)))
        except ValueError:
            raise Broken(Fault.OTHER, "the connection was closed") from None
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                raise diagnose(error) from None
            if not connected.is_set():
                raise Broken(Fault.SILENT, "no answer") from None
            return None

    def close(self) -> None:
        self._channel.close()


def probe(dialer: Dialer, address: str) -> bytes | None:
    """`Probe.ask`, on a connection of its own."""
    with contextlib.closing(Probe(dialer, address)) as once:
        return once.ask()
