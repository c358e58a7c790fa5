"""The HTTP port that Prometheus scrapes. It needs no token, so it bounds what a caller can hold."""

from __future__ import annotations

import contextlib
import logging
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from farside.core.addresses import join_address
from farside.core.errors import UnavailableError
from farside_server.insight.metrics import exposition
from farside_server.sessions.worker import Worker

_log = logging.getLogger("farside.worker")

MAX_SCRAPES = 16
_SCRAPE_SECONDS = 10.0
_POLL_SECONDS = 0.2


class _Scrape(BaseHTTPRequestHandler):
    server: MetricsPort

    def version_string(self) -> str:
        return "farside"

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            return self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
        try:
            body = exposition(self.server.worker)
        except Exception as error:
            _log.warning("collecting the metrics failed: %r", error)
            return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain="See the worker's log")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug("metrics port: %r", format % args)


class MetricsPort(socketserver.ThreadingTCPServer):
    """Serves from when it is made until `close`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, worker: Worker, host: str, port: int) -> None:
        self.worker = worker
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Scrape)
        except OSError as error:
            raise UnavailableError(
                f"cannot serve metrics on {join_address(host, port)}: {error.strerror}; choose another --metrics-port"
            ) from None
        self.port: int = self.socket.getsockname()[1]
        self._open: dict[socket.socket, float] = {}  # each connection, and when it came
        self._thread = threading.Thread(
            target=self.serve_forever, args=(_POLL_SECONDS,), name="farside metrics", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self.shutdown()
        self._thread.join()
        self._hang_up(0.0)
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if len(self._open) >= MAX_SCRAPES:
            return False
        self._open[request] = time.monotonic()
        return True

    def shutdown_request(self, request: Any) -> None:
        self._open.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        self._hang_up(_SCRAPE_SECONDS)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("a scrape broke off", exc_info=True)

    def _hang_up(self, age: float) -> None:
        for connection, since in list(self._open.items()):
            if time.monotonic() - since >= age:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
