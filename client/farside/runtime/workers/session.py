"""The client's record of one session with a worker: what waits to be sent, and what was sent but not confirmed."""

from __future__ import annotations

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from farside.core.wire.outbox import Outbox
from farside.core.wire.protocol import BATCH_BYTES
from farside_protos import worker_pb2 as pb

T = TypeVar("T")

_CONTROLS_PER_MESSAGE = 1024
_MAX_GIVEN_UP = 10_000  # in one answer; the worker asks again if it needs more


def _drain(items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]


class QueueEnd(NamedTuple):
    """All that a session knows of a queue. The functions are called on the connection's threads."""

    id: int
    code: bytearray  # unsent instructions, which the session takes from the front
    issued: Callable[[], int]  # how many ops the queue has been given in all
    on_progress: Callable[[pb.Progress], None]
    give_up: Callable[[], Iterator[tuple[int, int]]]  # lets go of spare copies one by one, giving their ids and bytes


class Session:
    """Any thread may append work. Only the connection's threads take it."""

    def __init__(self) -> None:
        self.id = secrets.token_bytes(16)
        self.established = False
        self.drain_notice = 0  # the number of the one message in which the worker has said that it is stopping
        self.reads: set[object] = set()  # one item for each tensor that is being fetched or downloaded
        self.lost: str | None = None  # why the worker no longer has it
        self.queues: dict[int, QueueEnd] = {}
        self.controls: deque[pb.Control] = deque()
        self.queries: deque[pb.Query] = deque()
        self.halts: dict[int, list[pb.Halt]] = {}  # by queue, for the Hello of a stream that follows a break
        self.keeps = False  # implicit copies, so the worker may ask for them back
        self.awaited = False  # A thread has stopped to wait for the ops that are about to be sent.
        self.closing = False
        self.outbox = Outbox()
        self.received = 0
        self._acknowledged = 0
        self._close_sent = False
        # Every queue's code, and the queues by the id() of their code, so that idle ones are passed over in C.
        self._codes: list[bytearray] = []
        self._by_code: dict[int, QueueEnd] = {}
        self._collecting = threading.Lock()  # the senders of an old stream and a new one can overlap

    def attach(self, queue: QueueEnd) -> None:
        self.queues[queue.id] = self._by_code[id(queue.code)] = queue
        self._codes.append(queue.code)

    def give_up_copies(self, wanted: int) -> None:
        """Answer a worker that is short of memory."""
        answer = pb.GiveUp()
        spare = ((queue.id, *copy) for queue in list(self.queues.values()) for copy in queue.give_up())
        for queue_id, tensor, nbytes in spare:
            answer.copies.add(queue=queue_id, tensor=tensor)
            wanted -= nbytes
            if wanted <= 0 or len(answer.copies) >= _MAX_GIVEN_UP:
                break
        self.controls.append(pb.Control(give_up=answer))

    def halt(self, halt: pb.Halt) -> None:
        # Not only the latest: a worker that was cut off may be some epochs behind.
        self.halts[halt.queue] = [*self.halts.get(halt.queue, ())[-7:], halt]
        self.controls.append(pb.Control(halt=halt))

    def has_work(self) -> bool:
        if self.controls or self.queries or self.closing != self._close_sent:
            return True
        return any(self._codes)

    def collect(self) -> None:
        """Move all that is waiting into the outbox.

        The order of taking matters. A query has to follow the releases issued before it, and a fetch or a send has to
        precede the release of its tensor, so queries are taken first and controls last.
        """
        with self._collecting:
            close = self.closing and not self._close_sent
            queries, awaited, self.awaited = _drain(self.queries), self.awaited, False
            codes = []
            for waiting in filter(None, self._codes):
                queue = self._by_code[id(waiting)]
                issued = queue.issued()
                code = bytes(waiting)
                del waiting[: len(code)]
                codes.append((queue.id, code, issued))
            controls = _drain(self.controls)
            if not (close or queries or codes or controls):
                return

            message = pb.ClientMessage()
            for start in range(0, len(controls), _CONTROLS_PER_MESSAGE):
                if start:
                    message = self._post(message)
                message.controls.extend(controls[start : start + _CONTROLS_PER_MESSAGE])
            size = 0
            for queue_id, code, issued in codes:
                for start in range(0, len(code), BATCH_BYTES):
                    if size >= BATCH_BYTES:
                        message, size = self._post(message), 0
                    piece = code[start : start + BATCH_BYTES]
                    more = start + len(piece) < len(code)
                    message.segments.add(queue=queue_id, code=piece, more=more, issued=issued, awaited=awaited)
                    size += len(piece)
            message.queries.extend(queries)
            if close:
                message.close = self._close_sent = True
            self._post(message)

    def _confirmable(self) -> int:
        """A worker that is stopping waits to have its notice confirmed, so that is put off while it is being read."""
        received = self.received
        return min(received, self.drain_notice - 1) if self.drain_notice and self.reads else received

    def _post(self, message: pb.ClientMessage) -> pb.ClientMessage:
        message.received = self._acknowledged = self._confirmable()
        message.keeps = self.keeps
        self.outbox.add(message)
        return pb.ClientMessage()

    def acknowledgement(self) -> bytes | None:
        """A message that only confirms what has arrived, if no other has done so."""
        if self._acknowledged == (confirmable := self._confirmable()):
            return None
        self._acknowledged = confirmable
        return pb.ClientMessage(received=self._acknowledged).SerializeToString()
