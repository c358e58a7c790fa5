"""Finding out which path this process would take to a worker, by trying it."""

from __future__ import annotations

import contextlib

from farside.core.addresses import split_address
from farside.core.errors import DeadlineExceededError
from farside.core.waiting import Deadline, in_background
from farside.transport.grpc.calls import GRPC, Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST, locality
from farside.transport.tcp.dial import Obstacle, enter, get_ticket, unanswered
from farside.transport.tcp.pipe import DATA_PORT


def survey(dialer: Dialer, address: str, deadline: Deadline) -> tuple[str, str]:
    """The path's name, and why it is not a faster one. The name is empty if the worker does not say in time."""
    here = locality(split_address(address)[1])
    with contextlib.closing(Channel(dialer, address)) as channel:
        asking = in_background(lambda: get_ticket(channel.call, address, dialer.terms, here))
        try:
            ticket = asking.result(deadline, "a ticket")
        except (Obstacle, DeadlineExceededError):
            return "", ""
    if ticket.local:
        return ONE_HOST, ""
    try:
        in_background(lambda: enter(ticket, address, dialer.terms).close()).result(deadline, "the data port")
    except Obstacle as obstacle:
        return GRPC, obstacle.reason
    except DeadlineExceededError:
        return GRPC, unanswered(ticket)
    return DATA_PORT, NOT_LOCAL
