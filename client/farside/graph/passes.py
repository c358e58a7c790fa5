"""Rewriting a program: dropping what is not needed, and dividing it among devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from farside.graph.exchange import Room, by_device
from farside.graph.ops import CUSTOM_GRADIENT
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


def split(
    program: Program, is_client: Callable[[Any], bool], room_of: Callable[[Any], Room]
) -> list[dict[Any, Program]]:
    """Stages to issue one after the other, each a program for each of its devices. Values keep their numbers.

    The programs of a stage exchange values while they run, as `by_device` says. The client cannot take part in that, so
    it has stages of its own.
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
    return [by_device(program, stages[stage], exported, room_of) for stage in sorted(stages)]
