"""Cutting a child's connections from outside it.

A proxy cannot do this for every transport, because whoever dials Farside through one keeps to gRPC.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
from collections.abc import Iterator

_PIDFD_GETFD = 438  # the system call's number on x86 and Arm, since Linux 5.6
_LIBC = ctypes.CDLL(None, use_errno=True)


def cut_connections(pid: int) -> int:
    """Shut down a child's TCP and Unix connections, and say how many there were. It goes on listening."""
    count = 0
    for each in _sockets_of(pid):
        with each, contextlib.suppress(OSError):  # a socket that is not connected has no peer
            if each.getpeername() or each.getsockname():  # a nameless pair only wakes the child's own threads
                each.shutdown(socket.SHUT_RDWR)
                count += 1
    return count


def _sockets_of(pid: int) -> Iterator[socket.socket]:
    process = os.pidfd_open(pid)
    try:
        for number in os.listdir(f"/proc/{pid}/fd"):
            if (copy := _LIBC.syscall(_PIDFD_GETFD, process, int(number), 0)) >= 0:
                try:
                    yield socket.socket(fileno=copy)
                except OSError:  # some other kind of file
                    os.close(copy)
            elif (code := ctypes.get_errno()) != errno.EBADF:  # which means that the child has closed it since
                raise OSError(code, f"cannot reach the sockets of process {pid}: {os.strerror(code)}")
    finally:
        os.close(process)
