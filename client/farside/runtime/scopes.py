"""The scopes that an op is issued in: device, placement policy, executors and interceptors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from farside.core.device_spec import DeviceSpec
from farside.core.errors import InvalidArgumentError
from farside.runtime.devices import VIRTUAL, Device, DeviceLike, VirtualDevice, as_spec, resolve_device

if TYPE_CHECKING:
    from farside.runtime.call import Interceptor
    from farside.runtime.executor import Executor

POLICIES = ("silent", "warn", "explicit", "silent_for_int32")
_ANYWHERE = DeviceSpec()


class Scope:
    """All scopes in force, as one immutable value."""

    __slots__ = ("_outer", "by_name", "device", "executors", "interceptors", "parent", "policy", "spec", "token")

    def __init__(self) -> None:
        self.spec = _ANYWHERE
        self.device: Device | None = None
        self.by_name = False  # so the name is looked up again for inputs from another context
        self.policy: str | None = None
        self.executors: tuple[Executor, ...] = ()  # innermost first
        self.interceptors: tuple[Interceptor, ...] = ()  # innermost first
        self.parent: Scope | None = None
        self.token = object()  # stands for this scope without keeping what it holds alive
        self._outer: Scope | None = None

    def replace(self, **changes: Any) -> Scope:
        scope = Scope()
        scope.spec, scope.device, scope.by_name, scope.policy = self.spec, self.device, self.by_name, self.policy
        scope.executors, scope.interceptors = self.executors, self.interceptors
        for name, value in changes.items():
            setattr(scope, name, value)
        return scope

    def outer(self) -> Scope:
        """The scope that the innermost interceptor works in: this one, without it."""
        if self._outer is None:
            self._outer = self.replace(interceptors=self.interceptors[1:])
        return self._outer

    def bare(self) -> Scope:
        """This scope with no device and no interceptor."""
        return self.replace(spec=_ANYWHERE, device=None, interceptors=())


SCOPE: ContextVar[Scope] = ContextVar("farside.scope", default=Scope())  # noqa: B039 (a Scope is immutable)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # unlike a thread's id, never given to a later thread


THREAD = _Thread()


def push(**changes: Any) -> None:
    """Enter a scope that `pop` leaves. The way back is kept in the scope, so threads can enter one object at once."""
    scope = SCOPE.get()
    SCOPE.set(scope.replace(parent=scope, **changes))


def pop() -> None:
    parent = SCOPE.get().parent
    if parent is not None:
        SCOPE.set(parent)


@contextlib.contextmanager
def within(scope: Scope) -> Iterator[None]:
    previous = SCOPE.get()
    try:
        SCOPE.set(scope)
        yield
    finally:
        SCOPE.set(previous)


class _Entered(contextlib.ContextDecorator):
    def __exit__(self, *exc_info: object) -> None:
        pop()


class device(_Entered):
    """A scope in which ops run on the first device that matches `name`.

    Nested names merge field by field, the inner one winning. None lifts the enclosing scopes. Entering gives the
    device, and raises if none matches.
    """

    def __init__(self, name: DeviceLike | None) -> None:
        self._name = name if name is None or isinstance(name, Device) else as_spec(name)

    def __enter__(self) -> Device | None:
        name, scope = self._name, SCOPE.get()
        found: Device | None
        if isinstance(name, Device):
            spec, found = name.spec, name
        elif name == _ANYWHERE:
            spec, found = scope.spec, scope.device
        elif name is None:
            spec, found = _ANYWHERE, None
        elif VIRTUAL and (found := VIRTUAL.get(str(name))):
            spec = _ANYWHERE
        else:
            spec = scope.spec.merge(name)
            found = resolve_device(spec)
        if isinstance(found, VirtualDevice):
            spec = _ANYWHERE
        push(spec=spec, device=found, by_name=not isinstance(name, Device))
        return found


def check_policy(name: str) -> str:
    if name not in POLICIES:
        raise InvalidArgumentError(f"the placement policy is one of {', '.join(map(repr, POLICIES))}, not {name!r}")
    return name


class placement_policy(_Entered):
    """A scope that says what becomes of an input that is on another device than its op.

    "silent" copies it, "warn" copies it and warns, "explicit" refuses, and "silent_for_int32" copies only int32.
    """

    def __init__(self, name: str) -> None:
        self._name = check_policy(name)

    def __enter__(self) -> None:
        push(policy=self._name)
