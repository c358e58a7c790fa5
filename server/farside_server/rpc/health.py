"""The standard gRPC health service, as functions from bytes to bytes.

Anyone may call it, and an open call holds a thread. So each call takes one of a fixed number of seats, which the
servicer's pool has room for beside all else: whatever callers do here, sessions and transfers go on.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Protocol

from google.protobuf.message import DecodeError

from farside.core.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from farside.transport.grpc.channels import SERVICE

HEALTH_SERVICE = "grpc.health.v1.Health"
MAX_WATCHES = 64
MAX_UNASKED = 128  # calls whose request has not arrived yet
_ASKING_SECONDS = 2.0  # after which such a call makes way for others
_SERVICES = ("", SERVICE)


class OpenCall(Protocol):
    def cancel(self) -> object: ...
    def add_callback(self, callback: object, /) -> bool: ...


class Health:
    def __init__(self) -> None:
        self._draining = False
        self._lock = threading.Lock()
        self._unasked: dict[OpenCall, float] = {}
        self._watches: set[SimpleQueue[bool]] = set()  # each is given True for news, False when its call has ended
        self._uninformed: set[SimpleQueue[bool]] = set()

    @property
    def informing(self) -> bool:
        """Whether a watcher has yet to be sent the news that the worker is draining."""
        return bool(self._uninformed)

    def begin_draining(self) -> None:
        with self._lock:
            self._draining = True
            self._uninformed = set(self._watches)
            for watch in self._watches:
                watch.put(True)

    def check(self, requests: Iterator[bytes], call: OpenCall) -> bytes:
        service = self._service(requests, call)
        if service not in _SERVICES:
            raise NotFoundError(f"there is no such service; ask for '' or {SERVICE!r}")
        return self._status(service)

    def watch(self, requests: Iterator[bytes], call: OpenCall) -> Iterator[bytes]:
        service = self._service(requests, call)
        watch: SimpleQueue[bool] = SimpleQueue()
        with self._lock:
            if len(self._watches) >= MAX_WATCHES:
                raise ResourceExhaustedError(f"{MAX_WATCHES} callers watch this worker already; poll with Check")
            self._watches.add(watch)
            told = self._status(service)
        if not call.add_callback(lambda: self._leave(watch)):
            self._leave(watch)
        yield told
        while watch.get():
            if (status := self._status(service)) != told:
                yield (told := status)
            self._uninformed.discard(watch)

    def _leave(self, watch: SimpleQueue[bool]) -> None:
        with self._lock:
            self._watches.discard(watch)
            self._uninformed.discard(watch)
        watch.put(False)

    def _status(self, service: str) -> bytes:
        from grpc_health.v1.health_pb2 import HealthCheckResponse

        status = "SERVICE_UNKNOWN" if service not in _SERVICES else "NOT_SERVING" if self._draining else "SERVING"
        return bytes(HealthCheckResponse(status=status).SerializeToString())

    def _service(self, requests: Iterator[bytes], call: OpenCall) -> str:
        """Wait for a call's request, and give the service that it asks about."""
        from grpc_health.v1.health_pb2 import HealthCheckRequest

        now = time.monotonic()
        with self._lock:
            stale = [other for other, since in self._unasked.items() if now - since > _ASKING_SECONDS]
            for other in stale:
                del self._unasked[other]
            if len(self._unasked) >= MAX_UNASKED:
                raise ResourceExhaustedError("too many health checks at once")
            self._unasked[call] = now
        for other in stale:
            other.cancel()
        try:
            service = str(HealthCheckRequest.FromString(next(requests, b"")).service)
        except DecodeError:
            raise InvalidArgumentError("the request is malformed") from None
        finally:
            with self._lock:
                self._unasked.pop(call, None)
        return service[:100]  # a watch keeps it, and a longer one is unknown either way
