"""Large uploads and downloads, as a user's thread waits for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from farside.core.progress import ProgressBar
from farside.core.traffic import TrafficMeter
from farside.core.waiting import Deadline, in_background
from farside.transport.grpc.channels import Dialer
from farside.transport.route import Route
from farside.transport.transfer import Transfer

T = TypeVar("T")


class Transfers:
    """Those to and from one worker."""

    def __init__(self, dialer: Dialer, traffic: TrafficMeter) -> None:
        self._dialer = dialer
        self._traffic = traffic
        self._route: Route | None = None
        self._opening = threading.Lock()

    def run(
        self, what: str, nbytes: int, address: Callable[[], str], work: Callable[[Transfer], T], deadline: Deadline
    ) -> T:
        """Raises `Broken` if it has to give up. `address` is asked before each try, and may raise to end them."""
        transfer = Transfer(lambda: self._open(address()), self._traffic, self._dialer.heartbeat_timeout)
        bar = ProgressBar(what, nbytes)
        try:
            promise = in_background(lambda: work(transfer))
            return promise.result(deadline, f"the {what}", lambda: bar.show(min(nbytes, transfer.furthest)))
        finally:
            transfer.cancel()
            bar.erase()

    def abort(self) -> None:
        """End the transfers in progress and close their connection."""
        route, self._route = self._route, None
        if route is not None:
            route.close()

    def _open(self, address: str) -> Route:
        with self._opening:
            route = old = self._route
            if route is None or route.address != address:
                route = self._route = Route(self._dialer, address)
        if old is not None and old is not route:
            old.close()
        return route
