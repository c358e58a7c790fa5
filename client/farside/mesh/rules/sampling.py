"""The rule for a draw from one of NumPy's generators. Each member makes its own rows, with one device's numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farside.mesh.alignment import follow
from farside.mesh.layout import Layout, runs_of
from farside.mesh.moves import cut, replicate
from farside.mesh.planner import Gathers, Task, Value, rule
from farside.ops.blocks import Labels, trailing
from farside.ops.sampling import STEADY, Request, request_of
from farside.ops.shapes import replaced


@rule("numpy.draw", grows=True)
def _draw(task: Task, state: Value, /, *parameters: Value, **attrs: Any) -> Any:
    request, state = request_of([x.spec for x in parameters], **attrs), replicate(state)
    batch, leading = request.batch, [len(request.leading(name)) for name in request.specs]
    large = [rank for x, rank in zip(parameters, leading, strict=True) if not x.small]
    small = task.policy.is_small(request.result)
    if small and not large:
        return task.local([state, *map(replicate, parameters)], None)
    if small or not request.divisible:
        raise Gathers
    labels = [[*trailing(n, len(batch)), *[None] * (x.ndim - n)] for x, n in zip(parameters, leading, strict=True)]
    if any(large) and request.method not in STEADY:
        return _in_turn(task, request, state, parameters, labels)
    layout = _along(task, task.policy.split(batch, range(len(batch))).axis or 0, parameters, labels)
    inputs = follow(parameters, labels, layout) if any(large) else map(replicate, parameters)
    runs, count = runs_of(layout.sizes), task.policy.count
    values, after = task.local(
        [state, *inputs],
        layout.axis,
        size=[batch] * count,
        own=[any(large)] * count,
        part=[(layout.axis, run.start, run.stop) for run in runs],
        last=[member == count - 1 for member in range(count)],
    )
    return values, after.reshape(after.size)


def _along(task: Task, axis: int, parameters: Sequence[Value], labels: Sequence[Labels]) -> Layout:
    """A layout along an axis: that of a parameter which is split so, or else an even one."""
    length = task.results[0].shape[axis]
    for x, own in zip(parameters, labels, strict=True):
        if x.axis is not None and own[x.axis] == axis and x.shape[x.axis] == length:
            return Layout(axis, x.layout.sizes)
    return task.policy.even(axis, length)


def _in_turn(task: Task, request: Request, state: Value, parameters: Sequence[Value], labels: Sequence[Labels]) -> Any:
    """Where a member begins in the stream depends on the parameters of those before it, so the state goes round."""
    batch, members = request.batch, range(task.policy.count)
    axis = next((axis for axis, length in enumerate(batch) if length > 1), 0)
    layout: Any = _along(task, axis, parameters, labels)
    if batch[axis] < len(members):
        raise Gathers
    parameters, pieces = follow(parameters, labels, layout), []
    for turn in filter(layout.sizes.__getitem__, members):
        lengths = [layout.sizes[turn] * (member == turn) for member in members]
        runs, sizes = list(map(range, lengths)), [replaced(batch, axis, length) for length in lengths]
        inputs = [x if x.axis is None else cut(x, x.axis, runs, x.axis) for x in parameters]
        parts, last = [(axis, 0, length) for length in lengths], list(map(bool, lengths))
        piece, after = task.local([state, *inputs], axis, size=sizes, part=parts, last=last)
        state = replicate(after).reshape(after.size)
        pieces.append(piece)
    return task.planner.local("concat", pieces, {"axis": axis}, axis), state
