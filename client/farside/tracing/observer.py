"""Following the user's lines while a function is traced, to learn what Python state they read and write."""

from __future__ import annotations

import contextlib
import inspect
import logging
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from farside.array_api.tensor import KINDS, Tensor
from farside.core.assigned import assigned
from farside.tracing import watches
from farside.tracing.mentions import ATTRIBUTE, CONSTANT, GLOBAL, LOCAL, Mention, mentions
from farside.tracing.watches import ATOMS, MISSING, Steps, Watch

OBSERVER: ContextVar[Observer | None] = ContextVar("farside.observer", default=None)

_WHOLE = ("__iter__", "items", "keys", "values")
_MAX_VISITS = 1000  # Following a line takes hundreds of times as long as running it.


class _Place(NamedTuple):
    value: Any
    root: Any = None  # None if there is no way to reach the value again
    steps: Steps = ()


class _Access(NamedTuple):
    watch: Watch
    place: _Place  # with the value from before the first access
    read: bool  # the first access was a read


def _cell(function: Any, position: int) -> Any:
    return function.__closure__[position].cell_contents


def _hook(frame: FrameType, event: str, argument: Any) -> Any:
    observer = OBSERVER.get()
    if observer is not None and event == "call" and observer.is_users(frame.f_globals):
        if sys.gettrace() is _hook:
            return observer.on_line
        for line in mentions(frame.f_code):
            observer.note(frame, line)
    return None


