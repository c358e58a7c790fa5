"""Giving a nested program the value of a variable that it only reads, in place of the variable."""

from __future__ import annotations

import dataclasses

from farside.graph.program import Program
from farside.ops.state import TO_DEVICE
from farside.ops.table import OPS
from farside.ops.variables import READ, READS


def only_read(program: Program, position: int) -> bool:
    variable = program.inputs[position]
    return all(node.op in READS for node in program.nodes if variable in node.inputs)


def with_snapshot(program: Program, position: int) -> Program:
    """The program that takes a value in place of a variable which it only reads."""
    variable, nodes = program.inputs[position], list(program.nodes)
    for number, node in enumerate(nodes):
        if variable in node.inputs:
            attrs = dict(node.attrs)
            nodes[number] = dataclasses.replace(
                node, op=TO_DEVICE if node.op is READ else OPS[attrs.pop("op")], attrs=attrs
            )
    return program.replace(nodes=nodes, variables=program.variables - {variable})
