"""A Python function after tracing: its program, what it captured, and how its arguments and results are nested."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import KINDS, Tensor, wrap
from farside.array_api.variable import Variable, variable_of
from farside.core import nest
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import holding
from farside.graph.program import Program
from farside.runtime import Device, Handle, bequeath
from farside.tracing import aliases
from farside.tracing.equality import same
from farside.tracing.observer import Observer
from farside.tracing.trace import Trace, current_trace, draw_number
from farside.tracing.values import TapedInputs
from farside.tracing.watches import MISSING, Watch

TENSOR: Any = type("Tensor", (), {"__repr__": lambda self: "<tensor>"})()  # among leaves: the next input or output
_HOST_MEMORY = threading.RLock()  # stands for every NumPy array that a call writes back into


@dataclass(frozen=True)
class Placeholder:
    """What is known of a tensor or variable argument."""

    spec: TensorSpec
    device: Device
    literal: bool = False
    variable: bool = False
    wrapper: Callable[[Handle], Tensor] = wrap


@dataclass(frozen=True)
class Nested:
    layout: nest.Layout
    leaves: Sequence[Any]  # TENSOR, or a Python value


@dataclass(frozen=True)
class Traced:
    name: str
    program: Program
    arguments: Nested  # a tuple of the positional ones and a dict of the others
    results: Nested
    captures: Sequence[Any]  # a handle or a random stream for each input after the arguments
    written: dict[int, Variable]  # the captured variables that are changed, by position among the inputs
    changed: Sequence[int]  # the arguments that are changed in place; their new values follow the results
    crosses: bool = False
    mentioned: frozenset[Handle] = frozenset()  # the variables from outside that it uses
    # The results that are another tensor or a view of one: its position among the tensor arguments and then the
    # outputs, and the way from it. A base that the function does not return is among the last outputs.
    views: Mapping[int, tuple[int, aliases.Path]] = field(default_factory=dict)
    outside: Sequence[weakref.ref[Any]] = ()  # the tensors and arrays that it has captured, as far as they are known
    watches: Sequence[Watch] = ()
    lost: Sequence[str] = ()  # Python state that the function changes, which calls do not
    taped: TapedInputs | None = None
    wrappers: Sequence[Callable[[Handle], Tensor]] = ()  # for the results, unless all are plain tensors
    _hazards: dict[tuple[int, int], bool] = field(default_factory=dict, init=False)

    @property
    def result_count(self) -> int:
        return sum([leaf is TENSOR for leaf in self.results.leaves])

    def captured(self) -> list[Handle]:
        """The inputs after the arguments, for one call."""
        return [source if isinstance(source, Handle) else draw_number(source) for source in self.captures]

    def check_changed_once(self, given: Sequence[Any]) -> None:
        for position in self.changed:
            if sum([leaf is given[position] for leaf in given]) > 1:
                raise InvalidArgumentError(
                    f"{self.name} changes an argument in place, and that tensor is given twice; "
                    "give a copy in one place, or make it a Variable"
                )

    def entangled(self, given: Sequence[Any]) -> tuple[int, int] | None:
        """An argument that is changed, and another that shares elements with it and would not see that in time."""
        for pair in aliases.overlapping(given, self.changed):
            if pair not in self._hazards:
                inputs, (written, other) = self.program.inputs, pair
                final = self.program.outputs[self.result_count + self.changed.index(written)]
                self._hazards[pair] = other in self.changed or aliases.used_after_write(
                    self.program, inputs[written], final, inputs[other]
                )
            if self._hazards[pair]:
                return pair
        return None

    def changes_a_capture(self, given: Sequence[Any]) -> bool:
        if not self.outside:
            return False
        count = len(self.changed)
        arrays = [given[position] for position in self.changed] + [reference() for reference in self.outside]
        return any(other >= count for _, other in aliases.overlapping(arrays, range(count)))

    def call(self, run: Callable[..., Sequence[Handle]], inputs: list[Handle], given: Sequence[Any], *rest: Any) -> Any:
        """The results of `run(inputs, *rest)` for these tensor arguments. Its writes are one step to threads."""
        if not self.changed:
            return self._deliver(run(inputs, *rest), given, inputs)

        def step() -> Any:
            for position in self.changed:
                if isinstance(given[position], Tensor):
                    inputs[position] = given[position]._handle()  # afresh, since it was read without the lock
            return self._deliver(run(inputs, *rest), given, inputs)

        locks = [x._lock() for x in given if isinstance(x, Tensor)]
        on_host = any(not isinstance(x := given[n], Tensor) or x._root()._h.shared for n in self.changed)
        return holding(locks + [_HOST_MEMORY] * on_host, step)

    def _deliver(self, outputs: Sequence[Handle], given: Sequence[Any], inputs: list[Handle]) -> Any:
        remaining, wrappers = iter(outputs), iter(self.wrappers)
        leaves = [next(wrappers, wrap)(next(remaining)) if leaf is TENSOR else leaf for leaf in self.results.leaves]
        for position in self.changed:
            argument, value = given[position], next(remaining)
            plain = type(argument) in KINDS and argument._origin is None and not (argument._views or argument._h.shared)
            if plain and current_trace() is None and value.layout == argument._h.layout:
                if value not in inputs:
                    bequeath(argument._h, value)
                argument._h = value
            elif isinstance(argument, Tensor | np.ndarray):
                argument[...] = wrap(value)
        if self.views:
            sources = [*given, *map(wrap, outputs)]
            places = [place for place, leaf in enumerate(self.results.leaves) if leaf is TENSOR]
            for position, (source, path) in self.views.items():
                if type(sources[source]) in KINDS:
                    place = places[position]
                    leaves[place] = aliases.follow(sources[source], path, type(leaves[place]))
        return leaves[0] if self.results.layout is None else nest.unflatten(self.results.layout, leaves)


def trace_function(
    name: str, function: Callable[..., Any], layout: nest.Layout, leaves: Sequence[Any], default: Device | None = None
) -> Traced:
    """Trace `function(*args, **kwargs)`, where `(args, kwargs)` has this layout, and a placeholder for each tensor."""
    trace = Trace(name, default)
    with trace.recording():
        stand_ins, tensors = list(leaves), []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Placeholder):
                handle = trace.argument(leaf.spec, leaf.device, literal=leaf.literal)
                stand_ins[position] = variable_of(handle, "Variable") if leaf.variable else leaf.wrapper(handle)
                tensors.append((stand_ins[position], stand_ins[position]._h))
                if leaf.variable:
                    trace.variables.add(handle.value)
        args, kwargs = nest.unflatten(layout, stand_ins)
        before = _entries(args, kwargs)
        observer = Observer(function, [leaf for leaf in leaves if not isinstance(leaf, Placeholder)])
        result = observer.call(lambda: function(*args, **kwargs))
        results, result_layout = nest.flatten(result)
        lost = _rebound(before, _entries(args, kwargs), result)
        lost += [watch.name for watch in observer.lost if watch.root() is not None]
        arrays = [isinstance(result, Tensor | np.ndarray) for result in results]
        returned = [
            asarray(x) if isinstance(x, np.ndarray) else x for x in results if isinstance(x, Tensor | np.ndarray)
        ]
        changed = [position for position, (tensor, before) in enumerate(tensors) if tensor._h is not before]
        outputs = returned + [wrap(tensors[position][0]._h) for position in changed]
        views = _views(trace, [tensor for tensor, _ in tensors], returned, outputs)
        program = trace.finish([x._handle() for x in outputs])
    # A capture that turned out to be unused need not be kept alive.
    used = {value for node in program.nodes for value in node.inputs}
    captures = {
        value: source for value, source in trace.captures.items() if value in used or not isinstance(source, Handle)
    }
    program = program.replace(inputs=[*trace.arguments, *captures])
    frozen = {source for source in captures.values() if isinstance(source, Handle)}
    return Traced(
        name,
        program,
        Nested(layout, [TENSOR if isinstance(leaf, Placeholder) else leaf for leaf in leaves]),
        Nested(result_layout, [TENSOR if is_array else x for x, is_array in zip(results, arrays, strict=True)]),
        list(captures.values()),
        {n: trace.written[value] for n, value in enumerate(captures, len(tensors)) if value in trace.written},
        changed,
        trace.crosses,
        frozenset(trace.mentioned),
        views,
        [reference for reference in observer.arrays.values() if _may_be_captured(reference(), trace, frozen)],
        list(_watches(observer.watches, frozen)),
        lost,
        trace.taped_inputs(),
        [x._wrapper for x in returned],
    )


def _views(
    trace: Trace, arguments: list[Tensor], results: list[Tensor], outputs: list[Tensor]
) -> dict[int, tuple[int, aliases.Path]]:
    """The results that share elements with an argument or with each other. Their bases are added to `outputs`."""
    sources = {id(x): position for position, x in reversed([*enumerate(arguments + outputs)])}
    views = {}
    for position, result in enumerate(results):
        base = aliases.root(result)
        if type(base) not in KINDS or not trace._owns(base._h) or (path := aliases.path(result)) is None:
            continue
        source = sources.get(id(base))
        if source is None and next(aliases.overlapping(results, [position]), None):
            source = sources[id(base)] = len(arguments) + len(outputs)
            outputs.append(base)
        if source is not None:
            views[position] = source, path
    shared = {source for position, (source, _) in views.items() if source != len(arguments) + position}
    return {position: view for position, view in views.items() if view[0] in shared}


def _may_be_captured(x: Any, trace: Trace, frozen: set[Handle]) -> bool:
    if type(x) not in KINDS:
        return isinstance(x, np.ndarray)
    return not trace._owns(aliases.root(x)._h) and (x._origin is not None or x._h.shared or x._h in frozen)


def _watches(watches: Sequence[Watch], frozen: set[Handle]) -> Iterator[Watch]:
    """Without those on objects that ended with the trace. A frozen tensor must not be changed in place either."""
    for watch in watches:
        if watch.root() is not None:
            x = watch.read()
            plain = type(x) in KINDS and x._origin is None and x._h in frozen
            yield replace(watch, steps=(*watch.steps, (getattr, "_h")), mark=x._h) if plain else watch


def _entries(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Everything in the arguments' lists, tuples and dicts, by name."""
    entries = {f"argument {key!r}": x for key, x in (*enumerate(args), *kwargs.items())}
    pending = list(entries.items())
    for name, value in pending:
        if isinstance(value, tuple | list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                entries[f"{name}[{key!r}]"] = item
                pending.append((f"{name}[{key!r}]", item))
    return entries


def _rebound(before: dict[str, Any], after: dict[str, Any], result: Any) -> list[str]:
    """The first entry that differs, outside what is returned. One stands for all, since the remedy is the same."""
    containers = {id(x) for x in _entries([result], {}).values() if isinstance(x, list | dict)}
    returned = tuple([f"{name}[" for name, x in before.items() if id(x) in containers])
    for name in before | after:
        if name.startswith(returned):
            continue
        old, new = before.get(name, MISSING), after.get(name, MISSING)
        if type(old) is not type(new):
            return [name]
        if not isinstance(old, tuple | list | dict) and not same(old, new):
            return [name]
    return []
