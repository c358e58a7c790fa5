"""Running file ops on an executor of their own, so that one that fails raises at its call and harms nothing else."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias

from farside.core.errors import DeadlineExceededError, DTypeError, FarsideError, InvalidArgumentError, NotFoundError
from farside.core.waiting import Deadline
from farside.ops.table import Op
from farside.runtime import (
    Call,
    ContextState,
    Device,
    DeviceLike,
    Executor,
    Handle,
    RemoteDevice,
    RemoteHandle,
    Scope,
    VirtualDevice,
    context_of,
    current_context,
    default_device,
    dispatch_call,
    resolve_device,
    within,
)

PathLike: TypeAlias = str | os.PathLike[str]
Outputs: TypeAlias = list[tuple[Handle, ...]]  # of each op


def encode_path(path: PathLike) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike):
        raise DTypeError(f"a path is a string or a pathlib.Path, not {type(path).__name__}")
    try:
        return os.fsdecode(path).replace(os.sep, "/").encode(errors="surrogateescape")
    except UnicodeError:
        raise InvalidArgumentError(f"the path {path!r:.200} is not valid text") from None


def file_device(device: DeviceLike | None, *, virtual: bool = False) -> Device:
    """Where a file op runs: as any op with no tensor input, but on a real device, which for a mesh is its first."""
    found = default_device() if device is None else resolve_device(device)
    if isinstance(found, VirtualDevice) and virtual and found._member_devices():
        return found
    if found._lays_out:
        return found._member_devices()[0]
    if isinstance(found, VirtualDevice):
        raise InvalidArgumentError(f"{found} has no files; name one of the devices that it is made of, with device=")
    return found


def has_op(device: Device, op: Op) -> bool:
    return not (isinstance(device, RemoteDevice) and device.worker.abilities.lack([op]))


def writers(handles: Iterable[Handle]) -> Callable[[Handle | None], Device]:
    """Which device writes each of these: one for each worker. The first of them writes what is on the client."""
    devices = {handle.device.worker: handle.device for handle in handles if isinstance(handle, RemoteHandle)}
    first = next(iter(devices.values())) if devices else first_real(file_device(None, virtual=True))
    return lambda handle: devices[handle.device.worker] if isinstance(handle, RemoteHandle) else first


def first_real(device: Device) -> Device:
    return first_real(device._member_devices()[0]) if isinstance(device, VirtualDevice) else device


class FileOps:
    """The file ops of one call. Leaving the scope early cancels the unfinished ones."""

    def __init__(self, device: Device) -> None:
        self.context: ContextState | None = context_of(device) if isinstance(device, RemoteDevice) else None
        self._unsettled = False
        self._scope = Scope().replace(policy="silent")
        if context := self.context or current_context():
            context.lifetime.check_open()
            self._scope.executors = (Executor._of(context, True),)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._unsettled:
            with contextlib.suppress(FarsideError):
                self._scope.executors[0].cancel(0.0 if isinstance(error, DeadlineExceededError) else 1.0)
        if isinstance(error, NotFoundError) and self.context is None and self._scope.executors:
            error.add_note(
                "This looked in the client's current folder. For a worker's files, pass device= or use a scope."
            )

    def run(self, calls: Sequence[Call], meanwhile: Callable[[Outputs], None] | None = None) -> Outputs:
        """Run ops side by side, and wait for them all. `meanwhile` is given their outputs a few times a second."""
        outputs, refusal = [], None
        self._unsettled = bool(self._scope.executors)
        try:
            with within(self._scope):
                outputs = [dispatch_call(call) for call in calls]
        except FarsideError as error:
            refusal = error
        if meanwhile is not None and self.context is not None and refusal is None:
            self._wait(self.context.lifetime.deadline(None), lambda: meanwhile(outputs))
        report = self._scope.executors[0].clear_error() if self._unsettled else None
        self._unsettled = False
        if report is not None:
            raise report.error
        if refusal is not None:
            raise refusal
        return outputs

    def _wait(self, deadline: Deadline, meanwhile: Callable[[], None]) -> None:
        """Until the ops are done or one has failed."""
        executor = self._scope.executors[0]
        while executor.error is None:
            pause = deadline.next_sleep("issued ops")
            try:
                return executor.wait(pause)  # type: ignore[no-any-return]
            except DeadlineExceededError:
                meanwhile()
            except FarsideError:
                return

    def ask(self, op: Op, device: Device, *inputs: Handle, **attrs: Any) -> Any:
        """Run one op that answers in JSON."""
        return self.ask_all([Call(op, inputs, attrs, device)])[0]

    def ask_all(self, calls: Sequence[Call]) -> list[Any]:
        return [json.loads(answer.read().tobytes()) for (answer,) in self.run(calls)]
