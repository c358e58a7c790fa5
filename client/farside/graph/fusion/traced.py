"""The groups in a traced function. Its program says which values are used again, so nothing has to be waited for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from farside.core.tensor_spec import TensorSpec
from farside.graph.fusion.means import Means
from farside.graph.fusion.nodes import Node, Write, defer, leaf
from farside.graph.fusion.passes import MOST_OPS, evaluate
from farside.graph.fusion.writes import may_overwrite, prepare
from farside.ops.environment import Environment
from farside.ops.table import Attrs, Kernel, Op


class Member(NamedTuple):
    """One of a run of ops that change nothing, and whose shapes are known."""

    op: Op
    attrs: Attrs
    inputs: Sequence[int]  # places among the program's values
    outputs: Sequence[int]
    dying: Mapping[int, int]  # the values that die with it, and how much of the program's reservation each frees
    run: Callable[[Environment, list[Any]], None]  # by itself
    kernel: Kernel | None  # None unless it may wait
    spec: TensorSpec
    spare: int  # of the bytes that the program has reserved, those that are not in use at this op
    borrowed: Sequence[int]  # the inputs that are in scratch buffers, which later ops write to


def run_in_groups(members: Sequence[Member], env: Environment, values: list[Any]) -> None:
    group = _Group(values, Means(env.empty, threads=env.threads))
    for member in members:
        if group.kept > member.spare or not group.take(member):
            if member.kernel or group.kept > member.spare or not group.waiting.keys().isdisjoint(member.inputs):
                group.flush()
            if not group.take(member):
                member.run(env, values)
                group.drop(member)
    group.flush()


class _Group:
    def __init__(self, values: list[Any], means: Means) -> None:
        self._values, self._means = values, means
        self.waiting: dict[int, Node] = {}  # those that will be used again
        self._leaves: dict[int, Node] = {}
        self._size = 0  # in ops
        self.kept = 0  # bytes of the leaves that have outlived their last use

    def take(self, member: Member) -> bool:
        if member.kernel is None:
            return False
        nodes = [self.waiting.get(x) or self._leaves.get(x) or self._leaf(x, member) for x in member.inputs]
        reuse = member.op.name == "setitem" and member.inputs[0] in member.dying
        node = defer(member.op, member.attrs, member.kernel, member.spec, nodes, reuse, self._means.threads)
        if node is None:
            return False
        pairs = zip(member.inputs, nodes, strict=True)
        self._leaves.update({place: x for place, x in pairs if x.value is not None and place not in member.borrowed})
        self.waiting[member.outputs[0]] = node
        self.drop(member)
        self._size += 1
        if isinstance(node, Write) or self._size >= MOST_OPS:
            self.flush()
        return True

    def _leaf(self, place: int, member: Member) -> Node:
        return leaf(self._values[place].copy() if place in member.borrowed else self._values[place])

    def drop(self, member: Member) -> None:
        for place, nbytes in member.dying.items():
            self.kept += nbytes * (place in self._leaves)
            self._values[place] = None
            self.waiting.pop(place, None)

    def flush(self) -> None:
        evaluate([node for node in self.waiting.values() if not isinstance(node, Write)], self._means)
        for place, node in self.waiting.items():
            if isinstance(node, Write):
                prepare(node, may_overwrite(node, self._leaves.values(), 0), self._means)()
            self._values[place] = node.value
        self.waiting, self._leaves, self._size, self.kept = {}, {}, 0, 0
