"""Waiting that Ctrl-C can interrupt at any moment.

`threading.Condition` and `Event` are written in Python, and a KeyboardInterrupt between two of their lines can leave a
lock held. Everything that a user's thread blocks on is therefore built on `SimpleQueue`, whose methods are atomic.

On Python 3.13.0, an interrupt at the jump that repeats a `while` loop, or a loop that ends in an `if`, skips the
`with` and `finally` of its own frame. So where a user's thread holds a lock, such a loop goes in a function.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import itertools
import math
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from operator import methodcaller
from queue import Empty, SimpleQueue
from types import CodeType
from typing import Any, Generic, ParamSpec, TypeVar

from farside.core.assigned import assigned
from farside.core.call_site import user_frame
from farside.core.errors import DeadlineExceededError, InvalidArgumentError, ResourceExhaustedError

P = ParamSpec("P")
T = TypeVar("T")

# A signal that lands on another thread does not wake this one, so no single sleep is longer than this.
_SLICE = 0.2

# Each is told, on the thread that waited, what for and since when (on `time.perf_counter`). For profiles.
WAIT_OBSERVERS: list[Callable[[str, float], None]] = []
# What each thread that is blocked waits for, since when and at which line, by its ident. For dashboards.
WAITING: dict[int, tuple[str, float, CodeType, int]] = {}


def _note(thread: int, what: str, began: float) -> None:
    """A thread gives its own line. Another that read its frames would hold its handles, and so make a write copy."""
    frame = user_frame()
    WAITING[thread] = what, began, frame.f_code, frame.f_lasti


def _report(what: str, began: float) -> None:
    for observer in WAIT_OBSERVERS:
        observer(what, began)


def check_seconds(name: str, value: float, *, zero: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not (value >= 0 if zero else value > 0):
        raise InvalidArgumentError(f"{name} is a {'' if zero else 'positive '}number of seconds, not {value!r}")
    return float(value)


class Deadline:
    __slots__ = ("_end", "timeout")

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._end = math.inf if timeout is None else time.monotonic() + check_seconds("timeout", timeout, zero=True)

    @staticmethod
    def inherited(default: float | None) -> Deadline:
        """That of the enclosing `bounded` call, or if there is none, one after `default` seconds."""
        return _ENCLOSING.get() or Deadline(default)

    def next_sleep(self, what: str) -> float:
        """How long to sleep before looking again. Raises once the time is up."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise self.exceeded(what)
        return min(left, _SLICE)

    def left(self) -> float:
        return max(0.0, min(self._end - time.monotonic(), threading.TIMEOUT_MAX))

    def exceeded(self, what: str) -> DeadlineExceededError:
        return DeadlineExceededError(f"gave up waiting for {what} after {self.timeout:g} s; the work goes on")


_ENCLOSING: ContextVar[Deadline | None] = ContextVar("farside.deadline", default=None)


def bounded(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function's keyword `timeout` the deadline of every wait inside it that has no timeout of its own."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        timeout: Any = kwargs.get("timeout")
        if timeout is None:
            return function(*args, **kwargs)
        with assigned({_ENCLOSING: Deadline(timeout)}):
            return function(*args, **kwargs)

    return call


class Signal:
    """Wakes the threads that wait for some state to change. Change the state first, then notify."""

    def __init__(self) -> None:
        self._waiters: set[SimpleQueue[None]] = set()

    def notify(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.put(None)

    def wait_until(
        self, ready: Callable[[], object], deadline: Deadline, what: str, meanwhile: Callable[[], None] | None = None
    ) -> None:
        waiter: SimpleQueue[None] = SimpleQueue()
        began, thread = time.perf_counter(), threading.get_ident()

        def wait() -> None:
            due = began + _SLICE
            while not ready():
                with contextlib.suppress(Empty):
                    waiter.get(timeout=deadline.next_sleep(what))
                if meanwhile is not None and time.perf_counter() > due:
                    meanwhile()
                    due = time.perf_counter() + _SLICE

        try:
            _note(thread, what, began)
            self._waiters.add(waiter)
            wait()
        finally:
            self._waiters.discard(waiter)
            WAITING.pop(thread, None)
            _report(what, began)


class Promise(SimpleQueue[T | Exception], Generic[T]):
    """One result or exception, put by any thread and taken by one."""

    def result(self, deadline: Deadline, what: str, meanwhile: Callable[[], None] | None = None) -> T:
        began, thread = time.perf_counter(), threading.get_ident()
        try:
            _note(thread, what, began)
            return self._result(deadline, what, meanwhile, began)
        finally:
            WAITING.pop(thread, None)

    def _result(self, deadline: Deadline, what: str, meanwhile: Callable[[], None] | None, began: float) -> T:
        while True:
            try:
                outcome = self.get(timeout=deadline.next_sleep(what)) if self.empty() else self.get()
            except Empty:
                if meanwhile is not None:
                    meanwhile()
                continue
            _report(what, began)
            if not isinstance(outcome, Exception):
                return outcome
            try:
                raise outcome
            finally:
                del outcome  # or the traceback, and the tensors in its frames, would be left in a cycle


def holding(locks: Iterable[threading.RLock], work: Callable[[], T]) -> T:
    """Do work under several locks. They are taken in one order everywhere, and no interrupt leaves one held."""
    ordered, deadline = sorted(set(locks), key=id), _ENCLOSING.get()
    taken: list[bool] = []
    acquire = methodcaller("acquire", timeout=-1 if deadline is None else deadline.left())
    release = map(methodcaller("release"), itertools.compress(ordered, taken))
    try:
        taken.extend(map(acquire, ordered))
        if deadline is not None and not all(taken):
            raise deadline.exceeded("another thread's write")
        return work()
    finally:
        deque(release, 0)


def in_background(work: Callable[[], T]) -> Promise[T]:
    """Run blocking work that is not safe to interrupt on a thread of its own."""
    promise: Promise[T] = Promise()
    pending = [work]

    def run() -> None:
        try:
            promise.put(pending.pop()())
        except Exception as error:
            promise.put(error.with_traceback(None))

    def start() -> None:
        try:
            threading.Thread(target=run, name="farside transfer", daemon=True).start()
        except RuntimeError as error:
            promise.put(ResourceExhaustedError(f"the client cannot start a thread ({error}); raise its limit"))

    # `Thread.start` waits on an Event, so even that is left to a thread that no signal interrupts.
    _thread.start_new_thread(start, ())
    return promise
