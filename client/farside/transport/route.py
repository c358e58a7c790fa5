"""The connections on which this process makes transfers with one worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from farside.core.addresses import split_address
from farside.transport.grpc.calls import Channel
from farside.transport.grpc.channels import Dialer
from farside.transport.local.locality import locality
from farside.transport.local.ring import MIN_SHARED_BYTES
from farside.transport.pipes import Call


class Route:
    """They are apart from any session's stream, so that small ops do not wait behind a large tensor."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self.address = address
        self._channel = Channel(dialer, address)

    def locality(self, nbytes: int) -> bytes:
        """What asks the worker for shared memory, if that is worth it for a tensor of this size."""
        return locality(split_address(self.address)[1]) if nbytes >= MIN_SHARED_BYTES else b""

    def deliver(self, parcel: bytes) -> bytes:
        return self._channel.ask("Deliver", parcel)

    @contextlib.contextmanager
    def call(self, method: str) -> Iterator[Call]:
        call = self._channel.call(method)
        try:
            yield call
        finally:
            call.stop()

    def close(self) -> None:
        """End the calls in progress too."""
        self._channel.close()
