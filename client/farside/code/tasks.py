"""Running a pool's tasks on one device."""

from __future__ import annotations

import math
import pickle
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from farside.code.packing import Packed, bytes_input, function_input
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.mesh.copies import extract
from farside.mesh.handle import MeshHandle
from farside.ops.code import pickles
from farside.ops.code.kernels import TASKS
from farside.runtime import (
    Call,
    Executor,
    Handle,
    RemoteDevice,
    RemoteHandle,
    Role,
    Scope,
    context_of,
    copy_on,
    dispatch_call,
    keep_copy,
    within,
)


@dataclass(eq=False, slots=True)
class Task:
    future: Future[Any]
    function: Packed
    bundle: bytes
    handles: Sequence[Handle]
    home: str | None  # the name of the worker that has to run it, as long as that is up
    site: str  # the line that submitted it
    started: bool = False  # as far as its future knows


class NotIssued(Exception):
    """The worker went down before it was given the tasks."""


class Runner:
    """It has an executor of its own, and clears that after each failure, so that none reaches another task."""

    def __init__(self, device: RemoteDevice, fetching: threading.Lock) -> None:
        """The devices of one worker share `fetching`."""
        self._device, self._fetching = device, fetching
        self._executor = Executor._of(context_of(device), True)
        self._scope = Scope().replace(policy="silent", executors=(self._executor,))

    def run(self, tasks: Sequence[Task]) -> list[tuple[bool, Any]]:
        """Whether each returned, and its result or its exception. The worker may leave out some at the end.

        The tasks share a function. Raises if none has an outcome of its own.
        """
        try:
            with within(self._scope):
                answer = self._issue(tasks).read(math.inf)
        except FarsideError as error:
            report = self._executor.clear_error(math.inf)
            root = error if report is None else report.error
            if (root.call_site or "").startswith(threading.__file__):
                root.call_site = tasks[0].site
            raise root from None
        return [_unpickled(*outcome) for outcome in pickle.loads(answer.data)]

    def _issue(self, tasks: Sequence[Task]) -> Handle:
        function, device = tasks[0].function, self._device
        handles, positions = [*function.captured.handles], dict[int, int]()
        for handle in (handle for task in tasks for handle in task.handles):
            if positions.setdefault(id(handle), len(handles)) == len(handles):
                handles.append(handle)
        listed = pickle.dumps([(task.bundle, [positions[id(handle)] for handle in task.handles]) for task in tasks])
        try:
            code = self._near(function_input(function.bundle, context_of(device)))
            inputs = (code, bytes_input(listed), *map(self._near, handles))
            return dispatch_call(
                Call(
                    TASKS, inputs, {"captured": len(function.captured.handles)}, device, role=Role(function.name, True)
                )
            )[0]
        except ConnectionError:
            if device.worker.status.reason is None:
                raise
            self._executor.clear_error(math.inf)
            raise NotIssued from None

    def _near(self, handle: Handle) -> Handle:
        """The value on this worker. It comes there once, whichever of the worker's devices asks first."""
        worker = self._device.worker
        if isinstance(handle, MeshHandle) and handle.layout.axis is None:
            good = [part for part in handle.parts if part.debug_info().state != "lost"] or handle.parts
            handle = min(good, key=lambda part: part.epoch.worker is not worker)
        if handle.shared or (handle.epoch is not None and handle.epoch.worker is worker):
            return handle
        if (copy := copy_on(handle, worker)) is None:
            with self._fetching:
                if (copy := copy_on(handle, worker)) is None:
                    copy = cast(RemoteHandle, extract(handle, self._device))
                    copy.wait(math.inf)
                    keep_copy(handle, copy)
        return copy


def _unpickled(returned: bool, data: bytes) -> tuple[bool, Any]:
    try:
        return returned, pickles.loads(data)
    except BaseException as cause:
        error = FailedPreconditionError(
            f"the client cannot unpickle the task's {'result' if returned else 'exception'} "
            f"({type(cause).__name__}: {cause}); give it the workers' libraries, in the same versions"
        )
        return False, error
