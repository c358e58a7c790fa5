"""Executors, as users see them."""

from __future__ import annotations

from typing import Self

from farside.core.errors import FarsideError
from farside.core.waiting import Deadline
from farside.runtime import scopes
from farside.runtime.context.state import ContextState, current_context, open_contexts
from farside.runtime.execution.errors import ErrorReport
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.execution.leftovers import restorable
from farside.runtime.execution.stopping import cancel_evenly


class Executor:
    """An ordered stream of ops with an error state of its own, and a scope that sends ops to it.

    It belongs to the context that is current when it is made or, if there is none, to the first that it is used with.
    With `asynchronous=False` each op is waited for, raises its own error and leaves no error state.
    """

    def __init__(self, asynchronous: bool = True) -> None:
        self._asynchronous = bool(asynchronous)
        self._context: ContextState | None = None
        self._state: ExecutorState | None = None
        if context := current_context():
            self._serves(context)

    @classmethod
    def _of(cls, context: ContextState, asynchronous: bool) -> Self:
        executor = cls.__new__(cls)
        executor._asynchronous, executor._context, executor._state = asynchronous, None, None
        executor._serves(context)
        return executor

    def _serves(self, context: ContextState) -> ExecutorState | None:
        if self._state is None:
            self._context, self._state = context, context.executors.take(self, self._asynchronous)
        return self._state if self._context is context else None

    def __enter__(self) -> Self:
        if self._context is not None:
            self._context.lifetime.check_open()
        scopes.enter(self, executors=(self,))
        return self

    def __exit__(self, *exc_info: object) -> None:
        scopes.leave(self)

    @property
    def error(self) -> FarsideError | None:
        """The earliest failure known so far, or None. Does not wait."""
        errors = self._state.errors if self._state else None
        return None if errors is None else errors.error()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for every op issued so far, and raise the root error if there is one."""
        if self._state is not None:
            self._state.wait(self._state.deadline(timeout))

    def clear_error(self, timeout: float | None = None) -> ErrorReport | None:
        """Let issued work settle and leave the error state. Gives a report, or None if nothing failed."""
        return None if self._state is None else _clear(self._state, timeout)

    def cancel(self, timeout: float | None = 1.0) -> None:
        """Discard work that has not started, and leave a CancelledError to clear.

        Waits up to `timeout` for the workers to receive the cancellation, but not for running ops to end.
        """
        if self._state is not None:
            _cancel(self._state, timeout)

    def __repr__(self) -> str:
        return f"Executor(asynchronous={self._asynchronous})"


def executor_for(context: ContextState, scope: scopes.Scope) -> ExecutorState:
    """The innermost executor in scope that belongs to this context, or else the thread's default one."""
    executors: tuple[Executor, ...] = scope.executors
    for executor in executors:
        if state := executor._serves(context):
            return state
    try:
        executor = context.per_thread.executor
    except AttributeError:
        executor = context.per_thread.executor = Executor._of(context, context.asynchronous)
        assert executor._state is not None
        executor._state.is_default = True
    assert executor._state is not None
    return executor._state


def current_executor(scope: scopes.Scope) -> ExecutorState | None:
    state: ExecutorState | None = scope.executors[0]._state if scope.executors else None
    if state is not None:
        return state
    context = current_context()
    return None if context is None else executor_for(context, scope)


def wait(timeout: float | None = None) -> None:
    """Wait for the current executor's ops, and raise its root error if there is one."""
    if state := current_executor(scopes.SCOPE.get()):
        state.wait(state.deadline(timeout))


def clear_error(timeout: float | None = None) -> ErrorReport | None:
    """Let the current executor's work settle and leave its error state. Gives a report, or None if nothing failed.

    It also clears this thread's default executors in other open contexts, if their errors have been raised.
    """
    current, report = current_executor(scopes.SCOPE.get()), None
    others = [own._state for context in open_contexts()[::-1] if (own := vars(context.per_thread).get("executor"))]
    if current is not None and not current.is_default:
        others = [state for state in others if state.services is not current.services]
    for state in filter(None, [current, *[x for x in others if x is not current and x.errors and not x.unseen()]]):
        if found := _clear(state, timeout):
            report = report._joined(found) if report else found
    return report


def cancel(timeout: float | None = 1.0) -> None:
    """Discard the current executor's work that has not started, and leave a CancelledError to clear."""
    if state := current_executor(scopes.SCOPE.get()):
        _cancel(state, timeout)


def _cancel(state: ExecutorState, timeout: float | None) -> None:
    state.services.lifetime.check_open()
    cancel_evenly(state, Deadline(timeout))


def _clear(state: ExecutorState, timeout: float | None) -> ErrorReport | None:
    deadline = state.deadline(timeout)
    report = state.clear(deadline)
    if report is not None and state.lost_writes:
        return report._listing(restorable(state.sequencer, deadline))
    return report
