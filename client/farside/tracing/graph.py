"""A traced function as users hold it: callable on any device, with dimensions that may be left open."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from farside.array_api.tensor import Tensor
from farside.array_api.variable import Variable
from farside.core import nest
from farside.core.call_site import warn
from farside.core.dtypes import INTEGRAL, Array, DType
from farside.core.errors import DTypeError, IntegerOverflowError, InvalidArgumentError, OutOfRangeError, translate
from farside.core.tensor_spec import TensorSpec
from farside.graph.ops import FUNCTION
from farside.graph.passes import pruned
from farside.graph.program import compatible
from farside.runtime import SCOPE, Call, Device, Handle, RemoteDevice, check_copy, current_context, place, to_handles
from farside.tracing import saving
from farside.tracing.equality import same
from farside.tracing.replay import replay
from farside.tracing.routine import Routine, specialized
from farside.tracing.trace import current_trace
from farside.tracing.traced import TENSOR, Nested, Traced

_MAX_ROUTINES = 64


class Graph:
    """The ops of a traced function. Call it with the arguments that the function takes."""

    _traced: Traced
    _routines: dict[Hashable, Routine]

    def __init__(self) -> None:
        raise DTypeError("make a graph with the .trace() of a @function, or with Graph.from_bytes")

    @classmethod
    def _of(cls, traced: Traced) -> Self:
        graph = object.__new__(cls)
        graph._traced, graph._routines = traced, {}
        return graph

    @property
    def output_specs(self) -> list[TensorSpec]:
        """One for each tensor among the results, in order. A dimension that depends on the call is None."""
        program = self._traced.program
        return [program.specs[value] for value in program.outputs[: self._traced.result_count]]

    def prune(self, outputs: int | str | Sequence[int | str]) -> Graph:
        """A graph that takes the same arguments, but computes only the results that `outputs` names.

        Name a result by its position in `output_specs`, or by its key if the function returns a dict. Given a list of
        names, the new graph returns a list of tensors. Given one name, it returns that tensor.

        An update to a variable is kept only if a chosen result depends on reading that variable afterwards.
        """
        traced, single = self._traced, not isinstance(outputs, list | tuple | range)
        chosen = [self._position(output) for output in ([outputs] if single else outputs)]  # type: ignore[union-attr]
        program = pruned(traced.program, [traced.program.outputs[position] for position in chosen])
        results = Nested(None if single else nest.flatten(chosen)[1], [TENSOR] * len(chosen))
        return self._of(
            dataclasses.replace(traced, program=program, results=results, changed=(), views={}, wrappers=())
        )

    def _position(self, output: Any) -> int:
        results, count = self._traced.results, len(self.output_specs)
        if isinstance(output, str):
            numbers = iter(range(count))
            named = nest.unflatten(results.layout, [next(numbers) if x is TENSOR else None for x in results.leaves])
            keys = [key for key, item in named.items() if type(item) is int] if isinstance(named, dict) else []
            if output not in keys:
                raise InvalidArgumentError(f"no result is named {output!r}; give one of {keys}, or a position")
            return int(named[output])
        if not isinstance(output, int | np.integer):
            raise DTypeError(f"an output is named by its position or its key, not by {output!r}")
        if not -count <= output < count:
            raise OutOfRangeError(f"the graph has {count} outputs, so it has no output {output}")
        return operator.index(output) % count

    def to_bytes(self) -> bytes:
        """Captured tensors, variables and random streams are written with the values that they have now."""
        return saving.to_bytes(self._traced)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The graph has variables and random streams of its own, which start from the values that were written."""
        return cls._of(saving.from_bytes(data))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, scope, trace = self._traced, SCOPE.get(), current_trace()
        given = self._tensor_arguments(args, kwargs)
        arguments = [self._handle(position, argument) for position, argument in enumerate(given)]
        variables = {n: argument for n, argument in enumerate(given) if isinstance(argument, Variable)} | traced.written
        if traced.changed:
            self._check_separate(given)
        self._check_distinct(arguments)
        call = Call(FUNCTION, tuple(arguments), {})
        inputs = arguments + traced.captured()
        if trace is not None:
            return traced.call(functools.partial(replay, traced.program), inputs, given, variables, trace.place(call))
        here = place(call, scope)
        key = (here, scope.policy, current_context(), *[(x.known_spec(), x.literal or x.device) for x in inputs])
        if (routine := self._routines.get(key)) is None:
            self._check_policy(call, here)
            if len(self._routines) >= _MAX_ROUTINES:
                self._routines.clear()
            routine = self._routines[key] = specialized(traced.name, traced.program, inputs, here)
        return traced.call(routine, inputs, given, variables)

    def _check_separate(self, given: list[Any]) -> None:
        traced = self._traced
        traced.check_changed_once(given)
        if pair := traced.entangled(given):
            raise InvalidArgumentError(
                f"the graph of {traced.name} changes tensor {pair[0]} among its arguments in place, and tensor "
                f"{pair[1]}, which overlaps it, would not see that; give a copy, or call the function itself"
            )
        if traced.changes_a_capture(given):
            warn(
                f"the graph of {traced.name} changes in place an argument that it has also captured, and the captured "
                "value stays frozen; give a copy, or call the function itself"
            )

    def _check_distinct(self, arguments: list[Handle]) -> None:
        """A tape or a branch inside took each input for a different one, and a graph cannot be traced again."""
        traced = self._traced
        given = [
            x for x, value in zip(arguments, traced.program.inputs, strict=False) if value in traced.program.variables
        ]
        if len(set(given)) < len(given) or not traced.mentioned.isdisjoint(given):
            raise InvalidArgumentError(
                f"the graph of {traced.name} is given a variable twice, or one that it has captured; "
                "give distinct variables, or call the function itself"
            )
        if traced.taped and traced.taped.repeated_in(arguments):
            raise InvalidArgumentError(
                f"the graph of {traced.name} is given a tensor twice, or one that it has captured, and a tape inside "
                "it would take that for two tensors; give a copy, or call the function itself"
            )
        if trace := current_trace():
            trace._note_variables(traced.mentioned)
            if traced.taped:
                traced.taped.pass_on(arguments)

    def _check_policy(self, call: Call, here: Device) -> None:
        program = self._traced.program
        used = {value for node in program.nodes if not str(node.device) for value in node.inputs}
        for handle, value in zip(call.inputs, program.inputs, strict=False):
            remote = next((device for device in (here, handle.device) if isinstance(device, RemoteDevice)), None)
            if remote is not None and value in used and handle.device is not here:
                check_copy(call, handle, here, SCOPE.get(), remote.context)

    def _tensor_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        name, expected = self._traced.name, self._traced.arguments
        count = sum(leaf is TENSOR for leaf in expected.leaves)
        leaves = nest.leaves_as(expected.layout, (args, kwargs))
        if leaves is None:
            if not kwargs and len(args) == count and not any(isinstance(arg, dict) for arg in args):
                return list(args)  # just the tensors, in order
            positional, named = nest.unflatten(expected.layout, expected.leaves)
            shown = ", ".join([*map(repr, positional), *[f"{key}={item!r}" for key, item in named.items()]])
            raise DTypeError(f"this graph is called as {name}({shown}), or with just its {count} tensors in order")
        for leaf, traced_with in zip(leaves, expected.leaves, strict=True):
            if traced_with is TENSOR:
                continue
            is_array = isinstance(leaf, Tensor | np.ndarray)
            if is_array or not same(leaf, traced_with):
                complaint = f"{name} was traced with {traced_with!r}, not {leaf!r}; trace it again"
                if is_array or leaf != traced_with:
                    raise InvalidArgumentError(complaint)
                warn(complaint)
        return [leaf for leaf, traced_with in zip(leaves, expected.leaves, strict=True) if traced_with is TENSOR]

    def _handle(self, position: int, argument: Any) -> Handle:
        program, what = self._traced.program, f"tensor {position} among the arguments of {self._traced.name}"
        spec = program.specs[program.inputs[position]]
        if program.inputs[position] in program.variables:
            if not isinstance(argument, Variable):
                raise DTypeError(f"{what} must be a Variable, as when it was traced")
            handle = argument._resource
        else:
            if isinstance(argument, int | float | complex | list) and not isinstance(argument, np.generic):
                argument = _converted(argument, spec.dtype, what)
            (handle,) = to_handles(FUNCTION, (argument,), keep=True)
        if not compatible(spec, actual := handle.known_spec()):
            raise (InvalidArgumentError if actual.dtype == spec.dtype else DTypeError)(
                f"{what} must fit {spec}, not {actual}"
            )
        return handle

    def __repr__(self) -> str:
        return f"<Graph {self._traced.name}: {len(self._traced.program.nodes)} ops, giving {self.output_specs}>"


def _converted(numbers: Any, dtype: DType, what: str) -> Array:
    """Python's numbers take the dtype that is wanted, unless that is of a lower kind."""
    try:
        natural = np.asarray(numbers)
        integers = dtype in INTEGRAL and natural.dtype in INTEGRAL
        return np.asarray(numbers, dtype) if integers or np.can_cast(natural, dtype, "same_kind") else natural
    except OverflowError:
        raise IntegerOverflowError(f"{what} has an integer that does not fit in {dtype}") from None
    except ValueError as error:
        raise translate(error) from None
