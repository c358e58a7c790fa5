"""The gRPC face of a worker: it checks the token, hands bytes to the worker and sends back what that gives."""

from __future__ import annotations

import contextlib
import functools
import hmac
import importlib
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError, NotFoundError, ResourceExhaustedError
from farside.transport.credentials import TLS, TOKEN_KEY, read_pem
from farside.transport.grpc.calls import IncomingCall
from farside.transport.grpc.channels import SERVICE
from farside.transport.grpc.options import server_options
from farside.transport.grpc.probe import INSIGHT_SERVICE
from farside.transport.pipes import Call
from farside.transport.tcp.pipe import DataPipe
from farside_server.rpc.health import HEALTH_SERVICE, MAX_UNASKED, MAX_WATCHES, Health
from farside_server.rpc.streams import Streams
from farside_server.rpc.transfers import Transfers
from farside_server.rpc.transports import Transports
from farside_server.sessions.worker import Worker

_log = logging.getLogger("farside.worker")

# Each open stream holds a thread of the pool. Every kind of stream is capped, and the pool has room for all of
# them, for streams that a resumed one has just replaced, and for short calls, which therefore never starve.
MAX_TRANSFERS = 32
MAX_REFLECTIONS = 16
_SPARE_THREADS = 32
_COMPLAINT_INTERVAL = 10.0
# The two versions of reflection differ only in name.
_REFLECTION_SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")
_HEALTH_CODES = {
    InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    ResourceExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class Servicer:
    def __init__(self, worker: Worker, transports: Transports, token: bytes | None) -> None:
        self._worker = worker
        self._token = token
        self._transports = transports
        self._serving = Transfers(worker, transports)
        streams = Streams(worker, transports)
        self.data_methods: dict[bytes, Callable[[DataPipe], None]] = {
            b"Session": streams.move,
            b"Deliver": self._deliver_on_data_port,
            b"Put": self._serving.put,
            b"Get": self._serving.get,
        }
        self.health = Health()
        self._transfers: set[object] = set()
        self._admissions: set[object] = set()
        self._reflections: set[object] = set()
        self._complained_at = -_COMPLAINT_INTERVAL
        threads = 2 * (worker.config.max_clients + MAX_TRANSFERS) + MAX_REFLECTIONS + MAX_WATCHES + MAX_UNASKED
        self._pool = ThreadPoolExecutor(threads + _SPARE_THREADS, thread_name_prefix="farside call")
        # Every method takes its requests as a stream. For a single request gRPC would wait on a thread of the pool,
        # without limit, before the token could be checked.
        one, many = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        services: dict[str, dict[str, Any]] = {
            SERVICE: {
                "Session": self._as_pipe(lambda call, context: streams.serve(call, context.peer())),
                "Deliver": one(self._deliver),
                "Put": self._as_pipe(functools.partial(self._seated, self._transfers, self._serving.put), guests=True),
                "Get": self._as_pipe(functools.partial(self._seated, self._transfers, self._serving.get)),
                "Admit": self._as_pipe(functools.partial(self._seated, self._admissions, transports.admit)),
            },
            INSIGHT_SERVICE: {"Describe": one(self._describe)},
            HEALTH_SERVICE: {"Check": one(self._check), "Watch": many(self._watch)},
            **{name: {"ServerReflectionInfo": many(self._reflect)} for name in _REFLECTION_SERVICES},
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
        self._server = grpc.server(self._pool, handlers=handlers, options=server_options())

    @property
    def transferring(self) -> bool:
        port = self._transports.data_port
        return bool(self._transfers) or (port is not None and not {b"Put", b"Get"}.isdisjoint(port.calls()))

    def bind(self, address: str, tls: TLS | None) -> int:
        """Gives the port. Raises RuntimeError if it cannot be had."""
        if tls is None:
            return self._server.add_insecure_port(address)
        ca, cert, key = read_pem(tls)
        if cert is None or key is None:
            raise InvalidArgumentError("a worker needs a certificate and its key to use TLS")
        credentials = grpc.ssl_server_credentials(
            [(key, cert)], ca if tls.require_client_cert else None, tls.require_client_cert
        )
        return self._server.add_secure_port(address, credentials)

    def start(self) -> None:
        self._server.start()

    def stop(self) -> None:
        self._server.stop(0).wait()
        self._pool.shutdown()

    def _authenticate(self, context: grpc.ServicerContext, guests: bool = False) -> None:
        if self._token is None:
            return
        offered = next((value for key, value in context.invocation_metadata() if key == TOKEN_KEY), b"")
        if isinstance(offered, bytes) and hmac.compare_digest(offered, self._token):
            return
        if guests and isinstance(offered, bytes) and self._worker.is_guest_key(offered):
            return
        problem = "the token is wrong" if offered else "it needs a token"
        if time.monotonic() - self._complained_at >= _COMPLAINT_INTERVAL:
            self._complained_at = time.monotonic()
            _log.warning("refused a call from %s: %s", context.peer(), problem)
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{problem}; pass the worker's as token= or in FARSIDE_TOKEN")

    def _as_pipe(self, serve: Callable[[Call, grpc.ServicerContext], None], guests: bool = False) -> Any:
        """The handler of a method that takes its call as a pipe."""

        def handle(requests: Iterator[bytes], context: grpc.ServicerContext, respond: Any) -> None:
            self._authenticate(context, guests)
            serve(IncomingCall(requests, context, respond), context)
            respond(None)

        # This is how gRPC's own health service gets `respond`. With a generator, every reply would change threads.
        handle.experimental_non_blocking = True  # type: ignore[attr-defined]
        return grpc.stream_stream_rpc_method_handler(handle)

    def _seated(self, seats: set[object], serve: Callable[[Call], None], call: Call, context: Any) -> None:
        if not _take_seat(seats, MAX_TRANSFERS, context):
            context.abort(grpc.StatusCode.ABORTED, "too many transfers at once")  # the caller tries again
        serve(call)

    def _deliver(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._authenticate(context, guests=True)
        return self._serving.deliver(next(requests, b""))

    def _deliver_on_data_port(self, pipe: DataPipe) -> None:
        if (parcel := pipe.receive()) is not None:
            pipe.send(self._serving.deliver(parcel))

    def _describe(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._authenticate(context)
        from farside_server.insight.description import describe

        return describe(self._worker).SerializeToString()

    def _check(self, requests: Iterator[bytes], context: Any) -> bytes:
        with _as_status(context):
            return self.health.check(requests, context)

    def _watch(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        with _as_status(context):
            yield from self.health.watch(requests, context)

    def _reflect(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authenticate(context)
        if not _take_seat(self._reflections, MAX_REFLECTIONS, context):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many reflection calls at once")
        from grpc_reflection.v1alpha import reflection, reflection_pb2

        for module in ("grpc_health.v1.health_pb2", "farside_protos.insight_pb2"):
            importlib.import_module(module)  # which registers its descriptors
        mirror = reflection.ReflectionServicer([SERVICE, INSIGHT_SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME])
        questions = map(reflection_pb2.ServerReflectionRequest.FromString, requests)
        try:
            for response in mirror.ServerReflectionInfo(questions, context):
                yield response.SerializeToString()
        except DecodeError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed")


def _take_seat(seats: set[object], limit: int, context: grpc.ServicerContext) -> bool:
    """Hold one of a limited number of seats until the call ends, if one is free."""
    if len(seats) >= limit:
        return False
    seat = object()
    seats.add(seat)
    if not context.add_callback(lambda: seats.discard(seat)):
        seats.discard(seat)
    return True


@contextlib.contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except FarsideError as error:
        context.abort(_HEALTH_CODES[type(error)], error.message)