class Observer:
    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.watches: list[Watch] = []
        self.inherited: list[Watch] = []  # those of the traced functions that it calls
        self.arrays: dict[int, weakref.ref[Any]] = {}  # the tensors and NumPy arrays that the code has named
        self.lost: list[Watch] = []  # what it changes, and would have to change on every call
        self._package = str(getattr(function, "__module__", None)).partition(".")[0]
        self._users: dict[int, bool] = {}
        self._visits: Counter[tuple[int, int | None]] = Counter()
        # These hold objects only until the function returns.
        self._arguments = {id(x): _Place(x, x) for x in arguments if not isinstance(x, ATOMS)}
        self._places = dict(self._arguments)
        self._cells: dict[str, dict[int, _Place]] = {}
        self._accesses: dict[tuple[int, Steps], _Access] = {}
        self._stored: set[tuple[int, Steps]] = set()
        self._meet(function)

    def call(self, work: Callable[[], Any]) -> Any:
        """A debugger keeps its hook. The profiler's then serves, which cannot tell which lines of a function ran."""
        free = sys.gettrace() in (None, _hook)
        get, install = (sys.gettrace, sys.settrace) if free else (sys.getprofile, sys.setprofile)
        outermost = OBSERVER.get() is None
        with assigned({OBSERVER: self}):
            try:
                if get() is None:
                    install(_hook)
                result = work()
            finally:
                if outermost and get() is _hook:
                    install(None)
        self._conclude()
        return result

    def is_users(self, module: dict[str, Any]) -> bool:
        """Given a module's globals. An installed library counts only if the traced function is from it."""
        if (known := self._users.get(id(module))) is None:
            package, file = str(module.get("__name__")).partition(".")[0], str(module.get("__file__"))
            foreign = package in sys.stdlib_module_names or "site-packages" in file or "dist-packages" in file
            known = self._users[id(module)] = package != "farside" and (package == self._package or not foreign)
        return known

    def on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and OBSERVER.get() is self:  # A generator may go on afterwards.
            self.note(frame, frame.f_lineno)
        return self.on_line

    def note(self, frame: FrameType, line: int | None) -> None:
        key = id(frame.f_code), line
        self._visits[key] = visits = self._visits[key] + 1
        if visits > _MAX_VISITS:
            return
        for mention, stored in mentions(frame.f_code).get(line, ()):
            with contextlib.suppress(Exception):  # Objects can fail in any way when inspected.
                if self._reports(frame, mention):
                    break
                self._note(frame, mention, stored)
        # Before 3.13, Python copies this back after a hook. Unless it is fresh, that undoes other threads' assignments.
        frame.f_locals  # noqa: B018

    def _reports(self, frame: FrameType, mention: Mention) -> bool:
        """Whether it is `print` or a logger's method. What the rest of its line reads is then no part of the trace."""
        if mention.kind != ATTRIBUTE:
            return mention == (GLOBAL, "print", None)
        if mention.key not in ("debug", "info", "warning", "error", "log"):
            return False
        owner = self._reach(frame, mention.owner)[0].value
        return owner is logging or isinstance(owner, logging.Logger | logging.LoggerAdapter)

    def _note(self, frame: FrameType, mention: Mention, stored: bool) -> None:
        place, reached = self._reach(frame, mention)
        value, root, steps = place
        self._meet(value)
        if root is None or not steps or isinstance(value, ModuleType):
            return
        key, stored = (id(root), steps), stored and reached is mention
        if stored:
            self._stored.add(key)
        self._places.setdefault(id(value), place)
        if key in self._accesses or (isinstance(value, dict) and not stored and not _takes_all(mention, reached)):
            return
        held = (lambda: root) if not type(root).__weakrefoffset__ else weakref.ref(root)
        site = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        watch = Watch(held, steps, watches.marked(value, self._meet), str(reached), site)
        self._accesses[key] = _Access(watch, place, not stored)

    def _reach(self, frame: FrameType, mention: Mention) -> tuple[_Place, Mention]:
        """Where the longest start of a mention leads that can be followed without running the user's code."""
        kind, key, before = mention
        if kind == CONSTANT:
            return _Place(key), mention
        if kind == GLOBAL:
            module = frame.f_globals
            return _Place(module.get(key), module if key in module else None, ((dict.get, key),)), mention
        if kind == LOCAL:
            return self._local(frame, key), mention
        owner, reached = self._reach(frame, before)
        step: Any = None
        if reached is before and kind == ATTRIBUTE:
            step = (getattr, key) if self._is_plain(owner.value, key) else None
        elif reached is before:
            self._note(frame, key, False)
            index, part = self._reach(frame, key)
            if part is key and isinstance(index.value, ATOMS) and isinstance(owner.value, dict | list | tuple):
                step = (dict.get if isinstance(owner.value, dict) else operator.getitem, index.value)
        if step is None:
            return owner, reached
        return _Place(watches.walk(owner.value, (step,)), owner.root, (*owner.steps, step)), mention

    def _local(self, frame: FrameType, name: str) -> _Place:
        value = frame.f_locals.get(name, MISSING)
        if name in frame.f_code.co_freevars:
            for _, function, steps in self._cells.get(name, {}).values():
                if watches.walk(function, steps) is value:
                    return _Place(value, function, steps)
        if isinstance(value, ATOMS):
            return _Place(value)
        return _Place(value, value) if type(value).__weakrefoffset__ else self._places.get(id(value), _Place(value))

    def _is_plain(self, owner: Any, name: str) -> bool:
        if isinstance(owner, (Tensor, np.ndarray, *ATOMS)):
            return False
        if isinstance(owner, ModuleType):
            return self.is_users(vars(owner)) and name in vars(owner)
        found = inspect.getattr_static(owner, name, MISSING)
        if found is MISSING:
            return not hasattr(type(owner), "__getattr__")
        self._meet(found)
        field = isinstance(found, MemberDescriptorType) or name in getattr(type(owner), "_fields", ())
        return field or not hasattr(type(found), "__get__") or name in getattr(owner, "__dict__", ())

    def _meet(self, value: Any) -> None:
        """A frame does not show its cells, so they are taken from functions before those are called."""
        if isinstance(value, Tensor | np.ndarray):
            self.arrays[id(value)] = weakref.ref(value)
        elif isinstance(value, FunctionType):
            for position, name in enumerate(value.__code__.co_freevars):
                cell = (value.__closure__ or ())[position]
                self._cells.setdefault(name, {}).setdefault(id(cell), _Place(cell, value, ((_cell, position),)))
            self._meet(vars(value).get("__wrapped__"))
        elif inspect.ismethod(value):
            self._meet(value.__func__)
        elif callable(value) and isinstance(call := type(value).__call__, FunctionType):
            self._meet(call)

    def _conclude(self) -> None:
        """What the function itself changes is not watched. That happens only this once, which may be a mistake."""
        for key, (watch, (old, root, _), read) in self._accesses.items():
            new = watch.read()
            if watches.fits(watch.mark, new):
                self.watches += [] if key in self._stored else [watch]
            elif read and not any(old is unset for unset in (None, MISSING, False)):  # Those are set on first use.
                tally = type(old) is type(new) is int or (old is new and isinstance(old, list))
                self.lost += [watch] if type(new) in KINDS or (id(root) in self._arguments and not tally) else []
        for watch in self.inherited:
            if (id(watch.root()), watch.steps) not in self._stored and watches.fits(watch.mark, watch.read()):
                self.watches.append(watch)
        for held in (self._arguments, self._places, self._cells, self._accesses, self._stored):
            held.clear()


def _takes_all(mention: Mention, reached: Mention) -> bool:
    """Whether all of a dict is read. Otherwise its entries count one by one, wherever they are named."""
    return mention.owner is reached and mention.key in _WHOLE
