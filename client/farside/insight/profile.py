"""`profile`, the scope."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import time
from collections import deque
from typing import Self

from farside.core.call_site import current_site
from farside.core.errors import FailedPreconditionError, FarsideError, InvalidArgumentError
from farside.core.waiting import WAIT_OBSERVERS, Deadline, check_seconds
from farside.insight.chrome_trace import write_trace
from farside.insight.recording import MAX_CLIENT_SPANS, Recording, is_own_wait
from farside.insight.spans import CLIENT, Kind, Span
from farside.insight.summary import summarize
from farside.runtime import WATCHERS, ContextState, open_contexts

# When the block or a context is ending for another reason, how long work is waited for, and then each answer.
_HURRIED_SECONDS = 2.0
_claiming = threading.Lock()


def profile(*, timeout: float | None = None) -> Profile:
    """A scope that records the ops and transfers that this process issues in it, on every worker of every context.

    Leaving it waits for those ops, for `timeout` seconds at most. Their errors are left for `wait` to raise.
    """
    return Profile(None if timeout is None else check_seconds("timeout", timeout, zero=True))


class Profile:
    """Made by `profile`. Read it after its `with` block has ended."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._patience = None if timeout is None else max(timeout, _HURRIED_SECONDS)
        self._recordings: dict[ContextState, Recording] = {}
        self._waits: deque[Span] = deque(maxlen=MAX_CLIENT_SPANS)
        self._wait_count = 0
        self._spans: list[Span] = []
        self._notes: list[str] = []
        self._began: float | None = None
        self._ended: float | None = None

    def __enter__(self) -> Self:
        if self._began is not None:
            raise FailedPreconditionError("a profile records once; call farside.profile() for a new one")
        try:
            with _claiming:
                if WATCHERS:
                    raise FailedPreconditionError("this process is being profiled already; end that profile first")
                WATCHERS.append(self)
            for context in open_contexts():
                self._on_change(context)
            self._began = time.perf_counter()
            WAIT_OBSERVERS.append(self._on_wait)
        except BaseException:
            self._let_go()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        recordings = [
            recording for recording in list(self._recordings.values()) if recording.context.lifetime.closed is None
        ]
        calm = False
        try:
            for recording in recordings:
                recording.mark_end()
            try:
                if kind is None:
                    for recording in recordings:
                        recording.context.settle(recording.context.lifetime.deadline(self._timeout))
                    calm = True
                elif issubclass(kind, Exception):
                    with contextlib.suppress(FarsideError):
                        for recording in recordings:
                            recording.context.settle(Deadline(_HURRIED_SECONDS))
            finally:
                self._ended = time.perf_counter()
                if not calm and any(executor.busy for each in recordings for executor in each.context.executors.all):
                    self._notes.append("Ops that had not finished when the profile ended are missing.")
                for recording in recordings:
                    self._finish(recording.context, self._patience if calm else _HURRIED_SECONDS)
        finally:
            self._let_go()

    def summary(self, limit: int | None = 20) -> str:
        """Tables of the devices, ops, transfers and the client's waits, each with its `limit` longest rows."""
        spans, seconds = self._result()
        if limit is not None and not (hasattr(limit, "__index__") and operator.index(limit) > 0):
            raise InvalidArgumentError(f"limit is a positive number of rows, or None for all, not {limit!r}")
        return summarize(spans, seconds, self._notes, limit)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens. A name that ends in ".gz" is compressed."""
        spans, _ = self._result()
        assert self._began is not None
        write_trace(path, spans, self._began, self._notes)

    def __repr__(self) -> str:
        if self._ended is None:
            return f"<Profile, {'not started' if self._began is None else 'recording'}>"
        spans, seconds = self._result()
        return f"<Profile of {sum(span.kind is Kind.OP for span in spans):,} ops in {seconds:.3g} s>"

    def _result(self) -> tuple[list[Span], float]:
        if self._began is None or self._ended is None:
            raise FailedPreconditionError("a profile is read after its `with farside.profile() as p:` block has ended")
        return self._spans, self._ended - self._began

    def _on_change(self, context: ContextState) -> None:
        self._recordings.setdefault(context, Recording(context)).start(self._patience)

    def _on_closing(self, context: ContextState) -> None:
        if recording := self._recordings.get(context):
            recording.mark_end()
            self._finish(context, _HURRIED_SECONDS)

    def _on_wait(self, what: str, began: float) -> None:
        if not is_own_wait(what):
            now, thread = time.perf_counter(), threading.current_thread().name
            self._waits.append(Span(Kind.WAIT, f"wait for {what}", CLIENT, thread, began, now, current_site()))
            self._wait_count += 1

    def _finish(self, context: ContextState, patience: float | None) -> None:
        if recording := self._recordings.pop(context, None):
            recording.finish(patience)
            self._spans += recording.spans()
            self._notes += recording.notes()

    def _let_go(self) -> None:
        with contextlib.suppress(ValueError):
            WAIT_OBSERVERS.remove(self._on_wait)
        with contextlib.suppress(ValueError):
            WATCHERS.remove(self)
        while self._recordings:
            self._recordings.popitem()[1].abandon()
        self._spans += self._waits
        self._waits.clear()
        if self._wait_count > MAX_CLIENT_SPANS:
            self._notes.append(f"The client's first {self._wait_count - MAX_CLIENT_SPANS:,} waits were dropped.")
