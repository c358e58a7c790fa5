"""Finding out which path this process would take to a worker, by trying it."""

from __future__ import annotations

import contextlib
import threading

from farside.core.addresses import split_address
from farside.transport.grpc.calls import GRPC, Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST, locality
from farside.transport.tcp.dial import Obstacle, enter, get_ticket, unanswered
from farside.transport.tcp.pipe import DATA_PORT


def survey(dialer: Dialer, address: str, seconds: float) -> tuple[str, str]:
    """The path's name, and why it is not a faster one. The name is empty if the worker does not say in that time."""
    found = "", ""

    def look() -> None:
        nonlocal found
        try:
            ticket = get_ticket(channel.call, address, dialer.terms, locality(split_address(address)[1]))
            if not ticket.local:
                found = GRPC, unanswered(ticket)
                enter(ticket, address, dialer.terms).close()
            found = (ONE_HOST, "") if ticket.local else (DATA_PORT, NOT_LOCAL)
        except Obstacle as obstacle:
            found = (GRPC, obstacle.reason) if found[0] else found

    with contextlib.closing(Channel(dialer, address)) as channel:
        thread = threading.Thread(target=look, name="farside dial", daemon=True)
        thread.start()
        thread.join(min(seconds, threading.TIMEOUT_MAX))
        return found
