"""Keeping a worker connected: one stream at a time, resumed when it breaks.

Dialling goes on while the worker is down, which is how it rejoins.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from farside.core.errors import FarsideError, UnavailableError
from farside.core.traffic import TrafficMeter
from farside.core.wire import protocol
from farside.core.wire.codec import decode_failure
from farside.runtime.workers.liveness import Contact, Liveness
from farside.runtime.workers.sender import Sender
from farside.runtime.workers.status import State
from farside.runtime.workers.worker import RemoteWorker
from farside.transport.faults import Broken, Fault
from farside.transport.grpc.channels import Dialer
from farside.transport.stream import SessionStream
from farside.transport.tcp.dial import Backoff
from farside_protos import worker_pb2 as pb

_RESUME_PAUSE = 0.02
_REJOIN_PAUSE = 0.2


class Connection:
    def __init__(
        self,
        worker: RemoteWorker,
        dialer: Dialer,
        traffic: TrafficMeter,
        keep_alive: float,
        new_sender: Callable[[], Sender],
    ) -> None:
        self.liveness = Liveness(dialer.heartbeat_timeout)
        self._worker = worker
        self._dialer = dialer
        self._traffic = traffic
        self._keep_alive = keep_alive
        self._new_sender = new_sender
        self._stream: SessionStream | None = None
        self._backoff = Backoff()  # of the data port
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"farside connection to {worker.task}", daemon=True)

    @property
    def _in_touch(self) -> bool:
        return self.liveness.contact is not Contact.NONE

    def start(self) -> None:
        self._thread.start()

    def redial(self) -> None:
        """Drop the stream, so that the next one goes to the worker's present address."""
        if stream := self._stream:
            stream.cancel()

    def close(self, until: float) -> None:
        """End the thread of a retired worker, after giving it until then (on the monotonic clock) to say goodbye.

        If the worker is alive but too busy to listen, the thread stays behind to tell it when it can.
        """
        if self._in_touch:
            self._thread.join(max(0.0, until - time.monotonic()))
        if not self._in_touch:
            self._stop.set()
            self.redial()
            if self._thread.is_alive():
                self._thread.join()

    def _run(self) -> None:
        worker = self._worker
        while (self._in_touch or worker.status.state is not State.RETIRED) and not self._stop.is_set():
            if not self._try_once():
                joining = self._in_touch or not worker.welcome.incarnation
                self._stop.wait(_RESUME_PAUSE if joining and worker.status.refusal is None else _REJOIN_PAUSE)

    def _try_once(self) -> bool:
        """Run one stream, and tell the worker what its end means. Says whether the stream was welcomed."""
        worker, liveness = self._worker, self.liveness
        ending: Exception | None = None
        try:
            self._converse(liveness.patience(time.monotonic()))
        except Exception as error:
            ending = error.with_traceback(None)
        welcomed = liveness.contact is Contact.STREAMING
        if isinstance(ending, Broken):
            if verdict := liveness.on_break(ending, time.monotonic()):
                worker.on_down(worker.describe(f"is down: {verdict}"))
            return welcomed
        liveness.on_end()
        if isinstance(ending, FarsideError):
            ending.message = worker.describe(f"refused this client: {ending.message}")
            worker.on_refusal(ending)
        elif ending is not None:  # whatever it is, no wait may be left hanging on this thread
            worker.on_session_lost(worker.describe(f"sent a message that the client could not handle: {ending!r}"))
        return welcomed

    def _hello(self) -> pb.Hello:
        session = self._worker.session
        return pb.Hello(
            protocol=protocol.VERSION,
            session=session.id,
            create=not session.established,
            job=self._worker.job,
            task=self._worker.index,
            keep_alive=self._keep_alive,
            heartbeat_timeout=self._dialer.heartbeat_timeout,
            received=session.received,
            halts=[halt for halts in list(session.halts.values()) for halt in halts],
        )

    def _converse(self, patience: float) -> None:
        """Run one stream to its end. Raises `Broken` if it broke, or the error with which the worker refused it."""
        worker, sender = self._worker, self._new_sender()
        try:
            with SessionStream(self._dialer, worker.address, self._hello(), sender, self._traffic) as stream:
                self._stream = stream
                if self._stop.is_set():
                    return
                stream.await_connection(patience)
                for data in stream:
                    message = pb.WorkerMessage.FromString(data)
                    if message.HasField("welcome"):
                        if not self._on_welcome(message.welcome):
                            return
                        stream.choose_transport(message.welcome, self._backoff)
                        sender.start()
                    elif self.liveness.contact is Contact.STREAMING:
                        worker.on_message(message)
                    if message.HasField("farewell"):
                        return self._on_farewell(message.farewell)
                raise Broken(Fault.OTHER, "the stream ended")
        finally:
            self._stream = None
            sender.stop()

    def _on_welcome(self, welcome: pb.Welcome) -> bool:
        worker = self._worker
        if welcome.session_gone:
            if welcome.incarnation != worker.welcome.incarnation:
                worker.on_session_lost(worker.describe("was restarted"))
            else:
                worker.on_session_lost(worker.describe("lost touch with this client, and its lease expired"))
            return False
        if not worker.session.established:
            self._backoff = Backoff()
        worker.session.outbox.confirm(welcome.received)
        self.liveness.on_welcome()
        worker.on_welcome(welcome)
        return True

    def _on_farewell(self, farewell: pb.Failure) -> None:
        error = decode_failure(farewell)
        if self.liveness.contact is Contact.STREAMING:
            self._worker.on_session_lost(self._worker.describe(error.message))
        elif isinstance(error, UnavailableError):
            raise Broken(Fault.OTHER, error.message)
        else:
            raise error
