"""A Python function after tracing: its program, what it captured, and how its arguments and results are nested."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farside.array_api.creation import asarray
from farside.array_api.tensor import Tensor, wrap
from farside.array_api.variable import Variable, variable_of
from farside.core import nest
from farside.core.errors import InvalidArgumentError
from farside.core.tensor_spec import TensorSpec
from farside.graph.program import Program
from farside.runtime.devices import Device
from farside.runtime.handles import Handle
from farside.tracing.trace import Trace, current_trace, draw_number

TENSOR: Any = type("Tensor", (), {"__repr__": lambda self: "<tensor>"})()  # among leaves: the next input or output


@dataclass(frozen=True)
class Placeholder:
    """What is known of a tensor or variable argument."""

    spec: TensorSpec
    device: Device
    literal: bool = False
    variable: bool = False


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
    changed: Sequence[int]  # the arguments that are changed in place; their new values are the last outputs
    crosses: bool = False
    mentioned: frozenset[Handle] = frozenset()  # the variables from outside that it uses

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

    def deliver(self, outputs: Sequence[Handle], given: Sequence[Any]) -> Any:
        """The results of a call, which had these tensor arguments."""
        remaining = iter(outputs)
        leaves = [wrap(next(remaining)) if leaf is TENSOR else leaf for leaf in self.results.leaves]
        for position in self.changed:
            argument, value = given[position], next(remaining)
            plain = (
                type(argument) is Tensor and argument._origin is None and not (argument._views or argument._h.shared)
            )
            if plain and current_trace() is None:
                argument._h = value
            elif isinstance(argument, Tensor | np.ndarray):
                argument[...] = wrap(value)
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
                stand_ins[position] = variable_of(handle, "Variable") if leaf.variable else wrap(handle)
                tensors.append((stand_ins[position], stand_ins[position]._h))
                if leaf.variable:
                    trace.variables.add(handle.value)
        args, kwargs = nest.unflatten(layout, stand_ins)
        results, result_layout = nest.flatten(function(*args, **kwargs))
        arrays = [isinstance(result, Tensor | np.ndarray) for result in results]
        outputs = [
            (x if isinstance(x, Tensor) else asarray(x))._handle()
            for x, is_array in zip(results, arrays, strict=True)
            if is_array
        ]
        changed = [position for position, (tensor, before) in enumerate(tensors) if tensor._h is not before]
        program = trace.finish(outputs + [tensors[position][0]._h for position in changed])
    # A capture that turned out to be unused need not be kept alive.
    used = {value for node in program.nodes for value in node.inputs}
    captures = {
        value: source for value, source in trace.captures.items() if value in used or not isinstance(source, Handle)
    }
    program = program.replace(inputs=[*trace.arguments, *captures])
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
    )
