"""Rewriting a program: dropping what is not needed, and dividing it among devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from farside.graph.ops import CUSTOM_GRADIENT, RECEIVE, SEND
from farside.graph.program import Node, Program
from farside.ops.variables import READS


def has_effect(node: Node) -> bool:
    return node.op.stateful and node.op not in READS and node.op is not CUSTOM_GRADIENT and not node.attrs.get("pure")


def without_dead_nodes(program: Program) -> Program:
    return _needed(program, lambda node, needed: has_effect(node))


def pruned(program: Program, outputs: Sequence[int]) -> Program:
    """Only what these outputs need, which includes the updates made before a variable that they use is read."""
    return _needed(program.replace(outputs=outputs), lambda node, needed: not needed.isdisjoint(node.writes))


def _needed(program: Program, keep: Callable[[Node, set[int]], bool]) -> Program:
    needed, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs) or keep(node, needed):
            nodes.append(node)
            needed.update(node.inputs)
    constants = {value: array for value, array in program.constants.items() if value in needed}
    return program.replace(nodes=nodes[::-1], constants=constants)


def without_gradients(program: Program) -> Program:
    """The program as it has to run, without what only differentiating it would need."""
    same: dict[int, int] = {}
    nodes = []
    for node in program.nodes:
        inputs = tuple([same.get(value, value) for value in node.inputs])
        if node.op is CUSTOM_GRADIENT:
            same.update(zip(node.outputs, inputs, strict=False))
        else:
            nodes.append(dataclasses.replace(node, inputs=inputs))
    return without_dead_nodes(
        program.replace(nodes=nodes, outputs=[same.get(value, value) for value in program.outputs])
    )


def split(program: Program, is_client: Callable[[Any], bool]) -> list[dict[Any, Program]]:
    """Stages to issue one after the other, each a program for each of its devices. Values keep their numbers.

    The programs of a stage exchange values while they run. Each keeps the order of the whole and sends a value as soon
    as it has it, so no two can wait for each other. The client cannot take part in that, so it has stages of its own.
    """
    stage_of: dict[int, int] = {}
    last_stateful = [0, 1]  # the client's stages are even
    stages: dict[int, list[Node]] = {}
    for node in program.nodes:
        side = 0 if is_client(node.device) else 1
        stage = max([last_stateful[side] * node.op.stateful, *[stage_of.get(value, 0) for value in node.inputs]])
        stage += (stage + side) % 2
        if node.op.stateful:
            last_stateful[side] = stage
        stage_of.update(dict.fromkeys(node.outputs, stage))
        stages.setdefault(stage, []).append(node)
    exported = set(program.outputs)
    for stage, nodes in stages.items():
        exported.update(value for node in nodes for value in node.inputs if stage_of.get(value, stage) != stage)
    return [_by_device(program, stages[stage], exported) for stage in sorted(stages)]


def _by_device(program: Program, nodes: list[Node], exported: set[int]) -> dict[Any, Program]:
    peers = {device: peer for peer, device in enumerate(dict.fromkeys(node.device for node in nodes))}
    home = {value: node.device for node in nodes for value in node.outputs}
    transfers: dict[int, dict[Any, int]] = {}  # for each value, the slot in which each other device receives it
    slot = 0
    for node in nodes:
        for value in node.inputs:
            if home.get(value, node.device) is not node.device and node.device not in transfers.setdefault(value, {}):
                transfers[value][node.device] = slot = slot + 1

    parts: dict[Any, list[Node]] = {device: [] for device in peers}
    for node in nodes:
        part = parts[node.device]
        for value in node.inputs:
            if slot := transfers.get(value, {}).pop(node.device, 0):
                spec = program.specs[value]
                attrs = {"peer": peers[home[value]], "slot": slot, "shape": spec.shape, "dtype": spec.dtype}
                part.append(Node(RECEIVE, (), attrs, (value,), node.call_site))
        part.append(node)
        for value in node.outputs:
            for device, slot in transfers.get(value, {}).items():
                part.append(Node(SEND, (value,), {"peer": peers[device], "slot": slot}, (), node.call_site))

    def whole(device: Any) -> Program:
        used = dict.fromkeys(value for node in parts[device] for value in node.inputs)
        inputs = [value for value in used if value not in home and value not in program.constants]
        outputs = [value for value, where in home.items() if where is device and value in exported]
        return program.replace(inputs=inputs, nodes=parts[device], outputs=outputs)

    return {device: whole(device) for device in peers}
