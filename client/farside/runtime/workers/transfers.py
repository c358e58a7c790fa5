"""Large uploads and downloads, as a user's thread waits for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from farside.core.progress import ProgressBar
from farside.core.traffic import TrafficMeter
from farside.core.waiting import Deadline, in_background
from farside.transport.bulk import Transfer, TransferChannel
from farside.transport.channels import Dialer

T = TypeVar("T")


class Transfers:
    """Those to and from one worker. They have a connection of their own, so that small ops do not wait behind them."""

    def __init__(self, dialer: Dialer, traffic: TrafficMeter) -> None:
        self._dialer = dialer
        self._traffic = traffic
        self._channel: TransferChannel | None = None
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
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _open(self, address: str) -> TransferChannel:
        with self._opening:
            channel = old = self._channel
            if channel is None or channel.address != address:
                channel = self._channel = TransferChannel(self._dialer, address)
        if old is not None and old is not channel:
            old.close()
        return channel
