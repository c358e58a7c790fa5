"""The scopes that an op is issued in: device, placement policy, executors and interceptors."""

from __future__ import annotations

import contextlib
import sys
import threading
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from typing import Any

from farside.core.assigned import assigned
from farside.core.device_spec import DeviceSpec
from farside.core.errors import InvalidArgumentError
from farside.runtime.devices import VIRTUAL, Device, DeviceLike, as_spec, resolve_device
from farside.runtime.interceptors import Interceptor, VirtualDevice

_SUSPENDS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
POLICIES = ("silent", "warn", "explicit", "silent_for_int32")
_ANYWHERE = DeviceSpec()
_NO_INTERCEPTOR = Interceptor()


class Scope:
    """All scopes in force, as one value. It changes only if a block that it lies in is left out of turn."""

    __slots__ = ("_bare", "_outer", "by_name", "device", "executors", "interceptors", "policy", "spec", "token")

    def __init__(self) -> None:
        self.spec = _ANYWHERE
        self.device: Device | None = None
        self.by_name = False  # so the name is looked up again for inputs from another context
        self.policy: str | None = None
        self.executors: tuple[Any, ...] = ()  # innermost first; a scope only carries them
        self.interceptors: tuple[Interceptor, ...] = ()  # innermost first
        self.token = object()  # stands for this scope without keeping what it holds alive
        self._outer: Scope | None = None
        self._bare: Scope | None = None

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

    def last_interceptor(self) -> Interceptor:
        """The outermost one, which is the trace if there is one. If there is none, one whose hooks do nothing."""
        return self.interceptors[-1] if self.interceptors else _NO_INTERCEPTOR

    def bare(self) -> Scope:
        """This scope with no device and no interceptor."""
        if self._bare is None:
            self._bare = self.replace(spec=_ANYWHERE, device=None, interceptors=())
        return self._bare


SCOPE: ContextVar[Scope] = ContextVar("farside.scope", default=Scope())  # noqa: B039 (this one never changes)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # unlike a thread's id, never given to a later thread


THREAD = _Thread()


class _Block(Scope):
    """The scope inside one `with` block: that of its parent, with some changes.

    A generator keeps its blocks open while it is suspended, so they need not end innermost first, nor on the thread
    that began them. One that ends out of turn is emptied of its changes, for every thread that has it in force.
    """

    __slots__ = ("changes", "generator", "inner", "parent")

    def __init__(self, parent: Scope, changes: dict[str, Any], generator: int) -> None:
        self.changes: dict[str, Any] | None = changes  # None once it has ended out of turn
        self.generator = generator
        self.inner: dict[_Block, None] = {}  # the blocks that lie directly in this one
        self._move_into(parent)

    def _move_into(self, parent: Scope) -> None:
        while isinstance(parent, _Block) and parent.changes is None:
            parent._detach()
            parent = parent.parent
        self.parent: Scope = parent
        self._derive()
        if isinstance(parent, _Block):
            parent.inner[self] = None

    def _detach(self) -> None:
        if isinstance(self.parent, _Block):
            self.parent.inner.pop(self, None)

    def _derive(self) -> None:
        parent, changes = self.parent, self.changes or {}
        for name in ("spec", "device", "by_name", "policy"):
            setattr(self, name, changes.get(name, getattr(parent, name)))
        self.executors = changes.get("executors", ()) + parent.executors
        self.interceptors = changes.get("interceptors", ()) + parent.interceptors
        self.token, self._outer, self._bare = object(), None, None
        for block in list(self.inner):
            block._derive()

    def end(self) -> None:
        if SCOPE.get() is self:
            SCOPE.set(self.parent)
            self._detach()
            return
        self.changes, inner, self.inner = None, self.inner, {}
        self._derive()
        for block in list(inner):
            block._move_into(self)


def _generator() -> int:
    """What tells apart the generators that enter one object: the id of the frame of the `with`, if it can suspend."""
    frame = sys._getframe(3)
    return id(frame) if frame.f_code.co_flags & _SUSPENDS else 0


def enter(owner: object, **changes: Any) -> None:
    """For `__enter__`. `executors` and `interceptors` go before those in force. Threads may share the owner."""
    block = _Block(SCOPE.get(), changes, _generator())
    vars(owner).setdefault("_blocks", []).append(block)
    try:
        SCOPE.set(block)
    except BaseException:  # an interrupt, after which `__exit__` will not be called
        SCOPE.set(block.parent)
        raise


def leave(owner: object) -> None:
    """For `__exit__`: end the block that `enter` began, whichever others have begun or ended since."""
    blocks: list[_Block] = vars(owner).get("_blocks", [])
    generator, scope = _generator(), SCOPE.get()
    if isinstance(scope, _Block) and scope.generator == generator and scope in blocks:
        block = scope
    elif blocks:
        in_force = set()
        while isinstance(scope, _Block):
            in_force.add(scope)
            scope = scope.parent
        block = max(
            blocks[::-1], key=lambda b: (b.generator == generator != 0, b in in_force, b.generator == generator)
        )
    else:
        return
    block.end()
    blocks.remove(block)


def within(scope: Scope) -> assigned:
    """Put a scope in force for a block of the library's own, which cannot be suspended."""
    return assigned({SCOPE: scope})


def restored() -> assigned:
    """Goes before the library's own uses of `device` and the like, so that an interrupt leaves none in force."""
    return within(SCOPE.get())


class _Entered(contextlib.ContextDecorator):
    def __exit__(self, *exc_info: object) -> None:
        leave(self)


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
            enter(self)
            return scope.device
        elif name is None:
            spec, found = _ANYWHERE, None
        elif VIRTUAL and (found := VIRTUAL.get(str(name))):
            spec = _ANYWHERE
        else:
            spec = scope.spec.merge(name)
            found = resolve_device(spec)
        if isinstance(found, VirtualDevice):
            spec = _ANYWHERE
        enter(self, spec=spec, device=found, by_name=not isinstance(name, Device))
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
        enter(self, policy=self._name)
