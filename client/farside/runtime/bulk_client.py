"""Large uploads and downloads, as a user's thread waits for them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import UnavailableError
from farside.core.progress import ProgressBar
from farside.core.waiting import Deadline, in_background
from farside.core.wire.codec import decode_layout, encode_value
from farside.runtime.link import Link
from farside.transport.bulk import Transfer, TransferChannel
from farside.transport.channels import Broken, Dialer
from farside_protos import worker_pb2 as pb

T = TypeVar("T")


class BulkClient:
    """Uses a connection of its own, so that small ops do not queue behind a large tensor."""

    def __init__(self, link: Link, dialer: Dialer) -> None:
        self._link = link
        self._dialer = dialer
        self._channel: TransferChannel | None = None
        self._opening = threading.Lock()
        self.next_ticket = itertools.count(1).__next__

    def abort(self) -> None:
        """End the transfers in progress and close their connection."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def upload(self, session: bytes, ticket: int, array: Array, deadline: Deadline) -> None:
        """Leave an array on the worker under a ticket. It is read in place, so this returns when it is all sent."""
        header = pb.PutHeader(session=session, ticket=ticket, spec=encode_value(array, with_data=False).spec)
        self._run(lambda transfer: transfer.put(header, array), deadline, "upload", array.nbytes)

    def download(self, session: bytes, queue: int, tensor: int, spec: pb.Spec, deadline: Deadline) -> Array:
        shape, dtype, nbytes = decode_layout(spec)
        request = pb.GetRequest(session=session, queue=queue, tensor=tensor)
        return self._run(lambda transfer: transfer.get(request, np.empty(shape, dtype)), deadline, "download", nbytes)

    def _open(self) -> TransferChannel:
        link = self._link
        if link.down is not None:
            raise UnavailableError(link.down)
        with self._opening:
            channel = self._channel
            if channel is None or channel.address != link.address:
                self.abort()
                channel = self._channel = TransferChannel(self._dialer, link.address)
            return channel

    def _run(self, work: Callable[[Transfer], T], deadline: Deadline, what: str, nbytes: int) -> T:
        link = self._link
        transfer = Transfer(self._open, link.cluster.traffic, self._dialer.heartbeat_timeout)
        bar = ProgressBar(what, nbytes)
        try:
            promise = in_background(lambda: work(transfer))
            return promise.result(deadline, f"the {what}", lambda: bar.show(min(nbytes, transfer.furthest)))
        except Broken as broken:
            link.cluster.check_open()
            raise UnavailableError(link.down or link.describe(f"broke off the {what}: {broken.reason}")) from None
        finally:
            transfer.cancel()
            bar.erase()
