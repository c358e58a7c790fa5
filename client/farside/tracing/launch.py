"""Issuing a program whose ops all have a device, as one op on each of those devices."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from farside.array_api.variable import Variable
from farside.graph.exchange import Room, traffic
from farside.graph.ops import FUNCTION, ops_in
from farside.graph.passes import split, without_gradients
from farside.graph.program import Program, encode
from farside.ops.collectives import COLLECTIVES
from farside.ops.table import Attrs, Op
from farside.runtime.call import Call
from farside.runtime.devices import Device, RemoteDevice, VirtualDevice
from farside.runtime.dispatch import dispatch
from farside.runtime.executor import pipeline_for
from farside.runtime.handles import Handle
from farside.runtime.issue import copy_window, run_together
from farside.runtime.placement import cluster_of, mixed_contexts
from farside.runtime.scopes import SCOPE, within
from farside.tracing.replay import replay


class _Part(NamedTuple):
    device: Device
    attrs: Attrs
    inputs: list[int]  # places in the list of the call's inputs, to which each part's outputs are appended
    writes: list[int]  # positions among the call's inputs
    plugins: set[Op]
    traffic: int | None

    def call(self, values: list[Handle], variables: Mapping[int, Variable]) -> Call:
        inputs, writes = tuple([values[n] for n in self.inputs]), tuple([variables[n] for n in self.writes])
        return Call(FUNCTION, inputs, self.attrs, self.device, writes, traffic=self.traffic)


class Launcher:
    def __init__(self, program: Program, crosses: bool) -> None:
        program = self._program = without_gradients(program)
        devices = {node.device for node in program.nodes}
        clusters = list({device.cluster for device in devices if isinstance(device, RemoteDevice)})
        if len(clusters) > 1:
            raise mixed_contexts(*clusters[:2])
        self._cluster = clusters[0] if clusters else None
        self._stages: list[list[_Part]] | None = None
        if not crosses and _runs_whole(program, devices):
            self._divide(program)

    def _divide(self, program: Program) -> None:
        places = {value: place for place, value in enumerate(program.inputs)}
        self._stages = []
        for stage in split(program, lambda device: device.is_local, _room_of):
            self._stages.append([])
            for device, part in stage.items():
                ops = set(ops_in(part))
                attrs = {"program": encode(part), "linked": True} if ops & COLLECTIVES else {"program": encode(part)}
                writes = list(dict.fromkeys(places[value] for node in part.nodes for value in node.writes))
                plugins = {op for op in ops if op.version}
                inputs = [places[value] for value in part.inputs]
                self._stages[-1].append(_Part(device, attrs, inputs, writes, plugins, traffic(part)))
                places.update({value: place for place, value in enumerate(part.outputs, len(places))})
        self._outputs = [places[value] for value in program.outputs]
        self._with_plugins = [part for stage in self._stages for part in stage if part.plugins]

    def launch(self, inputs: Sequence[Handle], variables: Mapping[int, Variable]) -> Sequence[Handle]:
        """Interceptors do not see the call."""
        scope = SCOPE.get()
        policy = scope.policy or (self._cluster.placement if self._cluster else "silent")
        if scope.interceptors or policy != "silent":  # The policy was applied to each op as it was traced.
            with within(scope.replace(interceptors=(), policy="silent")):
                return self.launch(inputs, variables)
        if self._stages is None:
            return replay(self._program, inputs, variables)
        for part in self._with_plugins:
            check_plugins(part.plugins, part.device)
        values = list(inputs)
        for stage in self._stages:
            calls = [part.call(values, variables) for part in stage]
            if len(calls) == 1:
                values += dispatch(calls[0])
            else:
                for outputs in _together(calls):
                    values += outputs
        return [values[place] for place in self._outputs]


def _room_of(device: Device) -> Room:
    """A component of a parallel device may be sent a value by each of the others at once."""
    links = [member.link for member in getattr(device, "devices", (device,)) if isinstance(member, RemoteDevice)]
    limit = min([link.welcome.memory_limit for link in links], default=0)
    return Room(copy_window(*links) // max(1, len(links) - 1), limit * 3 // 4)


def _runs_whole(program: Program, devices: set[Device]) -> bool:
    if not any(isinstance(device, VirtualDevice) for device in devices):
        return True
    if len(devices) > 1 or not all(getattr(device, "_lockstep", False) for device in devices):
        return False
    # A parallel device can check a collective of unequal shapes only if it is given that op itself.
    reduced = [value for node in program.nodes if node.op in COLLECTIVES for value in node.inputs]
    return all(program.specs[value].nbytes is not None for value in reduced)


def _together(calls: list[Call]) -> list[tuple[Handle, ...]]:
    parts: list[tuple[Call, Any]] = [(call, call.device) for call in calls]
    inputs = [handle for call in calls for handle in call.inputs]
    if (cluster := cluster_of(inputs)) is not None and cluster is not parts[0][1].cluster:
        raise mixed_contexts(cluster, parts[0][1].cluster)
    for handle in inputs:
        handle.known_spec()
    return run_together(parts, SCOPE.get())


def check_plugins(ops: Iterable[Op], device: Device) -> None:
    """Raise unless the device's worker has the same versions of these ops."""
    for member in getattr(device, "devices", (device,)):
        if isinstance(member, RemoteDevice):
            for op in ops:
                if op.version and member.link.welcome.plugin_ops.get(op.name) != op.version:
                    pipeline_for(member.cluster, SCOPE.get()).lane_for(member).queue.check_plugin(op)
