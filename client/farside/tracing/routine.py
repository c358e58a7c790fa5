"""A traced program as something to call with handles, under whatever tapes and traces are in scope.

To a tape a call is one op. Under one, the program that runs also returns what its gradient needs, and the gradient is
another routine. So the backward pass is one op on each device too, and can itself be differentiated.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from farside.array_api.tensor import Tensor, wrap
from farside.array_api.variable import Variable, variable_of
from farside.autodiff.custom import witness
from farside.autodiff.registry import Gradient, RecordedOp
from farside.autodiff.tape import GradientTape, frozen, interested
from farside.core.dtypes import FLOATING
from farside.graph.program import Program
from farside.runtime import SCOPE, Device, Handle
from farside.tracing.launch import Launcher
from farside.tracing.replay import replay
from farside.tracing.trace import Trace, current_trace
from farside.tracing.values import TracedHandle


class Routine:
    """It must always be called with inputs on the devices that it was traced for."""

    def __init__(self, name: str, program: Program, crosses: bool) -> None:
        self.name = name
        self.program = program
        self._crosses = crosses
        self._launcher: Launcher | None = None
        self._derivative: _Derivative | None = None
        positions = [position for position, value in enumerate(program.inputs) if value in program.variables]
        self.variables = positions
        self._watching = Gradient(None, variables=lambda attrs: positions)

    def __call__(self, inputs: Sequence[Handle], variables: Mapping[int, Variable]) -> Sequence[Handle]:
        if not SCOPE.get().interceptors:
            return self.launch(inputs, variables)
        if current_trace() is not None:
            return replay(self.program, inputs, variables)
        tapes = interested(inputs, self._watching, {})
        if not tapes or not any(self.program.specs[value].dtype in FLOATING for value in self.program.outputs):
            outputs = self.launch(inputs, variables)
        else:
            derivative = self._derivative = self._derivative or _Derivative(self, inputs)
            outputs = derivative.forward.launch(inputs, variables)
            for tape, numbers in tapes:
                tape._record(self.name, derivative.gradient, {}, numbers, frozen(inputs), outputs)
        witness(inputs, outputs)
        return outputs[: len(self.program.outputs)]

    def launch(self, inputs: Sequence[Handle], variables: Mapping[int, Variable]) -> Sequence[Handle]:
        if self._launcher is None:
            self._launcher = Launcher(self.program, self._crosses)
        return self._launcher.launch(inputs, variables)


def _arguments_like(trace: Trace, inputs: Sequence[Handle]) -> list[TracedHandle]:
    return [trace.argument(handle.known_spec(), handle.device, literal=handle.literal) for handle in inputs]


def specialized(name: str, program: Program, inputs: Sequence[Handle], here: Device) -> Routine:
    """A program that left devices or dimensions open, for inputs like these."""
    trace = Trace(name)
    with trace.recording():
        outputs = replay(program, _arguments_like(trace, inputs), {}, here)
        return Routine(name, trace.finish(outputs), trace.crosses)


class _Derivative:
    def __init__(self, routine: Routine, inputs: Sequence[Handle]) -> None:
        self._trace = trace = Trace(routine.name)
        self._tape = tape = GradientTape(persistent=True)
        self._backward: dict[tuple[Any, ...], tuple[Routine, list[int], list[int]]] = {}
        self._lock = threading.Lock()
        program = routine.program
        with trace.recording():
            arguments = _arguments_like(trace, inputs)
            self._sources = [
                variable_of(handle, "") if value in program.variables else wrap(handle)
                for handle, value in zip(arguments, program.inputs, strict=True)
            ]
            with tape:
                tape.watch([source for source in self._sources if source.dtype in FLOATING])
                outputs = replay(program, arguments, {})
            saved = [handle for op in tape._ops for handle in (*op.saved_inputs, *op.saved_outputs)]
            known = {*arguments, *outputs}
            self._outputs = outputs + [
                handle
                for handle in dict.fromkeys(saved)
                if isinstance(handle, TracedHandle) and handle not in known and handle.value not in trace.constants
            ]
            self.forward = Routine(routine.name, trace.finish(self._outputs), trace.crosses)
        self._places: dict[Handle, int] = {handle: n for n, handle in enumerate((*arguments, *self._outputs))}
        self.gradient = Gradient(self._rule)

    def _rule(self, op: RecordedOp, *upstream: Tensor | None) -> list[Tensor | None]:
        given = {position: g._handle() for position, g in enumerate(upstream) if g is not None}
        key = (*op.needs, *[(position, g.known_spec(), g.device) for position, g in given.items()])
        with self._lock:
            if key not in self._backward:
                if len(self._backward) >= 64:
                    self._backward.clear()
                self._backward[key] = self._trace_backward(op.needs, given)
            routine, places, positions = self._backward[key]
        saved: list[Any] = [*op.saved_inputs, *op.saved_outputs]
        inputs = [*given.values(), *[saved[place] if isinstance(place, int) else place for place in places]]
        changed = {position: variable_of(inputs[position], "Variable") for position in routine.variables}
        gradients = dict(zip(positions, routine(inputs, changed), strict=True))
        return [wrap(gradients[n]) if n in gradients else None for n in range(len(op.needs))]

    def _trace_backward(self, needs: Sequence[bool], given: dict[int, Handle]) -> tuple[Routine, list[Any], list[int]]:
        """The routine, where its captures are among the saved values, and which inputs it gives gradients for."""
        trace = Trace(f"the gradient of {self._trace.name}")
        wanted = [position for position, needed in enumerate(needs) if needed]
        with trace.recording(beside=(self._trace,)):
            weights = [wrap(handle) for handle in _arguments_like(trace, list(given.values()))]
            targets = [wrap(self._outputs[position]) for position in given]
            results = self._tape.gradient(targets, [self._sources[position] for position in wanted], weights)
            found = {position: g._handle() for position, g in zip(wanted, results, strict=True) if g is not None}
            routine = Routine(trace.name, trace.finish(list(found.values())), trace.crosses)
        return routine, [self._places.get(handle, handle) for handle in trace.captures.values()], list(found)
