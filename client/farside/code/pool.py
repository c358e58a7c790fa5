"""`Pool`: independent tasks, on whichever device is free.

Tasks wait on the client, where they can be cancelled or sent elsewhere. A thread for each device takes one, runs it and
takes the next. Only those of one `map`, whose futures nobody sees, go several at a time.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from farside.code.packing import ForArrays, Packed, Tensors, interned, packed, unwrapped
from farside.code.sharing import SharedArrays
from farside.code.tasks import NotIssued, Runner, Task
from farside.core.call_site import current_site
from farside.core.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from farside.core.progress import ProgressBar
from farside.core.waiting import Deadline
from farside.mesh.device import Mesh
from farside.ops.code.kernels import TASKS
from farside.runtime import (
    Call,
    DeviceLike,
    Handle,
    RemoteDevice,
    context_of,
    context_of_inputs,
    current_context,
    members_named,
    mixed_contexts,
)

__all__ = ["Pool"]

_LINGER_SECONDS = 1.0  # of a thread with nothing to do
_LOOK_SECONDS = 0.2  # between looks at the workers that are down
_BATCH_SECONDS = 0.01
_MOST_IN_BATCH = 1024
_MOST_BATCH_BYTES = 1 << 20


class Pool(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose tasks run on workers, one at a time on each device.

    By default it has every CPU device of the current context. A task gets read-only NumPy arrays for tensors, and may
    return anything that can be pickled.
    """

    def __init__(self, devices: Iterable[DeviceLike] | None = None) -> None:
        if devices is None:
            if (context := current_context()) is None:
                raise FailedPreconditionError(
                    "a pool is made of workers, and no context is open; call farside.connect()"
                )
            devices = [device for device in context.devices if device.spec.device_type == "CPU"]
        members: Any = members_named(devices)
        if other := next((device for device in members if not isinstance(device, RemoteDevice)), None):
            raise InvalidArgumentError(f"a pool is made of workers' devices, and {other} is not one")
        self._devices: tuple[RemoteDevice, ...] = members
        self._context = context_of(members[0])
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        # By the name of the worker that they have to run on, or None, each with its place in line.
        self._waiting: dict[str | None, deque[tuple[int, Task]]] = {None: deque()}
        self._waiting |= {device.worker.task: deque() for device in members}
        self._fetching = {device.worker.task: threading.Lock() for device in members}
        self._numbers = itertools.count()
        self._threads: dict[RemoteDevice, threading.Thread] = {}
        self._closed = False

    def __repr__(self) -> str:
        return f"Pool({[str(device) for device in self._devices]})"

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Run `fn(*args, **kwargs)` where its tensors are, or else on the first device that is free."""
        return self._submit(packed(unwrapped(fn)), [(args, kwargs)])[0]

    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[Any]:
        """The results in order. Quick tasks are sent in batches whose size is measured, so `chunksize` is not used."""
        deadline, function = Deadline(timeout), packed(unwrapped(fn))
        calls: Any = ((args, {}) for args in zip(*iterables, strict=False))
        return _in_order(deque(self._submit(function, calls, SharedArrays(writable=True))), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            waiting = [task for line in self._waiting.values() for _, task in line]
            self._changed.notify_all()
        for task in waiting if cancel_futures else ():
            task.future.cancel()
        while wait and (
            threads := [
                own for own in list(self._threads.values()) if own.is_alive() and own is not threading.current_thread()
            ]
        ):
            threads[0].join(_LOOK_SECONDS)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """Ctrl-C cancels what is waiting, and does not wait for the rest."""
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        try:
            self.shutdown(not interrupted, cancel_futures=interrupted)
        except KeyboardInterrupt:
            self.shutdown(False, cancel_futures=True)
            raise

    def _submit(
        self,
        function: Packed,
        calls: Iterable[tuple[Sequence[Any], Mapping[str, Any]]],
        for_arrays: ForArrays | None = None,
        *,
        anywhere: bool = False,
    ) -> list[concurrent.futures.Future[Any]]:
        self._context.lifetime.check_open()
        for device in self._devices:
            if device.worker.status.reason is None:
                device._check_able([TASKS], ())
        tasks, function, site = [], interned(function, self._context), current_site()
        for args, kwargs in calls:
            bundle = (tensors := Tensors(for_arrays)).of_arguments(function.name, args, kwargs)
            home = self._home([*function.captured.handles, *tensors.handles], len(function.captured.handles))
            tasks.append(
                Task(concurrent.futures.Future(), function, bundle, tensors.handles, None if anywhere else home, site)
            )
        with self._lock:
            if self._closed:
                raise FailedPreconditionError("this pool has been shut down; make a new one")
            self._start_threads()
            for task in tasks:
                self._waiting[task.home].append((next(self._numbers), task))
            self._changed.notify_all()
        return [task.future for task in tasks]

    def _home(self, handles: Sequence[Handle], captured: int) -> str | None:
        """The worker with the most bytes of the arguments. What the function has captured has no say."""
        held: dict[str, int] = {}
        for n, handle in enumerate(handles):
            if handle.trace is not None or (handle.parts and handle.layout is None):
                raise InvalidArgumentError(
                    "a task takes no traced tensor, and none on a parallel device; submit it outside the traced "
                    "function, or pass what unpack gives"
                )
            if (theirs := context_of_inputs(handle.parts or [handle])) not in (None, self._context):
                raise mixed_contexts(theirs, self._context)
            if isinstance(mesh := handle.device, Mesh):
                mesh._allow_gather(
                    Call(TASKS, (handle,), {}), "a task is given whole tensors", "use map_shards instead"
                )
            if n >= captured and handle.epoch is not None and (worker := handle.epoch.worker.task) in self._waiting:
                held[worker] = held.get(worker, 0) + (handle.spec.nbytes or 0)
        return max(held, key=held.__getitem__, default=None)

    # ---- The devices' threads ----

    def _start_threads(self) -> None:
        for device in self._devices:
            if device not in self._threads or not self._threads[device].is_alive():
                thread = threading.Thread(target=self._serve, args=(device,), name="farside pool", daemon=True)
                self._threads[device] = thread
                thread.start()

    def _serve(self, device: RemoteDevice) -> None:
        runner, pace = None, _Pace()
        while batch := self._next(device, pace):
            if not (tasks := [task for _, task in batch if task.started or task.future.set_running_or_notify_cancel()]):
                continue
            began = time.perf_counter()
            try:
                self._check_some_are_up()
                outcomes = (runner := runner or Runner(device, self._fetching[device.worker.task])).run(tasks)
            except NotIssued:
                outcomes = []
            except Exception as error:
                outcomes = [(False, error.with_traceback(None))] * len(tasks)
            pace.note(tasks[0].function, len(outcomes), time.perf_counter() - began)
            self._hand_back(batch, set(tasks[len(outcomes) :]))
            _settle(tasks, outcomes)
            del batch, tasks, outcomes  # so that an idle thread holds no tensor

    def _check_some_are_up(self) -> None:
        self._context.lifetime.check_open()
        if all(reasons := [device.worker.status.reason for device in self._devices]):
            raise UnavailableError(f"no worker of the pool is up: {reasons[0]}")

    def _next(self, device: RemoteDevice, pace: _Pace) -> list[tuple[int, Task]]:
        """Nothing once the thread should end."""
        idle_since = time.monotonic()
        with self._lock:
            while not (lines := self._lines_for(device.worker.task)):
                if not any(self._waiting.values()) and (
                    self._closed or time.monotonic() > idle_since + _LINGER_SECONDS
                ):
                    self._threads.pop(device, None)
                    return []
                self._changed.wait(_LOOK_SECONDS)
            line = min(lines, key=lambda line: line[0][0])
            batch = [line.popleft()]
            function, nbytes = batch[0][1].function, len(batch[0][1].bundle)
            most = min(pace.size_for(function), len(line) // len(self._devices) + 1)
            while len(batch) < most and line[0][1].function is function and nbytes < _MOST_BATCH_BYTES:
                if list(map(id, line[0][1].handles)) != list(map(id, batch[0][1].handles)):  # They fail together.
                    break
                batch.append(line.popleft())
                nbytes += len(batch[-1][1].bundle)
            if self._closed and not any(self._waiting.values()):
                self._changed.notify_all()
            return batch

    def _lines_for(self, worker: str) -> list[deque[tuple[int, Task]]]:
        """A worker that is down takes nothing, unless all are, and then its thread fails what is left."""
        down = {device.worker.task for device in self._devices if device.worker.status.reason is not None}
        if worker in down and len(down) < len(self._waiting) - 1:
            return []
        return [self._waiting[home] for home in (None, worker, *down) if self._waiting[home]]

    def _hand_back(self, batch: list[tuple[int, Task]], unrun: set[Task]) -> None:
        if unrun:
            with self._lock:
                for number, task in reversed([item for item in batch if item[1] in unrun]):
                    task.started = True
                    self._waiting[task.home].appendleft((number, task))
                self._start_threads()
                self._changed.notify_all()


class _Pace:
    """How many tasks of one `map` to send at a time."""

    def __init__(self) -> None:
        self._function, self._size = 0, 1

    def size_for(self, function: Packed) -> int:
        return self._size if id(function) == self._function else 1

    def note(self, function: Packed, count: int, seconds: float) -> None:
        size = min(4 * self.size_for(function), _MOST_IN_BATCH, int(count * _BATCH_SECONDS / max(seconds, 1e-6)))
        self._function, self._size = id(function), max(1, size)


def _settle(tasks: Sequence[Task], outcomes: Sequence[tuple[bool, Any]]) -> None:
    for task, (returned, value) in zip(tasks, outcomes, strict=False):
        task.handles = ()
        with contextlib.suppress(BaseException):  # from a callback, whose other exceptions the future logs
            (task.future.set_result if returned else task.future.set_exception)(value)


def _in_order(futures: deque[concurrent.futures.Future[Any]], deadline: Deadline) -> Iterator[Any]:
    total, bar = len(futures), ProgressBar("map", len(futures), "tasks")
    shown = time.monotonic()
    try:
        while futures:
            if time.monotonic() > shown + _LOOK_SECONDS:
                shown = time.monotonic()
                if bar.is_due():
                    bar.show(total - sum(not future.done() for future in futures))
            if futures[0].done():
                yield futures.popleft().result()
            else:
                concurrent.futures.wait([futures[0]], deadline.next_sleep("a task"))
    finally:
        bar.erase()
        for future in futures:
            future.cancel()
