"""Keeping a link connected: one stream at a time, resumed when it breaks, and the verdict that a worker is down.

A break is not a death. The worker is declared down only when its port keeps refusing connections, when it ignores
HTTP/2 pings for the heartbeat timeout, or when no new stream can be opened for that long. Dialling goes on while it is
down, which is how it rejoins.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from farside.core.addresses import split_address
from farside.core.errors import FarsideError, UnavailableError
from farside.core.wire import protocol
from farside.core.wire.codec import decode_failure
from farside.runtime.link import Link
from farside.runtime.session import Session
from farside.transport.channels import Broken, Dialer, Fault
from farside.transport.locality import locality
from farside.transport.stream import SessionStream
from farside_protos import worker_pb2 as pb

_LINGER = 0.001  # how long a batch waits for more ops
_GAP_PER_WORKER = 0.004  # a batch and its acknowledgement cost the client about a twentieth of this
_IDLE_POLL = 0.1  # finalisers do not ring, so this is how long a release can wait
_REFUSED_GRACE = 0.4  # how long a port may refuse connections before its process counts as gone
_RESUME_PAUSE = 0.02
_REJOIN_PAUSE = 0.2


class _Sender:
    """The outgoing half of one stream. gRPC iterates over it on a thread of its own."""

    def __init__(self, link: Link, hello: pb.Hello) -> None:
        self._link = link
        self._session = link.session
        self._hello = hello
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._go: SimpleQueue[None] = SimpleQueue()
        self._stopped = False
        self._gap = 0.0

    def start(self) -> None:
        self._link.doorbell = self._doorbell
        self._go.put(None)

    def stop(self) -> None:
        self._stopped = True
        self._go.put(None)
        self._doorbell.put(None)

    def __iter__(self) -> Iterator[bytes]:
        yield pb.ClientMessage(hello=self._hello).SerializeToString()
        self._go.get()
        yield b""  # nothing, but the stream may have an answer of its own to send
        session, sent = self._session, 0
        while not self._stopped:
            session.collect()
            messages, sent = session.outbox.after(sent)
            if not messages and (acknowledgement := session.acknowledgement()):
                messages = [acknowledgement]
            while messages:
                yield messages.pop(0)
            self._link.cluster.tidy()
            self._await_work(session)
        self._link.doorbell.put(None)  # in case this collected something after its successor last looked

    def _await_work(self, session: Session) -> None:
        link, doorbell, sent_at = self._link, self._doorbell, time.monotonic()
        with contextlib.suppress(Empty):
            link.idle = True
            first_op_at = sent_at
            if not link.urgent and not session.has_work():
                doorbell.get(timeout=_IDLE_POLL)
                first_op_at = link.rung_at
            link.idle = False
            if not link.urgent and (linger := self._departure(sent_at, first_op_at) - time.monotonic()) > 0:
                doorbell.get(timeout=linger)
        link.idle = False
        while not doorbell.empty():
            doorbell.get()
        if link.urgent:
            link.urgent, self._gap = False, 0.0

    def _departure(self, sent_at: float, first_op_at: float) -> float:
        """When a batch that nobody waits for should leave.

        A client that streams ops to many workers would spend all its time on batches of one op. So while batches follow
        each other closely the gap between them doubles, up to a bound that grows with the workers being fed.
        """
        others = sum(not link.idle for link in self._link.cluster.links) - 1
        bound = _GAP_PER_WORKER * others
        streaming = first_op_at - sent_at < bound
        self._gap = min(bound, max(_LINGER, 2 * self._gap)) if streaming else 0.0
        return max(first_op_at + _LINGER, sent_at + self._gap)


class Connection:
    def __init__(self, link: Link, dialer: Dialer, keep_alive: float) -> None:
        self.link = link
        self.last_fault = "no answer"
        self._dialer = dialer
        self._keep_alive = keep_alive
        self._stream: SessionStream | None = None
        self._welcomed = False  # on the present stream
        self._in_touch = False  # connected, or resuming with no verdict yet
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"farside link {link.task}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def redial(self) -> None:
        """Drop the stream, so that the next one goes to the link's present address."""
        if stream := self._stream:
            stream.cancel()

    def close(self, until: float) -> None:
        """End the thread of a retired link, after giving it until then (on the monotonic clock) to tell the worker.

        If the worker is alive but too busy to listen, the thread stays behind to tell it when it can.
        """
        self.link.bulk.abort()
        if self._in_touch:
            self._thread.join(max(0.0, until - time.monotonic()))
        if not self._in_touch:
            self._stop.set()
            self.redial()
            if self._thread.is_alive():
                self._thread.join()

    def _run(self) -> None:
        link, heartbeat = self.link, self._dialer.heartbeat_timeout
        give_up_at = 0.0
        refused_since: float | None = None
        while (self._in_touch or not link.retired) and not self._stop.is_set():
            verdict = None
            try:
                self._converse(max(0.05, give_up_at - time.monotonic()) if self._in_touch else heartbeat)
                self._in_touch = False
            except FarsideError as refusal:
                link.refusal, verdict = refusal.with_traceback(None), refusal.message
            except Broken as broken:
                now = time.monotonic()
                if self._welcomed:
                    # After silence, one short try tells a dead connection from a frozen worker.
                    silent = broken.fault is Fault.SILENT
                    give_up_at, refused_since = now + (min(1.0, heartbeat / 4) if silent else heartbeat), None
                refused_since = (refused_since or now) if broken.fault is Fault.REFUSED else None
                self.last_fault = broken.reason
                if refused_since is not None and now - refused_since >= _REFUSED_GRACE:
                    verdict = link.describe("is down: its process is gone (connection refused)")
                elif self._in_touch and now >= give_up_at:
                    verdict = link.describe(f"is down: silent for {heartbeat:g} s ({broken.reason})")
            except Exception as error:  # whatever it is, no wait may be left hanging on this thread
                self._in_touch = False
                link.on_session_lost(link.describe(f"sent a message that the client could not handle: {error!r}"))
            if verdict is not None:
                self._in_touch = False
                link.on_down(verdict)
            welcomed, self._welcomed = self._welcomed, False
            if not welcomed:
                joining = self._in_touch or not link.welcome.incarnation
                self._stop.wait(_RESUME_PAUSE if joining and link.refusal is None else _REJOIN_PAUSE)

    def _hello(self, session: Session) -> pb.Hello:
        return pb.Hello(
            protocol=protocol.VERSION,
            session=session.id,
            create=not session.established,
            job=self.link.job,
            task=self.link.index,
            keep_alive=self._keep_alive,
            heartbeat_timeout=self._dialer.heartbeat_timeout,
            received=session.received,
            locality=locality(split_address(self.link.address)[1]),
            halts=[halt for halts in list(session.halts.values()) for halt in halts],
        )

    def _converse(self, patience: float) -> None:
        """Run one stream to its end. Raises `Broken` if it broke, or the error with which the worker refused it."""
        link = self.link
        sender = _Sender(link, self._hello(link.session))
        try:
            with SessionStream(self._dialer, link.address, sender, link.cluster.traffic) as stream:
                self._stream = stream
                if self._stop.is_set():
                    return
                stream.await_connection(patience)
                for data in stream:
                    message = pb.WorkerMessage.FromString(data)
                    if message.HasField("welcome"):
                        if not self._on_welcome(message.welcome):
                            return
                        if message.welcome.shortcut:
                            stream.answer_offer(message.welcome.shortcut)
                        sender.start()
                    elif self._welcomed:
                        link.on_message(message)
                    if message.HasField("farewell"):
                        return self._on_farewell(message.farewell)
                raise Broken(Fault.OTHER, "the stream ended")
        except FarsideError as refusal:
            refusal.message = link.describe(f"refused this client: {refusal.message}")
            raise
        finally:
            self._stream = None
            sender.stop()

    def _on_welcome(self, welcome: pb.Welcome) -> bool:
        link = self.link
        if welcome.session_gone:
            if welcome.incarnation != link.welcome.incarnation:
                link.on_session_lost(link.describe("was restarted"))
            else:
                link.on_session_lost(link.describe("lost touch with this client, and its lease expired"))
            return False
        link.session.outbox.confirm(welcome.received)
        self._welcomed = self._in_touch = True
        link.on_welcome(welcome)
        return True

    def _on_farewell(self, farewell: pb.Failure) -> None:
        error = decode_failure(farewell)
        if self._welcomed:
            self.link.on_session_lost(self.link.describe(error.message))
        elif isinstance(error, UnavailableError):
            raise Broken(Fault.OTHER, error.message)
        else:
            raise error
