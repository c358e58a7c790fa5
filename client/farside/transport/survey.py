"""Finding out which path this process would take to a worker, by trying it."""

from __future__ import annotations

import contextlib
import threading

from farside.core.addresses import split_address
from farside.transport.grpc.calls import GRPC, Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local.locality import NOT_LOCAL, ONE_HOST, locality
from farside.transport.pipes import Call
from farside.transport.tcp.dial import Obstacle, enter, get_ticket
from farside.transport.tcp.pipe import DATA_PORT


def survey(dialer: Dialer, address: str) -> tuple[str, str]:
    """The path's name, and why it is not a faster one. The name is empty if the worker does not say in time."""
    with contextlib.closing(Channel(dialer, address)) as channel:

        def impatient_call(method: str) -> Call:
            call = channel.call(method)
            timer = threading.Timer(min(dialer.heartbeat_timeout, threading.TIMEOUT_MAX), call.stop)
            timer.daemon = True
            call.when_over(timer.cancel)
            timer.start()
            return call

        try:
            ticket = get_ticket(impatient_call, address, dialer.terms, locality(split_address(address)[1]))
        except Obstacle:
            return "", ""
    if ticket.local:
        return ONE_HOST, ""
    try:
        enter(ticket, address, dialer.terms).close()
    except Obstacle as obstacle:
        return GRPC, obstacle.reason
    return DATA_PORT, NOT_LOCAL
