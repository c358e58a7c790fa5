"""Farside's exceptions: one class for each gRPC status in use, each also the built-in that Python code would catch."""

from __future__ import annotations

import errno

from numpy.exceptions import AxisError as _NumpyAxisError
from numpy.linalg import LinAlgError


class FarsideError(Exception):
    """The base of every error that Farside raises.

    `op`, `device` and `call_site` (`"file:line"`) say which op failed, where it ran and which line issued it. Each is
    None where it does not apply.
    """

    def __init__(
        self, message: str = "", *, op: str | None = None, device: str | None = None, call_site: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.op = op
        self.device = device
        self.call_site = call_site

    def __str__(self) -> str:
        facts = (("op", self.op), ("on", self.device), ("issued at", self.call_site))
        where = " ".join(f"{label} {value}" for label, value in facts if value)
        return f"{self.message} [{where}]" if where else self.message


class DataMovementWarning(UserWarning):
    """An op has to bring a large tensor together in one place."""


class CancelledError(FarsideError):
    """The work was cancelled before it finished."""


class UnknownError(FarsideError, RuntimeError):
    """A kernel raised an exception that has no closer class."""


class InvalidArgumentError(FarsideError, ValueError):
    """A shape, attribute, name or value is wrong."""


class DTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong dtype or type."""


class AxisError(InvalidArgumentError, IndexError):
    """An axis is out of range."""


class IntegerOverflowError(InvalidArgumentError, OverflowError):
    """A Python integer does not fit the dtype that it has to take."""


class SingularMatrixError(InvalidArgumentError, LinAlgError):
    """A matrix is singular, is not positive definite, or defeats a decomposition."""


class DeadlineExceededError(FarsideError, TimeoutError):
    """A wait ran past its timeout. The work itself goes on."""


class NotFoundError(FarsideError, FileNotFoundError):
    """A file or another named thing does not exist."""


class AlreadyExistsError(FarsideError, FileExistsError):
    """A file or another named thing exists already."""


class PermissionDeniedError(FarsideError, PermissionError):
    """The worker does not allow this."""


class UnauthenticatedError(FarsideError, PermissionError):
    """The token is missing or wrong."""


class ResourceExhaustedError(FarsideError, MemoryError):
    """A limit on memory, clients or size was reached."""


class FailedPreconditionError(FarsideError, RuntimeError):
    """The call is wrong for the state that the system is in, such as a closed context."""


class OutOfRangeError(FarsideError, IndexError):
    """An index is out of range."""


class UnimplementedError(FarsideError, NotImplementedError):
    """The operation is not supported."""


class InternalError(FarsideError, RuntimeError):
    """An invariant of Farside or of a kernel was broken."""


class UnavailableError(FarsideError, ConnectionError):
    """A worker is gone, silent or out of reach."""


class DataLossError(FarsideError, ValueError):
    """Stored data is truncated or corrupt."""


_BY_NAME = {name: cls for name, cls in globals().items() if isinstance(cls, type) and issubclass(cls, FarsideError)}

# The first match wins, so each subclass stands before its base.
_TRANSLATIONS: tuple[tuple[type[BaseException], type[FarsideError]], ...] = (
    (LinAlgError, SingularMatrixError),
    (_NumpyAxisError, AxisError),
    (IndexError, OutOfRangeError),
    (TypeError, DTypeError),
    (OverflowError, IntegerOverflowError),
    (ValueError, InvalidArgumentError),
    (MemoryError, ResourceExhaustedError),
    (NotImplementedError, UnimplementedError),
    (FileNotFoundError, NotFoundError),
    (FileExistsError, AlreadyExistsError),
    (PermissionError, PermissionDeniedError),
    (TimeoutError, DeadlineExceededError),
)


def error_class(name: str) -> type[FarsideError]:
    """The class that a name on the wire stands for."""
    return _BY_NAME.get(name, UnknownError)


def translate(error: BaseException) -> FarsideError:
    """The Farside error that stands for what a shape rule or a kernel raised."""
    if isinstance(error, FarsideError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ResourceExhaustedError(str(error))
    for foreign, ours in _TRANSLATIONS:
        if isinstance(error, foreign):
            return ours(str(error) or type(error).__name__)
    return UnknownError(f"{type(error).__name__}: {error}")
