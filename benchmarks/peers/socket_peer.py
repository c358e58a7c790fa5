"""Blocking TCP sockets, each transfer into a new array: the ceiling for a transport over TCP. Transfers only.

Run as a module, this is a worker, which obeys commands of one letter and a size.
"""

from __future__ import annotations

import select
import socket
import struct
import sys

import numpy as np

from benchmarks.peers import ZERO, Array
from benchmarks.tools.children import Child
from benchmarks.tools.ports import port_of

_HEADER = struct.Struct("!cQ")
_HOLD, _PLUS_ONE, _FORWARD, _GET = b"h", b"+", b"f", b"g"


def _dial(address: str) -> socket.socket:
    link = socket.create_connection(("127.0.0.1", port_of(address)))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _order(link: socket.socket, command: bytes, array: Array = ZERO[:0]) -> None:
    link.sendall(_HEADER.pack(command, array.nbytes))
    link.sendall(array.data)


def _receive(link: socket.socket) -> tuple[bytes, Array]:
    command, size = _HEADER.unpack(link.recv(_HEADER.size, socket.MSG_WAITALL))
    array = np.empty(size, np.uint8)
    rest = array.data
    while rest:
        if not (count := link.recv_into(rest)):
            raise ConnectionError("the other end closed in the middle of an array")
        rest = rest[count:]
    return command, array.view(np.float32)


def _ask(link: socket.socket, command: bytes, array: Array = ZERO[:0]) -> Array:
    _order(link, command, array)
    return _receive(link)[1]


class Sockets:
    def __init__(self) -> None:
        second = Child(__name__)
        self._workers = [Child(__name__, second.address), second]
        self._links = [_dial(worker.address) for worker in self._workers]

    def worker_pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    def upload(self, array: Array) -> None:
        _ask(self._links[0], _HOLD, array)

    def plus_one(self, handle: None, worker: int) -> None:
        _ask(self._links[worker], _PLUS_ONE)

    def across(self, handle: None) -> None:
        _ask(self._links[0], _FORWARD)

    def download(self, handle: None) -> Array:
        return _ask(self._links[1], _GET)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()


start = Sockets


def _serve(next_worker: str | None = None) -> None:
    onward = _dial(next_worker) if next_worker else None
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"127.0.0.1:{listener.getsockname()[1]}", flush=True)
    links, held = [listener], ZERO
    while True:
        link = select.select(links, [], [])[0][0]
        if link is listener:
            links.append(listener.accept()[0])
            links[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            continue
        command, array = _receive(link)
        if command == _FORWARD and onward:
            _ask(onward, _HOLD, held)
        elif command == _PLUS_ONE:
            held = held + 1
        _order(link, command, held if command == _GET else ZERO[:0])
        if command == _HOLD:
            held = array


if __name__ == "__main__":
    _serve(*sys.argv[1:])
