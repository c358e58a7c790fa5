"""The error state of an executor: what failed, and what that cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from farside.core.errors import FarsideError, UnavailableError
from farside.core.wire.codec import decode_failure
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.runtime.lane import Lane


@dataclass(frozen=True)
class IssuedOp:
    op: str
    device: str
    call_site: str

    def __str__(self) -> str:
        return f"{self.op} on {self.device} issued at {self.call_site}"


@dataclass(frozen=True)
class ErrorReport:
    """What `clear_error()` found."""

    error: FarsideError  # the earliest failure in issue order
    other_errors: list[FarsideError]  # later ops that failed for reasons of their own
    discarded: dict[str, int]  # ops that never ran, by device name
    missed_updates: list[Any]  # variables with an update that failed, was discarded or has an unknown fate
    unknown_ops: list[IssuedOp]  # ops that may or may not have run, because their worker was lost

    def __str__(self) -> str:
        lines = [f"{type(self.error).__name__}: {self.error}"]
        lines += [f"also {type(error).__name__}: {error}" for error in self.other_errors]
        lines += [f"discarded {count} op{'s' * (count != 1)} on {name}" for name, count in self.discarded.items()]
        lines += [f"missed updates: {getattr(variable, 'name', variable)}" for variable in self.missed_updates]
        if self.unknown_ops:
            lines.append(f"ops of unknown fate: {len(self.unknown_ops)}, from {self.unknown_ops[0]}")
        return "\n".join(lines)


@dataclass(eq=False)
class Cause:
    """One failure. It is the same object on every executor that it reaches, so that it is reported once."""

    failure: pb.Failure
    call_site: str | None
    seen: bool = False

    def error(self) -> FarsideError:
        """A new exception each time, because a kept one would keep its traceback's tensors alive."""
        return decode_failure(self.failure, self.call_site)


@dataclass(eq=False)
class Incident:
    """Everything between an executor's first known failure and `clear_error`. Guarded by the executor's lock."""

    # Each cause with the id of the first op of this executor that it struck, earliest first. Replaced, never changed.
    causes: tuple[tuple[int, Cause], ...] = ()
    lanes: list[Lane] = field(default_factory=list)  # those that have halted

    @property
    def root(self) -> Cause:
        return self.causes[0][1]

    def add(self, position: int, cause: Cause) -> bool:
        """Record a failure, and say whether it is the earliest so far."""
        earliest = not self.causes or position < self.causes[0][0]
        positions = {known: at for at, known in self.causes}
        positions[cause] = min(position, positions.get(cause, position))
        self.causes = tuple(sorted(((at, known) for known, at in positions.items()), key=lambda pair: pair[0]))
        return earliest

    def unseen(self) -> list[Cause]:
        """One lost worker fails ops in several places, so seeing one of those counts as seeing them all."""
        causes = [cause for _, cause in self.causes]
        lost = [cause for cause in causes if cause.failure.kind == UnavailableError.__name__]
        covered = lost if any(cause.seen for cause in lost) else []
        return [cause for cause in causes if not cause.seen and cause not in covered]

    def error(self, *, unseen: bool = False) -> FarsideError:
        """The root error, or the first that nobody has seen, with the others as notes. For raising to the user."""
        root, *others = (self.unseen() if unseen else None) or (cause for _, cause in self.causes)
        root.seen = True
        error = root.error()
        for other in others:
            other.seen = True
            error.add_note(f"Also {other.failure.kind}: {other.error()}")
        return error

    def report(self) -> ErrorReport:
        discarded: dict[str, int] = {}
        missed: dict[int, Any] = {}
        unknown: list[IssuedOp] = []
        for lane in self.lanes:
            if lane.fate_unknown:
                unknown += lane.ops_after(lane.good)
            elif count := lane.count_after(max(lane.good, lane.failed)):
                discarded[lane.device.name] = discarded.get(lane.device.name, 0) + count
            for op_id, variables in lane.writes:
                if op_id > lane.good:
                    missed.update((id(variable), variable) for variable in variables)
        for _, cause in self.causes:
            cause.seen = True
        root, *others = (cause.error() for _, cause in self.causes)
        return ErrorReport(root, others, discarded, list(missed.values()), unknown)
