"""The gRPC face of a worker: it checks the token, hands bytes to the worker and sends back what that gives."""

from __future__ import annotations

import contextlib
import functools
import hmac
import importlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farside.core.errors import FarsideError, InvalidArgumentError, NotFoundError, ResourceExhaustedError
from farside.core.wire.codec import encode_failure
from farside.transport.channels import SERVICE  # isort: split (it sets gRPC's log level, so it comes first)
from farside.transport.credentials import TLS, TOKEN_KEY, read_pem
from farside.transport.locality import locality
from farside.transport.options import server_options
from farside.transport.probe import INSIGHT_SERVICE
from farside.transport.shortcut import Offer, Shortcut
from farside_protos import worker_pb2 as pb
from farside_server.rpc import transfers
from farside_server.rpc.health import HEALTH_SERVICE, MAX_UNASKED, MAX_WATCHES, Health
from farside_server.sessions.replies import Stream
from farside_server.sessions.session import Session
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
    def __init__(self, worker: Worker, token: bytes | None) -> None:
        self._worker = worker
        self._token = token
        self.health = Health()
        self._transfers: set[object] = set()
        self._reflections: set[object] = set()
        self._complained_at = -_COMPLAINT_INTERVAL
        threads = 2 * worker.config.max_clients + MAX_TRANSFERS + MAX_REFLECTIONS + MAX_WATCHES + MAX_UNASKED
        self._pool = ThreadPoolExecutor(threads + _SPARE_THREADS, thread_name_prefix="farside call")
        # Every method takes its requests as a stream. For a single request gRPC would wait on a thread of the pool,
        # without limit, before the token could be checked.
        one, many = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        services: dict[str, dict[str, Any]] = {
            SERVICE: {
                "Session": many(self._session),
                "Deliver": one(self._deliver),
                "Put": many(self._put),
                "Get": many(self._get),
            },
            INSIGHT_SERVICE: {"Describe": one(self._describe)},
            HEALTH_SERVICE: {"Check": one(self._check), "Watch": many(self._watch)},
            **{name: {"ServerReflectionInfo": many(self._reflect)} for name in _REFLECTION_SERVICES},
        }
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
        self._server = grpc.server(self._pool, handlers=handlers, options=server_options())

    @property
    def transferring(self) -> bool:
        return bool(self._transfers)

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

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        if self._token is None:
            return
        offered = next((value for key, value in context.invocation_metadata() if key == TOKEN_KEY), b"")
        if isinstance(offered, bytes) and hmac.compare_digest(offered, self._token):
            return
        problem = "the token is wrong" if offered else "it needs a token"
        if time.monotonic() - self._complained_at >= _COMPLAINT_INTERVAL:
            self._complained_at = time.monotonic()
            _log.warning("refused a call from %s: %s", context.peer(), problem)
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{problem}; pass the worker's as token= or in FARSIDE_TOKEN")

    def _received(self, data: bytes) -> bytes:
        self._worker.served_traffic.received(len(data))
        return data

    def _sent(self, data: bytes) -> bytes:
        self._worker.served_traffic.sent(len(data))
        return data

    def _session(self, requests: Iterator[bytes], context: grpc.ServicerContext, respond: Any) -> None:
        """`respond` sends a message from any thread, and ends the call when it is given None."""
        self._authenticate(context)
        try:
            hello = pb.ClientMessage.FromString(self._received(next(requests, b""))).hello
            welcome, session, stream = self._worker.attach(hello)
        except (FarsideError, DecodeError) as cause:
            error = cause if isinstance(cause, FarsideError) else InvalidArgumentError("the greeting is malformed")
            _log.warning("refused a client at %s: %s", context.peer(), error.message)
            respond(pb.WorkerMessage(farewell=encode_failure(error)).SerializeToString())
        else:
            if session is None or stream is None:
                respond(pb.WorkerMessage(welcome=welcome).SerializeToString())
            else:
                _when_over(context, functools.partial(self._worker.detach, session, stream))
                shortcut = self._greet(hello, welcome, requests, respond)
                if shortcut is None:
                    self._converse(session, stream, requests, respond)
                else:
                    _when_over(context, shortcut.stop)
                    self._converse(session, stream, iter(shortcut), shortcut.send)
        respond(None)

    # This is how gRPC's own health service gets `respond`. With a generator, every reply would change threads.
    _session.experimental_non_blocking = True  # type: ignore[attr-defined]

    def _greet(self, hello: pb.Hello, welcome: pb.Welcome, requests: Iterator[bytes], respond: Any) -> Shortcut | None:
        offer = None
        if hello.locality and hello.locality == locality(self._worker.rings.port):
            with contextlib.suppress(OSError):
                offer = Offer()
                welcome.shortcut = offer.nonce
        respond(self._sent(pb.WorkerMessage(welcome=welcome).SerializeToString()))
        if offer is None:
            return None
        with contextlib.closing(offer):
            if not pb.ClientMessage.FromString(next(requests, b"")).shortcut:
                return None
            if shortcut := offer.accept():
                return shortcut
        raise ConnectionError("the client took the shortcut, but is not on it")

    def _converse(
        self, session: Session, stream: Stream, incoming: Iterator[bytes], emit: Callable[[bytes], None]
    ) -> None:
        def send(data: bytes) -> None:
            emit(self._sent(data))

        def read() -> None:
            try:
                with contextlib.suppress(grpc.RpcError):
                    stream.read(map(self._received, incoming), send)
            finally:
                stream.stop()

        threading.Thread(target=read, name=f"farside reader of {session.label}", daemon=True).start()
        stream.report(send)

    def _deliver(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._authenticate(context)
        return self._sent(transfers.deliver(self._worker, self._received(next(requests, b""))))

    def _put(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        return self._transfer(transfers.put, requests, context)

    def _get(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        return self._transfer(transfers.get, requests, context)

    def _transfer(
        self, serve: Callable[..., Iterator[bytes]], requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        self._authenticate(context)
        if not _take_seat(self._transfers, MAX_TRANSFERS, context):
            context.abort(grpc.StatusCode.ABORTED, "too many transfers at once")  # the caller tries again
        when_over = functools.partial(_when_over, context)
        return map(self._sent, serve(self._worker, map(self._received, requests), when_over))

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


def _when_over(context: grpc.ServicerContext, callback: Callable[[], None]) -> None:
    if not context.add_callback(callback):
        callback()


def _take_seat(seats: set[object], limit: int, context: grpc.ServicerContext) -> bool:
    """Hold one of a limited number of seats until the call ends, if one is free."""
    if len(seats) >= limit:
        return False
    seat = object()
    seats.add(seat)
    _when_over(context, lambda: seats.discard(seat))
    return True


@contextlib.contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except FarsideError as error:
        context.abort(_HEALTH_CODES[type(error)], error.message)
