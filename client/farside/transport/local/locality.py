"""Whether a caller and a worker may use the one-host paths: shared memory and Unix sockets."""

from __future__ import annotations

import functools
import hashlib
import os
import socket
from pathlib import Path

ONE_HOST = "one host"
NOT_LOCAL = "only one user's processes on one Linux host share memory, unless FARSIDE_SHARED_MEMORY is 0"


@functools.cache
def _place() -> bytes:
    if not hasattr(os, "memfd_create"):
        return b""
    try:
        parts = [Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid()]
        parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    except OSError:
        return b""
    return repr(parts).encode()


def locality(port: int) -> bytes:
    """Equal in a worker on this port and a caller that dials it directly, if the two can share memory. Else empty.

    A caller that goes through a proxy or a tunnel dials another port, and its tensors take the route that it chose.
    """
    if os.environ.get("FARSIDE_SHARED_MEMORY", "1").strip().lower() in ("0", "false", "no", "off") or not _place():
        return b""
    if socket.socket.__module__.startswith("gevent"):  # its sockets serve only the thread that made them
        return b""
    return hashlib.blake2b(_place() + str(port).encode(), digest_size=16).digest()
