"""Whether this process may use data ports at all, and its TLS settings for them. Nothing here imports gRPC."""

from __future__ import annotations

import os
import socket
import sys
from typing import TYPE_CHECKING, NamedTuple

from farside.core.config.worker_options import OFF, WORKER_OPTIONS
from farside.core.errors import InvalidArgumentError

if TYPE_CHECKING:
    import ssl

    from farside.transport.credentials import TLS

DATA_PORT_VARIABLE = "FARSIDE_DATA_PORT"


class Terms(NamedTuple):
    """Those on which a caller uses a data port."""

    obstacle: str = ""  # why it never does
    context: ssl.SSLContext | None = None
    server_name: str | None = None


def data_port_setting() -> int | str:
    """The environment's port, which is 0 for any, or OFF."""
    try:
        setting: int | str = WORKER_OPTIONS["data_port"].check(os.environ.get(DATA_PORT_VARIABLE, "").strip() or 0)
    except ValueError as error:
        raise InvalidArgumentError(f"{DATA_PORT_VARIABLE}: {error}") from None
    return setting


def socket_obstacle() -> str:
    """Why this process cannot use sockets as a data connection does, if it cannot."""
    if sys.platform == "win32":  # where a socket is unusable once it has timed out
        return "the data port is not used on Windows"
    if socket.socket.__module__ != "socket":  # gevent's, for one, serve only the thread that made them
        return f"{socket.socket.__module__.partition('.')[0]} has replaced Python's sockets"
    return ""


def caller_terms(setting: int | str, tls: TLS | None, roots: bytes | None) -> Terms:
    """`roots` are the authorities that gRPC is given. If it uses its own, they cannot be matched."""
    if setting == OFF:
        return Terms("the caller has the data port turned off")
    if os.environ.get("FARSIDE_USE_PROXY") == "1":
        return Terms("FARSIDE_USE_PROXY keeps all traffic on the proxy")
    if (obstacle := socket_obstacle()) or tls is None:
        return Terms(obstacle)
    if roots is None:
        return Terms("only gRPC knows which authorities to trust; give TLS a CA")
    try:
        return Terms("", _context(tls, roots, serving=False), tls.server_name)
    except OSError as error:
        return Terms(f"Python's ssl does not take these certificates ({error})")


def serving_context(tls: TLS, roots: bytes | None) -> ssl.SSLContext:
    return _context(tls, roots if tls.require_client_cert else None, serving=True)


def _context(tls: TLS, roots: bytes | None, *, serving: bool) -> ssl.SSLContext:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if roots is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=roots.decode("ascii", "ignore"))
    if tls.cert is not None and tls.key is not None:
        context.load_cert_chain(os.path.expanduser(tls.cert), os.path.expanduser(tls.key), password="")
    return context
