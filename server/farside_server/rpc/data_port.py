"""The data port's listener: it issues tickets, drops whoever has none, and gives each of the others a thread."""

from __future__ import annotations

import contextlib
import errno
import hmac
import logging
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from farside.transport.tcp.pipe import PULSE_SECONDS, DataPipe
from farside.transport.tcp.pool import IDLE_SECONDS
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    import ssl

_log = logging.getLogger("farside.worker")

# A stranger is a connection that has not knocked yet. It costs a descriptor, and the oldest makes way for a new one.
MAX_STRANGERS = 64
_KNOCK_SECONDS = 2.0
_KNOCK_BYTES = 16
MAX_TICKETS = 1024
_TICKET_SECONDS = 10.0
_CALL_SECONDS = 10  # for which an admitted caller may be silent in the middle of a call
_BACKLOG = 1024
_PORT_TRIES = 20


def open_listeners(hosts: Sequence[str], port: int) -> list[socket.socket]:
    """Sockets on one port of all these addresses, which is any free one if `port` is 0. Raises OSError."""
    tries = 1 if port else _PORT_TRIES
    while True:
        with contextlib.ExitStack() as undo:
            listeners: list[socket.socket] = []
            try:
                for host in hosts:
                    number = listeners[0].getsockname()[1] if listeners else port
                    family, _, _, _, address = socket.getaddrinfo(host, number, type=socket.SOCK_STREAM)[0]
                    listener = socket.create_server(
                        address, family=family, backlog=_BACKLOG, dualstack_ipv6=family == socket.AF_INET6
                    )
                    listeners.append(undo.enter_context(listener))
            except OSError as error:
                tries -= 1
                if error.errno != errno.EADDRINUSE or not tries:
                    raise
            else:
                undo.pop_all()
                return listeners


class DataPort:
    """`methods` serve the calls, by name. They are given the connection, and may change its patience."""

    def __init__(
        self,
        listeners: list[socket.socket],
        context: ssl.SSLContext | None,
        methods: dict[bytes, Callable[[DataPipe], None]],
        most: int,
    ) -> None:
        self.port: int = listeners[0].getsockname()[1]
        self.secure = context is not None
        self._listeners, self._context, self._methods, self._most = listeners, context, methods, most
        self._lock = threading.Lock()  # guards the next three
        self._tickets: dict[bytes, tuple[float, pb.Ticket]] = {}  # by knock, with when each expires
        self._admitted: dict[socket.socket, threading.Thread] = {}
        self._calls: dict[DataPipe, bytes] = {}  # the method that each connection is in, if it is in one
        self._strangers: dict[socket.socket, tuple[float, bytes]] = {}  # when each is dropped, and what it has sent
        self._selector = selectors.DefaultSelector()
        self._bell, self._clapper = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="farside data port", daemon=True)
        self._thread.start()

    def calls(self) -> list[bytes]:
        return list(self._calls.values())

    def issue(self) -> pb.Ticket:
        knock, secret, answer = (secrets.token_bytes(_KNOCK_BYTES) for _ in range(3))
        with self._lock:
            if len(self._admitted) >= self._most:
                return pb.Ticket(obstacle=f"the worker has {self._most} data connections already")
            if len(self._tickets) >= MAX_TICKETS:
                del self._tickets[next(iter(self._tickets))]
            ticket = pb.Ticket(port=self.port, knock=knock, secret=secret, answer=answer)
            self._tickets[knock] = time.monotonic() + _TICKET_SECONDS, ticket
        return ticket

    def close(self, patience: float) -> None:
        self._clapper.close()
        self._thread.join()
        until = time.monotonic() + patience
        with self._lock:
            threads = list(self._admitted.values())
            for connection in self._admitted:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join(max(0.0, until - time.monotonic()))

    # ---- The listener's thread, which never waits for any one connection ----

    def _run(self) -> None:
        with self._selector, self._bell, contextlib.ExitStack() as closing:
            self._selector.register(self._bell, selectors.EVENT_READ)
            for listener in self._listeners:
                closing.enter_context(listener).setblocking(False)
                self._selector.register(listener, selectors.EVENT_READ, self._accept)
            pulse_at = 0.0
            while True:
                for key, _ in self._selector.select(pulse_at - time.monotonic()):
                    if key.fileobj is self._bell:
                        return self._drop_strangers(0)
                    key.data(key.fileobj)
                if (now := time.monotonic()) >= pulse_at:
                    pulse_at = now + PULSE_SECONDS
                    self._drop_strangers(sum(until > now for until, _ in self._strangers.values()))
                    for pipe in list(self._calls):
                        pipe.pulse()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS):
                time.sleep(0 if self._strangers else 0.05)
                self._drop_strangers(len(self._strangers) // 2)
            return
        self._drop_strangers(MAX_STRANGERS - 1)
        self._strangers[connection] = time.monotonic() + _KNOCK_SECONDS, b""
        try:
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ, self._hear)
        except OSError:
            del self._strangers[connection]
            return connection.close()
        self._hear(connection)

    def _drop_strangers(self, keep: int) -> None:
        """Each gets a last hearing, since it may have knocked while a kernel held the GIL."""
        while len(self._strangers) > keep:
            self._hear(next(iter(self._strangers)), last=True)

    def _hear(self, connection: socket.socket, *, last: bool = False) -> None:
        if connection not in self._strangers:
            return
        until, knock = self._strangers[connection]
        try:
            more = connection.recv(_KNOCK_BYTES - len(knock))
        except OSError as error:
            if isinstance(error, BlockingIOError) and not last:
                return
            more = b""
        knock += more
        if more and len(knock) < _KNOCK_BYTES and not last:
            self._strangers[connection] = until, knock
            return
        del self._strangers[connection]
        self._selector.unregister(connection)
        if not self._admit(connection, knock):
            connection.close()

    def _admit(self, connection: socket.socket, knock: bytes) -> bool:
        with self._lock:
            expiry, ticket = self._tickets.pop(knock, (0.0, None))
            if time.monotonic() > expiry or len(self._admitted) >= self._most:
                return False
            thread = threading.Thread(target=self._serve, args=(connection, ticket), name="farside data", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                return False
            self._admitted[connection] = thread
        return True

    # ---- A connection's own thread ----

    def _serve(self, connection: socket.socket, ticket: pb.Ticket) -> None:
        pipe = None
        try:
            pipe = self._wrap(connection)
            if hmac.compare_digest(pipe.receive() or b"", ticket.secret):
                pipe.send(ticket.answer)
                while not pipe.over and self._serve_call(pipe):
                    pass
        except OSError as error:
            _log.debug("dropped a data connection: %s", error)
        finally:
            with self._lock:
                del self._admitted[connection]
            (pipe or connection).close()

    def _wrap(self, connection: socket.socket) -> DataPipe:
        if self._context is None:
            return DataPipe(connection, _CALL_SECONDS.__gt__)
        from farside.transport.tcp.secure import SecurePipe

        pipe = SecurePipe(connection, _CALL_SECONDS.__gt__, self._context)
        pipe.shake_hands()
        return pipe

    def _serve_call(self, pipe: DataPipe) -> bool:
        pipe.patience = IDLE_SECONDS.__gt__
        if (method := pipe.receive()) not in self._methods:
            return False
        pipe.patience, self._calls[pipe] = _CALL_SECONDS.__gt__, method
        try:
            self._methods[method](pipe)
        finally:
            del self._calls[pipe]
            pipe.finish()
        return True
