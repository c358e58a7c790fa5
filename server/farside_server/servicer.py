"""The gRPC face of a worker: it checks the token, hands bytes to the worker and sends back what that gives."""

from __future__ import annotations

import contextlib
import hmac
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farside.core.codec import encode_failure
from farside.core.errors import FarsideError, InvalidArgumentError
from farside.transport.channels import SERVICE  # isort: split (it sets gRPC's log level, so it comes first)
from farside.transport.credentials import TLS, TOKEN_KEY, read_pem
from farside.transport.options import server_options
from farside_protos import worker_pb2 as pb
from farside_server import transfers
from farside_server.replies import Stream
from farside_server.session import Session
from farside_server.worker import Worker

_log = logging.getLogger("farside.worker")

# Each open stream holds a thread of the pool. Sessions and transfers are both capped, and the pool has room for all of
# them, for streams that a resumed one has just replaced, and for short calls, which therefore never starve.
MAX_TRANSFERS = 32
_SPARE_THREADS = 32
_COMPLAINT_INTERVAL = 10.0


class Servicer:
    def __init__(self, worker: Worker, token: bytes | None) -> None:
        self._worker = worker
        self._token = token
        self._transfers: set[object] = set()
        self._complained_at = -_COMPLAINT_INTERVAL
        threads = 2 * worker.config.max_clients + MAX_TRANSFERS + _SPARE_THREADS
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="farside call")
        methods: dict[str, Any] = {
            "Session": grpc.stream_stream_rpc_method_handler(self._session),
            "Deliver": grpc.unary_unary_rpc_method_handler(self._deliver),
            "Put": grpc.stream_stream_rpc_method_handler(self._put),
            "Get": grpc.unary_stream_rpc_method_handler(self._get),
        }
        handler = grpc.method_handlers_generic_handler(SERVICE, methods)
        self._server = grpc.server(self._pool, handlers=[handler], options=server_options())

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

    def _session(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authenticate(context)
        try:
            try:
                hello = pb.ClientMessage.FromString(next(requests, b"")).hello
            except DecodeError:
                raise InvalidArgumentError("the greeting is malformed") from None
            welcome, session, stream = self._worker.attach(hello)
        except FarsideError as error:
            _log.warning("refused a client at %s: %s", context.peer(), error.message)
            yield pb.WorkerMessage(farewell=encode_failure(error)).SerializeToString()
            return
        if session is None or stream is None:
            yield pb.WorkerMessage(welcome=welcome).SerializeToString()
            return
        if not context.add_callback(lambda: self._worker.detach(session, stream)):
            self._worker.detach(session, stream)
        name = f"farside reader of {session.label}"
        threading.Thread(target=self._read, args=(requests, session, stream), name=name, daemon=True).start()
        yield pb.WorkerMessage(welcome=welcome).SerializeToString()
        yield from stream

    def _read(self, requests: Iterator[bytes], session: Session, stream: Stream) -> None:
        with contextlib.suppress(grpc.RpcError):
            for data in requests:
                session.take_in(data)
                del data  # it may be large, and the next may be long in coming
        stream.stop()

    def _deliver(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._authenticate(context)
        return transfers.deliver(self._worker, request)

    def _put(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        return self._transfer(transfers.put(self._worker, requests), context)

    def _get(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        return self._transfer(transfers.get(self._worker, request), context)

    def _transfer(self, responses: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._authenticate(context)
        if len(self._transfers) >= MAX_TRANSFERS:
            context.abort(grpc.StatusCode.ABORTED, "too many transfers at once")  # the caller tries again
        seat = object()
        self._transfers.add(seat)
        if not context.add_callback(lambda: self._transfers.discard(seat)):
            self._transfers.discard(seat)
        return responses
