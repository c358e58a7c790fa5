"""The settings that hold Farside to each of its transports."""

from __future__ import annotations

import os

_DATA_PORT = {"FARSIDE_SHARED_MEMORY": "0"}

ENVIRONMENTS = {
    "farside": {},
    "farside-tcp": _DATA_PORT,
    "farside-tls": _DATA_PORT,
    "farside-grpc": {**_DATA_PORT, "FARSIDE_DATA_PORT": "off"},
}


def use(peer: str) -> None:
    """For this process and the workers that it starts from now on."""
    os.environ.update(ENVIRONMENTS[peer])
