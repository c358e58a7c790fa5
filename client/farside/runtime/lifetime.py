"""Whether a context is still open, and how long its waits last."""

from __future__ import annotations

from farside.core.errors import FailedPreconditionError
from farside.core.waiting import Deadline


class Lifetime:
    def __init__(self) -> None:
        self.closed: str | None = None  # once it is, the message for whoever still uses it
        self.operation_timeout: float | None = None

    def check_open(self) -> None:
        if self.closed is not None:
            raise FailedPreconditionError(self.closed)

    def deadline(self, timeout: float | None) -> Deadline:
        self.check_open()
        return Deadline.inherited(self.operation_timeout) if timeout is None else Deadline(timeout)
