"""The events that one worker records for a profile: starting them, and bringing them home."""

from __future__ import annotations

import time
from collections.abc import Iterator

from farside.core.errors import DeadlineExceededError, FarsideError
from farside.core.waiting import Deadline
from farside.insight.clocks import Reading, converter, read_clock
from farside.runtime import RemoteWorker, ask_insight, tell_insight
from farside_protos import insight_pb2 as pb

_Request = pb.InsightRequest
# A send is recorded once it is acknowledged, which can be just after its receiver has finished.
_SEND_PATIENCE = 0.5


class WorkerLog:
    """`begin` and `collect` block, and may run on any thread. A worker that fails them leaves a `gap`."""

    def __init__(self, worker: RemoteWorker) -> None:
        self.worker = worker
        self.dropped = 0
        self.gap: str | None = None
        self._session = worker.session
        self._readings: list[Reading] = []
        self._pages: list[pb.EventPage] = []

    def start(self) -> None:
        tell_insight(self.worker, _Request.START)

    def stop(self) -> None:
        tell_insight(self.worker, _Request.STOP)

    def begin(self, patience: float | None) -> None:
        """Read the clock. Once that is done, the worker is known to be recording."""
        try:
            self._read_clock(patience)
        except FarsideError:
            return  # it may come back in time, and if not, `collect` says so

    def collect(self, patience: float | None) -> None:
        try:
            if self._session.lost is not None:
                self.gap = self._session.lost
                return
            self._read_clock(patience)
            until = time.monotonic() + _SEND_PATIENCE
            while self._read_all(patience) and time.monotonic() < until:
                time.sleep(0.002)
        except DeadlineExceededError:
            self.gap = self.worker.describe(f"did not answer within {patience:g} s")
        except FarsideError as error:
            self.gap = self._session.lost or error.message

    def _read_clock(self, patience: float | None) -> None:
        self._readings.append(read_clock(lambda: ask_insight(self.worker, _Request.CLOCK, Deadline(patience)).clock))

    def _read_all(self, patience: float | None) -> bool:
        """Take the events that there are now, though other threads may be adding more. Says if a send is under way."""
        page = first = self._read_page(patience)
        wanted = first.left
        while wanted > 0 and page.left:
            page = self._read_page(patience)
            wanted -= len(page.form)
        return first.sending

    def _read_page(self, patience: float | None) -> pb.EventPage:
        page = ask_insight(self.worker, _Request.READ, Deadline(patience)).page
        self._pages.append(page)
        self.dropped = page.dropped
        return page

    def events(self) -> Iterator[tuple[pb.EventPage.Form, list[tuple[int, float, float]]]]:
        """Each form, with the op id, start and end of its events on the client's clock."""
        for page in list(self._pages):
            ours = converter(self._readings[0], self._readings[-1])
            by_form: list[list[tuple[int, float, float]]] = [[] for _ in page.forms]
            for form, op_id, start, end in zip(page.form, page.op_id, page.start, page.end, strict=True):
                by_form[form].append((op_id, ours(start), ours(end)))
            yield from zip(page.forms, by_form, strict=True)
