"""Dividing nodes among devices, with the sends and receives between them and the flow control for those.

Each part keeps the order of the whole, and waits only for what comes earlier in it, so no two can wait for each other.
A value is sent as soon as it exists, unless its receiver could then have more than a window's worth waiting. In that
case the sender first waits for word that earlier values have been used, or else keeps the value until it is needed.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from farside.core.tensor_spec import TensorSpec
from farside.graph.ops import RECEIVE, SEND
from farside.graph.program import Node, Program
from farside.ops.collectives import ALL_REDUCE, ONE_WAY

_TOKEN = np.zeros((), bool)


class Room(NamedTuple):
    """The bytes that a device has for values which wait there."""

    window: int  # for those that it has been sent
    backlog: int  # for those that it has yet to send; past that they are sent all the same


@dataclass
class _Inflow:
    """What a device is sent, in the order of the whole program. Bytes are running totals."""

    sent: int = 0
    used: list[int] = field(default_factory=lambda: [0])
    steps: list[list[Node]] = field(default_factory=lambda: [[]])  # the one by which each of those was used
    known: Counter[Any] = field(default_factory=Counter)  # how much each sender knows to have been used


class _Exchange:
    def __init__(self, program: Program, nodes: list[Node], room_of: Callable[[Any], Room]) -> None:
        self.specs = dict(program.specs)
        self.token = self._value(TensorSpec(_TOKEN.shape, _TOKEN.dtype))
        self.home = {value: node.device for node in nodes for value in node.outputs}
        # A step is a node and what is sent after it.
        self.steps: dict[Any, list[list[Node]]] = {node.device: [] for node in nodes}
        self._peers = {device: peer for peer, device in enumerate(self.steps)}
        self._rooms = {device: room_of(device) for device in self.steps}
        self._slots = itertools.count(1)
        self._inflows = {device: _Inflow() for device in self.steps}
        self._takers: dict[int, dict[Any, int]] = defaultdict(dict)  # for each value, a slot on each other device
        self._held_back: set[int] = set()  # slots
        self._backlogs: Counter[Any] = Counter()
        self._spread = 0  # bytes of one-way collectives since the last that all waited for
        for node in nodes:
            for value in node.inputs:
                if self.home.get(value, node.device) is not node.device and node.device not in self._takers[value]:
                    self._takers[value][node.device] = next(self._slots)
        for node in nodes:
            self._place(node)

    def _value(self, spec: TensorSpec) -> int:
        number = -1 - len(self.specs)  # unlike any of the program's own
        self.specs[number] = spec
        return number

    def _size(self, value: int, receiver: Any) -> int:
        nbytes = self.specs[value].nbytes
        return self._rooms[receiver].window if nbytes is None else nbytes

    def _place(self, node: Node) -> None:
        step: list[Node] = []
        taken = [(value, slot) for value in node.inputs if (slot := self._takers[value].pop(node.device, 0))]
        for value, slot in taken:
            if slot in self._held_back:
                self._send(value, node, node.device, slot, needed=True)
        for value, slot in taken:  # only now, or a sender could wait for the very step that waits for it
            step.append(self._receive(value, self.home[value], slot, node))
            inflow = self._inflows[node.device]
            inflow.used.append(inflow.used[-1] + self._size(value, node.device))
            inflow.steps.append(step)
        if node.op in ONE_WAY:
            nbytes = max(self._size(node.inputs[0], node.device), self._size(node.outputs[0], node.device))
            if self._spread and self._spread + nbytes > self._rooms[node.device].window:
                step.append(Node(ALL_REDUCE, (self.token,), {"reduction": "max"}, (self._copy_of_token(),)))
                self._spread = 0
            self._spread += nbytes
        step.append(node)
        self.steps[node.device].append(step)
        for value in node.outputs:
            for device, slot in self._takers[value].items():
                self._send(value, node, device, slot, needed=False)

    def _copy_of_token(self) -> int:
        return self._value(self.specs[self.token])

    def _send(self, value: int, node: Node, to: Any, slot: int, *, needed: bool) -> None:
        source, nbytes, inflow = self.home[value], self._size(value, to), self._inflows[to]
        # So much must have been used for this to fit the window, or for it to be alone if it is larger.
        required = min(inflow.sent, inflow.sent + nbytes - self._rooms[to].window)
        kept = self.specs[value].nbytes or 0
        if needed:
            self._backlogs[source] -= kept
        elif required > inflow.used[-1] and self._backlogs[source] + kept <= self._rooms[source].backlog:
            self._backlogs[source] += kept
            self._held_back.add(slot)
            return
        step, position = [], bisect.bisect_left(inflow.used, min(required, inflow.used[-1]))
        if inflow.used[position] > inflow.known[source]:
            inflow.known[source], word = inflow.used[position], next(self._slots)
            attrs = {"peer": self._peers[source], "slot": word}
            inflow.steps[position].append(Node(SEND, (self.token,), attrs, (), node.call_site))
            step.append(self._receive(self._copy_of_token(), to, word, node))
        inflow.sent += nbytes
        step.append(Node(SEND, (value,), {"peer": self._peers[to], "slot": slot}, (), node.call_site))
        self.steps[source].append(step)

    def _receive(self, value: int, source: Any, slot: int, node: Node) -> Node:
        spec = self.specs[value]
        attrs = {"peer": self._peers[source], "slot": slot, "shape": spec.shape, "dtype": spec.dtype}
        return Node(RECEIVE, (), attrs, (value,), node.call_site)


def by_device(
    program: Program, nodes: list[Node], exported: set[int], room_of: Callable[[Any], Room]
) -> dict[Any, Program]:
    """A program for each device of these nodes."""
    exchange = _Exchange(program, nodes, room_of)
    program = program.replace(specs=exchange.specs, constants={**program.constants, exchange.token: _TOKEN})

    def whole(device: Any) -> Program:
        part = [node for step in exchange.steps[device] for node in step]
        used = dict.fromkeys(value for node in part for value in node.inputs)
        inputs = [value for value in used if value not in exchange.home and value not in program.constants]
        outputs = [value for value, where in exchange.home.items() if where is device and value in exported]
        return program.replace(inputs=inputs, nodes=part, outputs=outputs)

    return {device: whole(device) for device in exchange.steps}


def traffic(part: Program) -> int | None:
    """The bytes that a part sends or is sent without both ends waiting for each other, or None if that is not known."""
    moved = [node for node in part.nodes if node.op is SEND or node.op is RECEIVE or node.op in ONE_WAY]
    sizes = [part.specs[value].nbytes for node in moved for value in (*node.inputs[:1], *node.outputs)]
    return None if None in sizes else sum(filter(None, sizes))
