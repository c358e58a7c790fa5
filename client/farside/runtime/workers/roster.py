"""The workers of one context, for what concerns them all."""

from __future__ import annotations

from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb


class Roster:
    def __init__(self) -> None:
        self.workers: tuple[RemoteWorker, ...] = ()  # replaced, never changed, so it is read without a lock

    def flush(self, but: RemoteWorker | None = None) -> None:
        """Send at once every batch that is waiting for more ops."""
        for worker in self.workers:
            if not worker.idle and worker is not but:
                worker.session.awaited = True
                worker.hurry()

    def being_fed(self) -> int:
        """How many workers have a batch in the making."""
        return sum(not worker.idle for worker in self.workers)

    def forward(self, undelivered: pb.Undelivered) -> None:
        """Tell a receiver that a value will not come."""
        for worker in self.workers:
            session = worker.session
            if session.id == undelivered.to.session:
                session.controls.append(pb.Control(delivery=undelivered.delivery))
                worker.hurry()
