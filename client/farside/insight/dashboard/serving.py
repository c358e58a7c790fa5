"""The dashboard's HTTP port. It has two things to get, the page and its stream of events, and both need the key."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import logging
import operator
import secrets
import selectors
import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any
from urllib.parse import parse_qs

from farside.core.addresses import is_loopback, join_address, split_address
from farside.core.errors import InvalidArgumentError, UnavailableError
from farside.insight.dashboard.feed import Feed

_log = logging.getLogger("farside.dashboard")

MAX_STRANGERS = 32  # connections that have not shown the key; the oldest makes way for a new one
_PATIENCE = 10.0  # for a request to come, and for a page to take a message
_MESSAGE_SECONDS = 0.5
_CLOSE_SECONDS = 1.0
_SCRIPTS = ("basics", "charts", "timeline", "panels", "main")
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


@functools.cache
def _page() -> bytes:
    """All in one file, with a policy that lets nothing else run or load. A copy that is saved keeps the policy."""
    folder = resources.files(__package__) / "page"

    def text(name: str) -> str:
        return (folder / name).read_text("utf-8")

    def digest(part: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(part.encode()).digest()).decode()}'"

    style, script = text("page.css"), "\n".join(text(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    return text("page.html").format(policy=policy, style=style, script=script).encode()


def check_address(host: object, port: Any) -> None:
    if not isinstance(host, str) or not host:
        raise InvalidArgumentError(f"host is a name or an address such as '127.0.0.1', not {host!r:.80}")
    if isinstance(port, bool) or not hasattr(port, "__index__") or not 0 <= operator.index(port) <= 65535:
        raise InvalidArgumentError(f"port is a number from 0 to 65535, where 0 picks a free one, not {port!r:.80}")


def _names_loopback(header: str) -> bool:
    """The port does not matter, since a tunnel may change it."""
    for address in (header, f"{header}:80"):
        with contextlib.suppress(InvalidArgumentError):
            return is_loopback(split_address(address)[0])
    return False


class _Request(BaseHTTPRequestHandler):
    server: Any  # a PageServer
    timeout = _PATIENCE
    error_message_format = "%(code)d %(message)s\n%(explain)s\n"
    error_content_type = "text/plain; charset=utf-8"

    def version_string(self) -> str:
        return "farside"

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line has the key in it."""

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        key = parse_qs(query).get("key", [""])[0]
        # Another site can point a name of its own at this machine, and have a browser here call it by that name.
        if self.server.on_loopback and not _names_loopback(self.headers.get("Host", "")):
            return self.send_error(HTTPStatus.FORBIDDEN, explain="Open this page as localhost or 127.0.0.1.")
        if not secrets.compare_digest(key.encode(errors="replace"), self.server.key.encode()):
            return self.send_error(HTTPStatus.FORBIDDEN, explain="Open the whole of the dashboard's URL, with its key.")
        self.server.admit(self.connection)
        if path == "/":
            self._begin("text/html", ("Content-Length", str(len(_page()))))
            self.wfile.write(_page())
        elif path == "/events":
            self._begin("text/event-stream", ("X-Accel-Buffering", "no"))
            self._stream()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _begin(self, kind: str, header: tuple[str, str]) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header(*header)
        self.end_headers()

    def _stream(self) -> None:
        """A page says nothing more, so the connection is readable only once the page or the dashboard has closed."""
        with self.server.feed.page() as news, selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            while True:
                message = news()
                self.wfile.write(b"data: %b\n\n" % json.dumps(message, separators=(",", ":")).encode())
                if message["closed"] or (selector.select(_MESSAGE_SECONDS) and not self.server.feed.closed):
                    return


class PageServer:
    """Serves from when it is made until `close`. Unlike `socketserver`, it does not wake up while nobody calls."""

    def __init__(self, feed: Feed, host: str, port: int) -> None:
        self.feed = feed
        self.key = secrets.token_urlsafe(24)
        host = host.strip("[]")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, TypeError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise UnavailableError(
                f"cannot serve the dashboard on {join_address(host, port)}: {reason}; choose another host or port"
            ) from None
        bound, port = self._listener.getsockname()[:2]
        self.on_loopback = is_loopback(bound)
        name = bound if self.on_loopback else socket.gethostname() if bound in ("0.0.0.0", "::") else host
        self.url = f"http://{join_address(name, port)}/?key={self.key}"
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._stop, self._stopped = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, name="farside dashboard", daemon=True)
        self._acceptor.start()

    def admit(self, connection: socket.socket) -> None:
        self._strangers.pop(connection, None)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._stop:
            self._stop.send(b".")  # Closing it would not do, if a forked process has it too.
        self._acceptor.join()
        until = time.monotonic() + _CLOSE_SECONDS
        for how in (socket.SHUT_RD, socket.SHUT_RDWR):  # The first leaves a page its last message.
            connections = dict(self._threads)
            for connection in connections:
                _hang_up(connection, how)
            for thread in connections.values():
                thread.join(max(0.0, until - time.monotonic()))

    def _accept(self) -> None:
        with self._listener, self._stopped, selectors.DefaultSelector() as selector:
            self._listener.setblocking(False)
            for end in (self._listener, self._stopped):
                selector.register(end, selectors.EVENT_READ)
            while all(key.fileobj is self._listener for key, _ in selector.select()):
                try:
                    self._take(self._listener.accept()[0])
                except (OSError, RuntimeError):  # out of descriptors or threads
                    time.sleep(0.1)
            _hang_up(self._listener, socket.SHUT_RDWR)

    def _take(self, connection: socket.socket) -> None:
        self._strangers[connection] = None
        for oldest in list(self._strangers)[:-MAX_STRANGERS]:
            self._strangers.pop(oldest, None)
            _hang_up(oldest, socket.SHUT_RDWR)
        thread = threading.Thread(target=self._serve, args=(connection,), name="farside dashboard page", daemon=True)
        self._threads[connection] = thread
        try:
            thread.start()
        except RuntimeError:
            self._forget(connection)
            raise

    def _serve(self, connection: socket.socket) -> None:
        try:
            _Request(connection, ("", 0), self)  # type: ignore[arg-type]
        except OSError as error:
            _log.debug("a connection broke off: %r", error)
        finally:
            self._forget(connection)

    def _forget(self, connection: socket.socket) -> None:
        self._strangers.pop(connection, None)
        self._threads.pop(connection, None)
        _hang_up(connection, socket.SHUT_WR)
        connection.close()


def _hang_up(connection: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(how)
