"""Executors, as users see them."""

from __future__ import annotations

import contextlib
from typing import Self

from farside.core.errors import DeadlineExceededError, FarsideError, UnavailableError
from farside.core.waiting import Deadline
from farside.runtime import scopes
from farside.runtime.cluster import Cluster
from farside.runtime.incident import ErrorReport
from farside.runtime.pipeline import Pipeline
from farside.runtime.registry import current_cluster
from farside_protos import worker_pb2 as pb


class Executor:
    """An ordered stream of ops with an error state of its own, and a scope that sends ops to it.

    It belongs to the context that is current when it is made or, if there is none, to the first that it is used with.
    With `asynchronous=False` each op is waited for, raises its own error and leaves no error state.
    """

    def __init__(self, asynchronous: bool = True) -> None:
        self._asynchronous = bool(asynchronous)
        self._pipeline: Pipeline | None = None
        if cluster := current_cluster():
            self._serves(cluster)

    @classmethod
    def _of(cls, cluster: Cluster, asynchronous: bool) -> Self:
        executor = cls.__new__(cls)
        executor._asynchronous, executor._pipeline = asynchronous, None
        executor._serves(cluster)
        return executor

    def _serves(self, cluster: Cluster) -> Pipeline | None:
        if self._pipeline is None:
            self._pipeline = cluster.take_pipeline(self, self._asynchronous)
        return self._pipeline if self._pipeline.cluster is cluster else None

    def __enter__(self) -> Self:
        if self._pipeline is not None:
            self._pipeline.cluster.check_open()
        scopes.enter(self, executors=(self,))
        return self

    def __exit__(self, *exc_info: object) -> None:
        scopes.leave(self)

    @property
    def error(self) -> FarsideError | None:
        """The earliest failure known so far, or None. Does not wait."""
        incident = self._pipeline.incident if self._pipeline else None
        return None if incident is None else incident.error()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for every op issued so far, and raise the root error if there is one."""
        if self._pipeline is not None:
            self._pipeline.wait(self._pipeline.cluster.deadline(timeout))

    def clear_error(self, timeout: float | None = None) -> ErrorReport | None:
        """Let issued work settle and leave the error state. Gives a report, or None if nothing failed."""
        return None if self._pipeline is None else self._pipeline.clear(self._pipeline.cluster.deadline(timeout))

    def cancel(self, timeout: float | None = 1.0) -> None:
        """Discard work that has not started, and leave a CancelledError to clear.

        Waits up to `timeout` for the workers to have the order, but not for ops that are running.
        """
        if self._pipeline is None:
            return
        self._pipeline.cluster.check_open()
        deadline = Deadline(timeout)
        for link in self._pipeline.cancel():
            with contextlib.suppress(DeadlineExceededError, UnavailableError):
                link.query(pb.Query.PING, deadline)

    def __repr__(self) -> str:
        return f"Executor(asynchronous={self._asynchronous})"


def pipeline_for(cluster: Cluster, scope: scopes.Scope) -> Pipeline:
    """The innermost executor in scope that belongs to this context, or else the thread's default one."""
    for executor in scope.executors:
        if pipeline := executor._serves(cluster):
            return pipeline
    try:
        executor = cluster.per_thread.executor
    except AttributeError:
        executor = cluster.per_thread.executor = Executor._of(cluster, cluster.asynchronous)
    assert executor._pipeline is not None
    return executor._pipeline


def current_pipeline(scope: scopes.Scope) -> Pipeline | None:
    if scope.executors and scope.executors[0]._pipeline is not None:
        return scope.executors[0]._pipeline
    cluster = current_cluster()
    return None if cluster is None else pipeline_for(cluster, scope)


def wait(timeout: float | None = None) -> None:
    """Wait for the current executor's ops, and raise its root error if there is one."""
    if pipeline := current_pipeline(scopes.SCOPE.get()):
        pipeline.wait(pipeline.cluster.deadline(timeout))


def clear_error(timeout: float | None = None) -> ErrorReport | None:
    """Let the current executor's work settle and leave its error state. Gives a report, or None if nothing failed."""
    pipeline = current_pipeline(scopes.SCOPE.get())
    return None if pipeline is None else pipeline.clear(pipeline.cluster.deadline(timeout))
