"""Opening a connection to a worker's data port, and when to try that again."""

from __future__ import annotations

import contextlib
import hmac
import socket
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from farside.core.addresses import split_address
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.transport.faults import Broken, Fault
from farside.transport.pipes import Call
from farside.transport.tcp.pipe import DataPipe
from farside.transport.terms import Terms
from farside_protos import worker_pb2 as pb

Calls: TypeAlias = Callable[[str], Call]  # starts a call to the worker over gRPC, by its method's name

TOO_OLD = "the worker is of a release that has no data port"
_DIAL_SECONDS = 3
_QUIET_SECONDS = 2  # with no pulse, before the worker is asked over gRPC whether it is there


class Pauses(NamedTuple):
    first: float
    longest: float


# A dial that fails holds nothing up, and a cut costs a few round trips. Silence stalls work for seconds, and comes back
# at once on a network that passes only small packets.
_AFTER_CUT, _AFTER_DIAL, _AFTER_SILENCE = Pauses(0.02, 1), Pauses(0.5, 30), Pauses(5, 300)
_AFTER_REFUSAL = Pauses(30, 300)


class Obstacle(Exception):
    """Why the data port cannot be used for now."""

    def __init__(self, reason: str, pauses: Pauses = _AFTER_DIAL) -> None:
        super().__init__(reason)
        self.reason, self.pauses = reason, pauses

    @classmethod
    def ending(cls, pipe: DataPipe) -> Obstacle:
        if pipe.silent:
            return cls("a data connection went silent while gRPC answered; a firewall may drop it", _AFTER_SILENCE)
        return cls("a data connection was cut", _AFTER_CUT)


class Backoff:
    """Pauses that double while obstacles follow each other closely."""

    def __init__(self) -> None:
        self.reason = ""
        self._pause = self._until = 0.0

    def note(self, obstacle: Obstacle) -> None:
        now, (first, longest) = time.monotonic(), obstacle.pauses
        again = now < self._until + max(self._pause, 2 * _DIAL_SECONDS)
        self._pause = min(longest, max(first, 2 * self._pause * again))
        self.reason, self._until = obstacle.reason, max(self._until, now + self._pause)

    def left(self) -> float:
        return max(0.0, self._until - time.monotonic())


def _ask(call: Call, request: pb.TicketRequest) -> pb.Ticket:
    try:
        call.send(request.SerializeToString())
        if (answer := call.receive()) is None:
            raise Broken(Fault.OTHER, "the call ended early")
        return pb.Ticket.FromString(answer)
    finally:
        call.stop()


class Vigil:
    """The patience of a caller.

    A worker sends no pulse while it is frozen or a kernel holds its GIL, and gRPC is the judge of those. So only when
    the worker answers over gRPC, and still nothing comes, is the connection to blame.
    """

    def __init__(self, pipe: DataPipe, calls: Calls) -> None:
        self._pipe, self._calls = pipe, calls
        self.verdict: Broken | None = None  # gRPC's, if the worker did not answer there either

    def __call__(self, seconds: int) -> bool:
        if seconds == _QUIET_SECONDS:
            try:
                call = self._calls("Admit")
                with self._pipe.interrupting(call.stop):
                    _ask(call, pb.TicketRequest())
            except (Broken, FarsideError) as error:
                fault = error.fault if isinstance(error, Broken) else Fault.OTHER
                if not self._pipe.over and fault is not Fault.CROWDED:
                    self.verdict = Broken(fault, str(error))
                    self._pipe.stop()
        return seconds <= _QUIET_SECONDS


def get_ticket(calls: Calls, address: str, terms: Terms, locality: bytes = b"") -> pb.Ticket:
    """Raises `Obstacle` if the worker does not answer. A ticket may have an obstacle of its own."""
    request = pb.TicketRequest(port=split_address(address)[1], tls=terms.context is not None, locality=locality)
    try:
        return _ask(calls("Admit"), request)
    except FailedPreconditionError:  # it does not know the method
        return pb.Ticket(obstacle=TOO_OLD)
    except (Broken, FarsideError) as error:
        raise Obstacle(f"the worker gave no ticket ({error})", _AFTER_CUT) from None


def unanswered(ticket: pb.Ticket) -> str:
    return f"the data port, {ticket.port}, does not answer; a firewall may drop it"


def enter(ticket: pb.Ticket, address: str, terms: Terms) -> DataPipe:
    """A connection that the worker has admitted, and on which it has proved itself. Raises `Obstacle`."""
    if obstacle := terms.obstacle or ticket.obstacle:
        raise Obstacle(obstacle, _AFTER_REFUSAL)
    host = split_address(address)[0]
    try:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection((host, ticket.port), _DIAL_SECONDS))
            connection.sendall(ticket.knock)
            pipe = _wrap(connection, terms, host)
            pipe.send(ticket.secret)
            if not hmac.compare_digest(pipe.receive() or b"", ticket.answer):
                raise TimeoutError if pipe.silent else ConnectionError("it did not take the ticket")
            undo.pop_all()
            return pipe
    except TimeoutError:
        raise Obstacle(unanswered(ticket)) from None
    except (OSError, ValueError, OverflowError) as error:
        raise Obstacle(f"the data port, {ticket.port}, cannot be used ({error})") from None


def _wrap(connection: socket.socket, terms: Terms, host: str) -> DataPipe:
    if terms.context is None:
        return DataPipe(connection, _DIAL_SECONDS.__gt__)
    from farside.transport.tcp.secure import SecurePipe

    pipe = SecurePipe(connection, _DIAL_SECONDS.__gt__, terms.context, terms.server_name or host)
    pipe.shake_hands()
    return pipe
