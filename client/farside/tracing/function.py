"""The `function` decorator, and its cache of traces."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, wrap, wrapper_of
from farside.array_api.variable import Variable
from farside.core import nest
from farside.core.call_site import warn
from farside.core.errors import DTypeError
from farside.core.tensor_spec import TensorSpec
from farside.graph.ops import FUNCTION
from farside.runtime import SCOPE, Device, Handle, current_context, to_handles
from farside.tracing.equality import exact
from farside.tracing.graph import Graph
from farside.tracing.observer import OBSERVER
from farside.tracing.routine import Routine
from farside.tracing.traced import Placeholder, Traced, trace_function
from farside.tracing.values import ANYWHERE, OPEN, TracedHandle
from farside.tracing.watches import Watch, first_stale

MAX_TRACES = 64
# There is one warning, when this many traces fall within twice as many calls.
_SUSPICIOUS_TRACES = 5


@dataclass(slots=True)
class _Entry:
    traced: Traced
    routine: Routine
    watches: Sequence[Watch]  # those that there has been no warning about
    used: int = 0  # the number of the last call


class Function:
    """A function that is traced once for each kind of arguments, and then runs as one op on each device it uses."""

    def __init__(self, python_function: Callable[..., Any]) -> None:
        if not callable(python_function):
            raise DTypeError(f"@function decorates a function, not {type(python_function).__name__}")
        functools.update_wrapper(self, python_function, updated=())
        self._function = python_function
        self._name: str = getattr(python_function, "__name__", type(python_function).__name__)
        self._traces: dict[Hashable, _Entry] = {}
        self._lock = threading.RLock()
        self._calls = 0
        self._traced_at: list[int] | None = []  # None once there has been a warning
        self._warned: set[str] = set()
        self._methods: dict[int, Function] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, ())

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], tied: Collection[Handle]) -> Any:
        """The variables that are `tied` are captured rather than passed, so that the trace knows their identity."""
        layout: nest.Layout = None
        leaves: Sequence[Any] = args
        if kwargs or any([isinstance(arg, (tuple, list, dict)) for arg in args]):  # noqa: C419 (faster)
            leaves, layout = nest.flatten((args, kwargs))
        scope, traces = SCOPE.get(), OPEN.get()
        key: list[Any] = [
            layout,
            scope.device,
            scope.device and scope.spec,
            scope.policy,
            current_context(),
            traces and traces[0].default,
        ]
        if layout is not None:
            key += map(exact, nest.odd_keys(layout))
        inputs: list[Handle] = []
        given, variables = [], {}
        for leaf in leaves:
            if isinstance(leaf, Variable):
                if leaf._resource in tied:
                    key.append(leaf._resource)
                    continue
                variables[len(inputs)], handle = leaf, leaf._resource
                key.append(Variable)
            elif isinstance(leaf, Tensor):
                handle = leaf._handle()
                if type(leaf) is not Tensor:
                    key.append(leaf._wrapper)
            elif isinstance(leaf, (np.ndarray, np.generic)):
                (handle,) = to_handles(FUNCTION, (leaf,), keep=bool(scope.interceptors))
            else:
                key.append(exact(leaf))
                continue
            spec = handle.spec if handle.spec.nbytes is not None else handle.known_spec()
            key += (spec._key, handle.literal or handle.device)
            inputs.append(handle)
            given.append(leaf)
        resources = [inputs[position] for position in variables]
        if resources and len(set(resources)) < len(resources):
            return self._call(args, kwargs, {*tied, *[x for x, count in Counter(resources).items() if count > 1]})
        self._calls += 1
        cache_key = tuple(key)
        try:
            entry = self._traces.get(cache_key)
        except TypeError:
            raise self._unhashable(leaves) from None
        if entry is None:
            with self._lock:
                entry = self._traces.get(cache_key) or self._trace(cache_key, args, kwargs, inputs, tied)
        traced, routine, entry.used = entry.traced, entry.routine, self._calls
        if resources and (also_captured := traced.mentioned.intersection(resources)):
            return self._call(args, kwargs, {*tied, *also_captured})
        if traces:
            traces[0]._note_variables(traced.mentioned)
            if observer := OBSERVER.get():  # The enclosing trace will stand in for this one.
                observer.inherited += entry.watches
                observer.arrays.update({id(reference()): reference for reference in traced.outside})
        if traced.changed:
            traced.check_changed_once(given)
            if traced.entangled(given) or traced.changes_a_capture(given):
                return self._untraced(args, kwargs)
        if traced.taped:
            if traced.taped.repeated_in(inputs):
                return self._untraced(args, kwargs)
            if traces:
                traced.taped.pass_on(inputs)
        while entry.watches and (stale := first_stale(entry.watches)):
            entry.watches = [watch for watch in entry.watches if watch is not stale]
            self._warn_once(
                f"{stale.name} has changed since {self._name} was traced, and calls go on using the value that was "
                f"read at {stale.site}; pass it as an argument, or make it a Variable and assign to that"
            )
        inputs += traced.captured()
        return traced.call(routine, inputs, given, traced.written | variables if variables else traced.written)

    def _untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the Python itself, on tensors and giving tensors, as a trace would."""
        leaves, layout = nest.flatten((args, kwargs))
        args, kwargs = nest.unflatten(
            layout,
            [
                wrap(to_handles(FUNCTION, (x,), keep=False)[0]) if isinstance(x, np.ndarray | np.generic) else x
                for x in leaves
            ],
        )
        results, layout = nest.flatten(self._function(*args, **kwargs))
        return nest.unflatten(layout, [asarray(x) if isinstance(x, np.ndarray | Variable) else x for x in results])

    def _traced(self, layout: nest.Layout, leaves: Sequence[Any], default: Device | None = None) -> Traced:
        traced = trace_function(self._name, self._function, layout, leaves, default)
        for name in traced.lost:
            self._warn_once(
                f"{self._name} sets or deletes {name}, but its Python runs only to be traced, so calls do not make "
                "that change; return the new value, write into a tensor argument in place, or assign to a Variable"
            )
        return traced

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def _trace(
        self,
        cache_key: Hashable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Handle],
        tied: Collection[Handle],
    ) -> _Entry:
        for handle in inputs:
            if isinstance(handle, TracedHandle) and not handle.live:
                raise handle.escaped()
        leaves, layout = nest.flatten((args, kwargs))
        handles = iter(inputs)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Variable) and leaf._resource in tied:
                continue
            if isinstance(leaf, Tensor | np.ndarray | np.generic):
                handle = next(handles)
                variable = isinstance(leaf, Variable)
                leaves[position] = Placeholder(handle.spec, handle.device, handle.literal, variable, wrapper_of(leaf))
        traced = self._traced(layout, leaves)
        if not OPEN.get():
            self._note_trace()
        entry = _Entry(traced, Routine(self._name, traced.program, traced.crosses), traced.watches)
        # A traced value ends with its own trace.
        taped = traced.taped.outside | traced.taped.captured if traced.taped else ()
        if not any(isinstance(source, TracedHandle) for source in (*traced.captures, *traced.mentioned, *tied, *taped)):
            if len(self._traces) >= MAX_TRACES:
                del self._traces[min(self._traces, key=lambda known: self._traces[known].used)]
            self._traces[cache_key] = entry
        return entry

    def _note_trace(self) -> None:
        if self._traced_at is None:
            return
        self._traced_at = [*self._traced_at[1 - _SUSPICIOUS_TRACES :], self._calls]
        if len(self._traced_at) == _SUSPICIOUS_TRACES and self._calls - self._traced_at[0] < 2 * _SUSPICIOUS_TRACES:
            self._traced_at = None
            warn(
                f"{self._name} keeps being retraced, which is slower than not tracing it. Each new shape, dtype, "
                "device or Python argument needs a trace: pass changing numbers as tensors or NumPy scalars, and for "
                "changing shapes call a graph from .trace() with None for those dimensions"
            )

    def _unhashable(self, leaves: Sequence[Any]) -> DTypeError:
        kinds = {type(x).__name__ for x in leaves if not isinstance(x, Hashable | Tensor | np.ndarray)}
        return DTypeError(
            f"{self._name} has a trace for each value of its Python arguments, so they must be hashable, and "
            f"{' and '.join(sorted(kinds)) or 'one'} is not; pass tensors, lists, tuples, dicts or hashable values"
        )

    def trace(self, *specs: Any, **keyword_specs: Any) -> Graph:
        """The graph for arguments like these: a `TensorSpec`, tensor or array for each tensor, nested in any way.

        Ops that the function does not place, and that no captured value draws elsewhere, run where the graph is called.
        """
        leaves, layout = nest.flatten((specs, keyword_specs))
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Variable):
                leaves[position] = Placeholder(leaf._spec(), leaf.device, variable=True)
            elif isinstance(leaf, TensorSpec | Tensor | np.ndarray | np.generic):
                leaves[position] = Placeholder(TensorSpec(leaf.shape, leaf.dtype), ANYWHERE, wrapper=wrapper_of(leaf))
        return Graph._of(self._traced(layout, leaves, ANYWHERE))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has traces for each instance, which die with the instance."""
        if instance is None:
            return self
        if (method := self._methods.get(id(instance))) is None:
            try:
                reference = weakref.ref(instance)
            except TypeError:
                return _Method(self, None, instance)
            function = self._function
            unbound = functools.wraps(function)(lambda *args, **kwargs: function(reference(), *args, **kwargs))
            method = self._methods.setdefault(id(instance), Function(unbound))
            weakref.finalize(instance, self._methods.pop, id(instance), None)
        return _Method(method, instance)

    def __reduce__(self) -> str:
        """Like a plain function, it is pickled by name, and a copy of it is itself."""
        return getattr(self, "__qualname__", self._name)

    def __repr__(self) -> str:
        return f"<farside.function {self._name}>"


class _Method:
    def __init__(self, function: Function, keep_alive: Any, *leading: Any) -> None:
        self._function, self._keep_alive, self._leading = function, keep_alive, leading

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*self._leading, *args, **kwargs)

    def trace(self, *specs: Any, **keyword_specs: Any) -> Graph:
        return self._function.trace(*self._leading, *specs, **keyword_specs)


def function(python_function: Callable[..., Any], /) -> Function:
    """A decorator that turns a function into one op on each device that it uses.

    The Python code runs once for each combination of shapes, dtypes, devices and Python arguments. Tensors from outside
    are frozen then. Variables and random streams stay live.
    """
    return Function(python_function)
