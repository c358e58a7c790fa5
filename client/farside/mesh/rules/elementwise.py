"""The rule for the ops that work element by element, and for those that change only a tensor's layout."""

from __future__ import annotations

from typing import Any

from farside.mesh.alignment import broadcasting, choose, follow, seen_from
from farside.mesh.layout import REPLICATED, Layout, Policy
from farside.mesh.moves import edges, resplit
from farside.mesh.planner import Task, Value, rule
from farside.ops.mesh.moves import PATCHED
from farside.ops.shapes import one_axis
from farside.ops.table import OPS


@rule(" ".join(name for name, op in OPS.items() if op.elementwise), grows=True)
def _elementwise(task: Task, /, *inputs: Value, **_: Any) -> Any:
    labels = broadcasting(inputs, task.results[0].ndim)
    layout = choose(task, inputs, labels) or REPLICATED
    for n, x in enumerate(inputs) if task.op.into and task.op.inplace else ():
        if found := edges(x, seen_from(x, labels[n], layout)):
            (other,) = follow([inputs[1 - n]], [labels[1 - n]], layout)
            attrs = [{"op": task.op.name, "patched": n, **own} for own in found[1]]
            return task.planner.local(PATCHED, [*((other, x) if n else (x, other)), found[0]], attrs, layout.axis)
    return task.local(follow(inputs, labels, layout), layout.axis)


def as_told(policy: Policy, shape: Any, axis: Any, sizes: Any) -> Layout:
    """The layout that the attributes of `mesh.shard` ask for."""
    if axis is None:
        return REPLICATED
    axis = one_axis(axis, len(shape))
    return policy.even(axis, shape[axis]) if sizes is None else Layout(axis, sizes)


@rule("mesh.shard", always=True)
def _shard(task: Task, x: Value, /, *, axis: Any, sizes: Any) -> Any:
    return resplit(x, as_told(task.policy, x.shape, axis, sizes))
