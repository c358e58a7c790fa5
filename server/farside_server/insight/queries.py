"""Answers to a client that asks for a worker's metrics, the events of its profile, or its sends."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

from farside.core.errors import (
    FailedPreconditionError,
    FarsideError,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from farside.core.wire import protocol
from farside.core.wire.codec import encode_failure
from farside_protos import insight_pb2 as pb
from farside_server.execution.accounts import Event
from farside_server.sessions.session import Session
from farside_server.sessions.worker import Worker

MAX_EVENTS = 200_000  # kept for one client; about 50 MiB
_PAGE_EVENTS = 20_000  # each takes about 25 bytes
_PAGE_FORM_BYTES = protocol.MIB
_MAX_SENDS = 50_000  # between two questions from a dashboard
_MAX_SHAPES = 16  # of one op's inputs
_MAX_METRICS_BYTES = 4 * protocol.MIB
_MAX_UNREAD_BYTES = 256 * protocol.MIB


class _EventLog(deque[Event]):
    """Keeps the latest events, and counts the others."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self.lock = threading.Lock()  # for taking events out

    def append(self, event: Event) -> None:
        super().append(event)
        if len(self) > MAX_EVENTS:
            with self.lock:
                if len(self) > MAX_EVENTS:
                    self.popleft()
                    self.dropped += 1


def answer(worker: Worker, session: Session, payload: bytes) -> bytes:
    """Reply to an `InsightRequest`. Raises, and so ends the session, only for what no sound client sends."""
    replies = session.replies
    if replies.outbox.nbytes + sum(reply.ByteSize() for reply in list(replies.ready)) > _MAX_UNREAD_BYTES:
        raise ResourceExhaustedError("the client does not read the answers that it asks for")
    kind = pb.InsightRequest.FromString(payload).kind
    reply = pb.InsightReply()
    try:
        match kind:
            case pb.InsightRequest.CLOCK:
                reply.clock = time.perf_counter()
            case pb.InsightRequest.METRICS:
                reply.metrics = _metrics(worker)
            case pb.InsightRequest.START:
                session.services.events = _EventLog()
            case pb.InsightRequest.READ:
                _read(session, reply.page)
            case pb.InsightRequest.STOP:
                session.services.events = None
            case pb.InsightRequest.SENDS:
                _take_sends(session, reply.sends)
            case pb.InsightRequest.STOP_SENDS:
                session.sends = None
            case _:
                raise InvalidArgumentError(f"this worker does not know request {kind}; install the client's release")
    except FarsideError as error:
        reply.failure.CopyFrom(encode_failure(error))
    return reply.SerializeToString()


def _metrics(worker: Worker) -> str:
    from farside_server.insight.metrics import exposition

    try:
        text = exposition(worker)
    except Exception as error:
        raise InternalError(f"collecting the metrics raised {error!r}; check the worker's plug-ins") from None
    if len(text) > _MAX_METRICS_BYTES:
        raise ResourceExhaustedError(
            f"the metrics take {len(text):,} bytes and the limit is {_MAX_METRICS_BYTES:,}; "
            "use fewer label values, or read them from --metrics-port"
        )
    return text.decode()


def _take_sends(session: Session, sends: pb.Sends) -> None:
    if session.sends is None:
        session.sends = deque(maxlen=_MAX_SENDS)
    for _ in range(len(session.sends)):
        queue, op_id, nbytes = session.sends.popleft()
        sends.queue.append(queue)
        sends.op_id.append(op_id)
        sends.nbytes.append(nbytes)


def _read(session: Session, page: pb.EventPage) -> None:
    log = session.services.events
    if not isinstance(log, _EventLog):
        raise FailedPreconditionError("this client is not being profiled")
    page.sending = session.departures.busy  # before the events are taken, so that none slips between the two
    forms: dict[tuple[Any, ...], int] = {}
    size = 0
    with log.lock:
        for _ in range(min(len(log), _PAGE_EVENTS)):
            event = log.popleft()
            shapes = event.shapes[:_MAX_SHAPES]
            key = (event.kind, event.name, event.queue, shapes, event.nbytes, event.group)
            if key not in forms:
                forms[key] = len(forms)
                form = page.forms.add(kind=event.kind, name=event.name[:300], queue=event.queue, nbytes=event.nbytes)
                form.group = event.group
                for shape in shapes:
                    form.shapes.add(shape=[-1 if length is None else length for length in shape])
                size += form.ByteSize()
            page.form.append(forms[key])
            page.op_id.append(event.op_id)
            page.start.append(event.start)
            page.end.append(event.end)
            if size > _PAGE_FORM_BYTES:
                break
        page.left, page.dropped = len(log), log.dropped
