"""`host:port` addresses. Nothing here resolves a name or touches the network."""

from __future__ import annotations

import ipaddress
import re

from farside.core.errors import InvalidArgumentError

_HOST_NAME = re.compile(r"[\w.-]{1,253}")
_PORT = re.compile(r"[0-9]{1,5}")


def split_address(text: str) -> tuple[str, int]:
    """The host (IPv6 without its brackets) and port of `host:port`, `[::1]:port` or `grpc://host:port`."""
    if not isinstance(text, str):
        raise InvalidArgumentError(f"{text!r:.80} is not an address; write a string such as 'localhost:2222'")
    try:
        return _split(text.strip())
    except ValueError as error:
        raise InvalidArgumentError(f"the address {text!r:.300} {error}") from None


def join_address(host: str, port: int) -> str:
    """`host:port`, with brackets around an IPv6 host."""
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`. Of names, only `localhost` counts: others can resolve to anything."""
    ip = _ip(host.strip("[]"))
    return host.lower() in ("localhost", "localhost.") if ip is None else ip.is_loopback


def address_identity(address: str) -> tuple[str, int]:
    """A key that is equal for two spellings of one address."""
    host, port = split_address(address)
    name = str(_ip(host) or host).lower().rstrip(".")
    return "127.0.0.1" if name == "localhost" else name, port


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, ipaddress.IPv6Address) else ip


def _split(text: str) -> tuple[str, int]:
    scheme, separator, rest = text.partition("://")
    if separator:
        if scheme.lower() != "grpc":
            raise ValueError(f"has the scheme {scheme!r}; write host:port or grpc://host:port")
        text = rest.removesuffix("/")
    if "," in text:
        raise ValueError("holds several addresses; write them as a list")
    if text.startswith("["):
        host, bracket, rest = text[1:].partition("]")
        if not bracket or ":" not in host or _ip(host) is None or rest.lstrip()[:1] not in ("", ":"):
            raise ValueError("is not a valid IPv6 address and port; write it like '[::1]:2222'")
        port = rest.lstrip()[1:].strip()
    elif text.count(":") > 1:
        if _ip(text) is None and _ip(text.rpartition(":")[0]) is None:
            raise ValueError("has more than one colon; write host:port, with brackets around an IPv6 host")
        raise ValueError("is IPv6 without brackets; write it like '[::1]:2222'")
    else:
        host, _, port = map(str.strip, text.partition(":"))
        if not port and _PORT.fullmatch(host):
            host, port = "", host
        if not host:
            raise ValueError(f"has no host; write it like 'localhost:{port or 2222}'")
        if not _HOST_NAME.fullmatch(host):
            raise ValueError("has an invalid host name; use only letters, digits, dots, hyphens and underscores")
    if not port:
        raise ValueError(f"has no port; write it like {join_address(host, 2222)!r}")
    if not _PORT.fullmatch(port) or int(port) > 65535:
        raise ValueError("has an invalid port; use a number from 0 to 65535")
    return host, int(port)
