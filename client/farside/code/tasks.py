"""Running a pool's tasks on one device."""

from __future__ import annotations

import math
import pickle
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from farside.code.packing import Packed, bytes_input, function_input
from farside.core.errors import FailedPreconditionError, FarsideError
from farside.mesh.copies import extract
from farside.mesh.handle import MeshHandle
from farside.ops.code import pickles
from farside.ops.code.kernels import TASKS
from farside.ops.table import OPS
from farside.runtime import Call, Executor, Handle, RemoteDevice, RemoteWorker, Scope, context_of, dispatch_call, within

_PLACING = threading.Lock()


@dataclass(eq=False, slots=True)
class Task:
    future: Future[Any]
    function: Packed
    bundle: bytes
    handles: Sequence[Handle]
    home: RemoteWorker | None  # where it has to run, as long as that is up
    started: bool = False  # as far as its future knows


class NotIssued(Exception):
    """The worker went down before it was given the tasks."""


class Runner:
    """It has an executor of its own, and clears that after each failure, so that none reaches another task."""

    def __init__(self, device: RemoteDevice) -> None:
        self._device = device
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
            raise (error if report is None else report.error) from None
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
            return dispatch_call(Call(TASKS, inputs, {"captured": len(function.captured.handles)}, device))[0]
        except ConnectionError:
            if device.worker.status.reason is None:
                raise
            self._executor.clear_error(math.inf)
            raise NotIssued from None

    def _near(self, handle: Handle) -> Handle:
        """The value, or a copy of it on this worker that lasts as long. So it comes once, for any number of devices."""
        device, worker = self._device, self._device.worker
        if isinstance(handle, MeshHandle) and handle.layout.axis is None:
            handle = min(handle.replicas(), key=lambda part: part.epoch.worker is not worker)
        if handle.epoch is not None and handle.epoch.worker is worker:
            return handle
        with _PLACING:
            copies = handle.copies = handle.copies or {}
            place = copies.setdefault(worker.session, [threading.Lock(), None])
        with place[0]:
            if place[1] is None and isinstance(handle, MeshHandle):
                (whole := extract(handle, device)).wait(math.inf)
                place[1] = whole
            elif place[1] is None:  # Any op makes an implicit copy, which is kept until memory is short.
                dispatch_call(Call(OPS["reshape"], (handle,), {"shape": handle.known_spec().shape}, device))[0].wait(
                    math.inf
                )
                place[1] = True
        return handle if place[1] is True else place[1]


def _unpickled(returned: bool, data: bytes) -> tuple[bool, Any]:
    try:
        return returned, pickles.loads(data)
    except Exception as cause:
        error = FailedPreconditionError(
            f"the client cannot unpickle the task's {'result' if returned else 'exception'} "
            f"({type(cause).__name__}: {cause}); give it the workers' libraries, in the same versions"
        )
        return False, error
