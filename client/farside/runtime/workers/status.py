"""The states of a remote worker, and the moves between them.

Ops may be issued only to a worker that is UP. One that is DRAINING still finishes those that it has. Dialling goes on
while it is DOWN or REFUSED, so it can come back from either, and it comes back DRAINING if its session was.
Every state can become RETIRED, which is final. Only `RemoteWorker` makes a move.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from farside.core.errors import FarsideError


class State(enum.Enum):
    JOINING = enum.auto()  # it has not answered yet
    UP = enum.auto()
    DRAINING = enum.auto()  # it has said that it is stopping
    DOWN = enum.auto()  # it is gone or silent, or has lost the session
    REFUSED = enum.auto()  # it answered, and said no
    RETIRED = enum.auto()  # the client has no more use for it


_OUT_OF_REACH = {State.DOWN, State.REFUSED, State.RETIRED}
MOVES: dict[State, set[State]] = {
    State.JOINING: {State.UP, *_OUT_OF_REACH},
    State.UP: {State.DRAINING, *_OUT_OF_REACH},
    State.DRAINING: _OUT_OF_REACH,
    State.DOWN: {State.UP, State.DRAINING, *_OUT_OF_REACH},
    State.REFUSED: {State.UP, State.DRAINING, *_OUT_OF_REACH},
    State.RETIRED: set(),
}
_REACHABLE = (State.UP, State.DRAINING)


class Status(NamedTuple):
    """A state and what goes with it. It is replaced whole, so it is read without a lock."""

    state: State
    reason: str | None = None  # why the worker takes no ops, in every state but UP
    refusal: FarsideError | None = None  # in REFUSED

    @property
    def outage(self) -> str | None:
        """Why the worker's tensors cannot be had, if they cannot."""
        return None if self.state in _REACHABLE else self.reason
