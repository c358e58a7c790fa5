"""The address that a launched worker binds, where only its own machine can tell."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys

from farside.core.addresses import join_address, split_address
from farside.core.errors import InvalidArgumentError

_SIOCGIFADDR = 0x8915


def on_interface(interface: str, listen: str | None) -> str:
    """`listen` with the IPv4 address of a network interface as its host. "@ssh" is where the login arrived."""
    host = _login_address() if interface == "@ssh" else _interface_address(interface)
    return join_address(host, split_address(listen)[1] if listen else 0)


def _login_address() -> str:
    fields = os.environ.get("SSH_CONNECTION", "").split()
    if len(fields) != 4 or fields[2] == "UNKNOWN":
        raise InvalidArgumentError(
            "SSH_CONNECTION does not say at which address this machine was reached; pass interface=, such as 'eth0'"
        )
    return fields[2]


def _interface_address(name: str) -> str:
    if sys.platform != "linux":
        raise InvalidArgumentError("interface= works only with workers on Linux; leave it out")
    addresses = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, known in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(known)))
            except OSError:
                continue
            addresses[known] = socket.inet_ntoa(reply[20:24])  # past the name, the family and the port
    if name not in addresses:
        choices = ", ".join(f"{known} ({address})" for known, address in addresses.items())
        raise InvalidArgumentError(
            f"{socket.gethostname()} has no network interface {name!r} with an IPv4 address; use one of {choices}"
        )
    return addresses[name]
