"""What a worker can offer a caller beside gRPC."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from google.protobuf.message import DecodeError

from farside.transport.local import shortcut
from farside.transport.local.locality import ONE_HOST, locality
from farside.transport.local.ring import Loan, RingPool
from farside.transport.pipes import Call
from farside.transport.tcp.pipe import DATA_PORT
from farside_protos import worker_pb2 as pb
from farside_server.rpc.data_port import DataPort

_CLOSING_SECONDS = 0.5


class Transports:
    def __init__(self) -> None:
        self.port = 0  # gRPC's, once it is bound
        self.data_port: DataPort | None = None
        self.obstacle = "the worker has its data port turned off"  # if there is none
        self._rings = RingPool()

    def names(self) -> list[str]:
        return [name for name, has in ((ONE_HOST, locality(self.port)), (DATA_PORT, self.data_port)) if has]

    def _is_local(self, theirs: bytes) -> bool:
        return bool(theirs) and theirs == locality(self.port)

    def offer_shortcut(self, theirs: bytes) -> shortcut.Offer | None:
        """A socket for a session's messages, if the caller's locality is this worker's."""
        with contextlib.suppress(OSError):
            return shortcut.Offer() if self._is_local(theirs) else None
        return None

    def lend_ring(self, theirs: bytes, finished: Callable[[], bool]) -> AbstractContextManager[Loan | None]:
        """Shared memory for one transfer, if the caller's locality is this worker's."""
        return self._rings.lend(finished) if self._is_local(theirs) else contextlib.nullcontext()

    def admit(self, call: Call) -> None:
        """Answer a request for a ticket."""
        with contextlib.suppress(DecodeError):
            request = pb.TicketRequest.FromString(call.receive() or b"")
            ticket = pb.Ticket(local=self._is_local(request.locality))
            if self.data_port is None:
                ticket.obstacle = self.obstacle
            elif request.port != self.port:
                ticket.obstacle = f"the worker is on port {self.port}, and was reached through a proxy or a tunnel"
            elif request.tls != self.data_port.secure:
                ticket.obstacle = "only one end uses TLS, so there is a proxy between them"
            else:
                ticket.MergeFrom(self.data_port.issue())
            call.send(ticket.SerializeToString())

    def tidy(self) -> None:
        self._rings.trim()

    def close(self) -> None:
        if self.data_port is not None:
            self.data_port.close(_CLOSING_SECONDS)
            self.data_port = None
        self._rings.trim(0)
