"""The error state of an executor: what failed, and what that cost."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from farside.core.errors import FarsideError, UnavailableError
from farside.core.wire.codec import decode_failure, detached
from farside_protos import worker_pb2 as pb

_MAX_CAUSES = 1024
_MAX_LISTED = 10
LOST_WRITES = "Some writes did not run. farside.restore(tensor) takes a tensor back to the last value that it had."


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
    _restorable: ClassVar[tuple[tuple[weakref.ref[Any], str], ...]] = ()  # an instance's own is not pickled

    @property
    def restorable(self) -> list[Any]:
        """The tensors that `restore` can take back to their last value. The report does not keep them alive."""
        return [tensor for reference, _ in self._restorable if (tensor := reference()) is not None]

    def _joined(self, other: ErrorReport) -> ErrorReport:
        return ErrorReport(
            self.error,
            [*self.other_errors, other.error, *other.other_errors],
            dict(Counter(self.discarded) + Counter(other.discarded)),
            self.missed_updates + other.missed_updates,
            self.unknown_ops + other.unknown_ops,
        )._listing([*self._restorable, *other._restorable])

    def _listing(self, restorable: list[tuple[weakref.ref[Any], str]]) -> ErrorReport:
        vars(self)["_restorable"] = tuple(restorable)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_restorable"}

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        lines = [f"{type(self.error).__name__}: {self.error}"]
        lines += [f"also {type(error).__name__}: {error}" for error in self.other_errors]
        lines += [f"discarded {count} op{'s' * (count != 1)} on {name}" for name, count in self.discarded.items()]
        lines += [f"missed updates: {getattr(variable, 'name', variable)}" for variable in self.missed_updates]
        if self.unknown_ops:
            lines.append(f"ops of unknown fate: {len(self.unknown_ops)}, from {self.unknown_ops[0]}")
        lines += [f"farside.restore() can bring back {what}" for _, what in self._restorable[:_MAX_LISTED]]
        if len(self._restorable) > _MAX_LISTED:
            lines.append(f"and {len(self._restorable) - _MAX_LISTED} more, in the report's .restorable")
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


class Causes:
    """The latest failures of a context. `site_of` finds the line that issued the op of one."""

    def __init__(self, site_of: Callable[[pb.Failure], str | None]) -> None:
        self._site_of = site_of
        self._known: dict[Hashable, Cause] = {}

    def of(self, failure: pb.Failure, call_site: str | None = None) -> Cause:
        """The one `Cause` for a failure, by whichever route news of it comes."""
        key = (failure.executor, failure.op_id, failure.device, failure.kind)
        cause = self._known.get(key)
        if cause is None:
            cause = self._known.setdefault(key, Cause(detached(failure), call_site or self._site_of(failure)))
            for old in list(self._known)[:-_MAX_CAUSES]:
                self._known.pop(old, None)
        return cause


@dataclass(eq=False)
class ErrorState:
    """An executor's failures, from the first that is known until `clear_error`. Guarded by the executor's lock."""

    # Each cause with the id of the first op of this executor that it struck, earliest first. Replaced, never changed.
    causes: tuple[tuple[int, Cause], ...] = ()
    lost_writes: bool = False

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
        if self.lost_writes:
            error.add_note(LOST_WRITES)
        return error

    def report(self, discarded: dict[str, int], missed: list[Any], unknown: list[IssuedOp]) -> ErrorReport:
        for _, cause in self.causes:
            cause.seen = True
        root, *others = (cause.error() for _, cause in self.causes)
        return ErrorReport(root, others, discarded, missed, unknown)
