"""A plan: the steps, each one op on every member, that carry out an op for inputs of certain specs and layouts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

from farside.mesh.handle import MeshHandle
from farside.mesh.layout import Form
from farside.ops.table import Attrs, Op
from farside.runtime import SCOPE, Call, Handle, Joint, Role, VirtualDevice


class Step(NamedTuple):
    """Values are numbered, from the plan's inputs on."""

    op: Op
    attrs: Sequence[Attrs]  # for each member
    inputs: list[int]
    outputs: list[int]
    forms: list[Form]
    traffic: int | None  # the most bytes that a member is sent, or None if they do not talk to each other


class Plan:
    def __init__(
        self, mesh: VirtualDevice, call: Call, steps: Sequence[Step], outputs: Collection[int], *, final: bool = True
    ) -> None:
        """The steps that `outputs` and the variables need. Unless it is `final`, the op goes on in another plan."""
        self._mesh, self._outputs = mesh, list(outputs)
        self._steps: list[Any] = []
        members: Any = mesh._member_devices()
        needed, made = set(outputs), {number for step in steps for number in step.outputs}
        for step in reversed(steps):
            if step.outputs and needed.isdisjoint(step.outputs):
                continue
            dying = [number for number in dict.fromkeys((*step.inputs, *step.outputs)) if number not in needed]
            needed.update(step.inputs)
            last = final and not self._steps
            joint = Joint(
                step.op, members, step.attrs, step.traffic is not None, step.traffic or 0, Role(call.op.name, last)
            )
            spare = step.op.inplace is not None and step.inputs[0] in dying
            overwrites = spare and last and step.inputs[0] == 0 and step.outputs == self._outputs
            self._steps.insert(0, (joint, step, dying, spare and step.inputs[0] in made, overwrites))
        shapes = [(step.inputs, step.outputs) for _, step, *_ in self._steps]
        # Most plans are one op on the call's own inputs.
        simple = shapes == [(list(range(len(call.inputs))), self._outputs)]
        self._spared = _spared(self._steps[-1][1]) if final and call.target is not None and self._steps else 0
        self.only: Joint | None = self._steps[0][0] if simple and not self._spared else None

    def issue(self, call: Call, values: dict[int, Handle]) -> tuple[Handle, ...]:
        """`values` has the constants, or what earlier plans for this call have left. Those that die are taken out."""
        scope, first = SCOPE.get(), cast("Any", call.inputs[:1])
        values.update(enumerate(call.inputs))
        for joint, step, dying, reuse, overwrites in self._steps:
            rows = [MeshHandle(self._mesh, form) for form in step.forms]
            if self._spared and step.outputs == self._outputs:
                rows[0].spared = self._spared
            target = call.target if overwrites and call.reuse and first[0].alone() else None
            writes = () if rows else [call.writes] * len(joint.devices)
            joint.issue([values[n] for n in step.inputs], rows, scope, writes, reuse or target is not None, target)
            values.update(zip(step.outputs, rows, strict=True))
            rows.clear()
            for number in dying:
                del values[number]
        return tuple([values[number] for number in self._outputs])


def _spared(step: Step) -> int:
    """A bit for each member to which an assignment gives nothing, since the slice lies on the others."""
    if step.op.name != "setitem" or step.inputs[0] != 0:
        return 0
    return sum(((0, 0, None) in attrs["index"]) << n for n, attrs in enumerate(step.attrs))
