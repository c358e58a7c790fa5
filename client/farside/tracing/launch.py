"""Issuing a program whose ops all have a device, as one op on each of those devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from farside.array_api.variable import Variable
from farside.core.dtypes import DType
from farside.graph.exchange import Room, traffic
from farside.graph.ops import FUNCTION, programs_in
from farside.graph.passes import split, without_gradients
from farside.graph.program import Program, encode
from farside.ops.collectives import COLLECTIVES
from farside.ops.table import Attrs, Op
from farside.runtime import (
    SCOPE,
    Call,
    Device,
    Handle,
    RemoteDevice,
    VirtualDevice,
    check_able,
    context_of_inputs,
    copy_window,
    dispatch_call,
    mixed_contexts,
    run_together,
    within,
)
from farside.tracing.replay import replay


class _Part(NamedTuple):
    device: Device
    attrs: Attrs
    inputs: list[int]  # places in the list of the call's inputs, to which each part's outputs are appended
    writes: list[int]  # positions among the call's inputs
    needs: Needs
    traffic: int | None

    def call(self, values: list[Handle], variables: Mapping[int, Variable]) -> Call:
        inputs, writes = tuple([values[n] for n in self.inputs]), tuple([variables[n] for n in self.writes])
        return Call(FUNCTION, inputs, self.attrs, self.device, writes, traffic=self.traffic)


class Launcher:
    def __init__(self, program: Program, crosses: bool) -> None:
        program = self._program = without_gradients(program)
        devices = {node.device for node in program.nodes}
        contexts = list({device.context for device in devices if isinstance(device, RemoteDevice)})
        if len(contexts) > 1:
            raise mixed_contexts(*contexts[:2])
        self._context = contexts[0] if contexts else None
        self._stages: list[list[_Part]] | None = None
        if not crosses and _runs_whole(program, devices):
            self._divide(program)

    def _divide(self, program: Program) -> None:
        places = {value: place for place, value in enumerate(program.inputs)}
        self._stages = []
        for stage in split(program, lambda device: device.is_local, _room_of):
            self._stages.append([])
            for device, part in stage.items():
                needs = Needs.of([part])
                attrs = {"program": encode(part), **({"linked": True} if needs.ops & COLLECTIVES else {})}
                writes = list(dict.fromkeys(places[value] for node in part.nodes for value in node.writes))
                inputs = [places[value] for value in part.inputs]
                self._stages[-1].append(_Part(device, attrs, inputs, writes, needs, traffic(part)))
                places.update({value: place for place, value in enumerate(part.outputs, len(places))})
        self._outputs = [places[value] for value in program.outputs]

    def launch(self, inputs: Sequence[Handle], variables: Mapping[int, Variable]) -> Sequence[Handle]:
        """Interceptors do not see the call."""
        scope = SCOPE.get()
        policy = scope.policy or (self._context.placement if self._context else "silent")
        if scope.interceptors or policy != "silent":  # The policy was applied to each op as it was traced.
            with within(scope.replace(interceptors=(), policy="silent")):
                return self.launch(inputs, variables)
        if self._stages is None:
            return replay(self._program, inputs, variables)
        for stage in self._stages:
            for part in stage:
                part.needs.check(part.device)
        values = list(inputs)
        for stage in self._stages:
            calls = [part.call(values, variables) for part in stage]
            if len(calls) == 1:
                values += dispatch_call(calls[0])
            else:
                for outputs in _together(calls):
                    values += outputs
        return [values[place] for place in self._outputs]


def _room_of(device: Device) -> Room:
    """A component of a parallel device may be sent a value by each of the others at once."""
    workers = [member.worker for member in device._member_devices() if isinstance(member, RemoteDevice)]
    limit = min([worker.welcome.memory_limit for worker in workers], default=0)
    return Room(copy_window(*workers) // max(1, len(workers) - 1), limit * 3 // 4)


def _runs_whole(program: Program, devices: set[Device]) -> bool:
    if not any(isinstance(device, VirtualDevice) for device in devices):
        return True
    if len(devices) > 1 or not all(isinstance(device, VirtualDevice) and device._lockstep for device in devices):
        return False
    # A parallel device can check a collective of unequal shapes only if it is given that op itself.
    reduced = [value for node in program.nodes if node.op in COLLECTIVES for value in node.inputs]
    return all(program.specs[value].nbytes is not None for value in reduced)


def _together(calls: list[Call]) -> list[tuple[Handle, ...]]:
    parts: list[tuple[Call, Any]] = [(call, call.device) for call in calls]
    inputs = [handle for call in calls for handle in call.inputs]
    if (context := context_of_inputs(inputs)) is not None and context is not parts[0][1].context:
        raise mixed_contexts(context, parts[0][1].context)
    for handle in inputs:
        handle.known_spec()
    return run_together(parts, SCOPE.get())


class Needs(NamedTuple):
    """What a worker must have to run some programs."""

    ops: set[Op]
    dtypes: set[DType]

    @classmethod
    def of(cls, programs: Sequence[Program]) -> Needs:
        programs = [inner for program in programs for inner in programs_in(program)]
        ops = {node.op for program in programs for node in program.nodes}
        return cls(ops, {spec.dtype for program in programs for spec in program.specs.values()})

    def check(self, device: Device) -> None:
        for member in device._member_devices():
            if isinstance(member, RemoteDevice):
                check_able(member, self.ops, self.dtypes)
