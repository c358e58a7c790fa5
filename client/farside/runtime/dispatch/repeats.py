"""The ops that a virtual device has turned into one `Joint` before, which are issued again without asking it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from farside.core.wire.attrs import attrs_key
from farside.runtime.call import Call
from farside.runtime.devices import Device
from farside.runtime.dispatch.joint import Joint
from farside.runtime.dispatch.templates import inputs_as_keyed, packer
from farside.runtime.execution.row import Row
from farside.runtime.handles import Handle
from farside.runtime.scopes import THREAD, Scope

_MOST = 2048


class Repeats:
    """`writes` gives, for the variables that an op changes, what each member is to report if it does not run."""

    def __init__(self, writes: Callable[[tuple[Any, ...], Sequence[Device]], Sequence[tuple[Any, ...]]]) -> None:
        self._writes = writes
        self._known: dict[Hashable, tuple[Joint, list[Any]]] = {}

    def learn(self, device: Device, call: Call, joint: Joint, outputs: Sequence[Any]) -> None:
        """The joint took the call's inputs as they are, and gave these rows."""
        if (key := _key(device, call)) is not None:
            if len(self._known) >= _MOST:
                self._known = {}
            self._known[key] = joint, [(type(row), row.spec, row.key, row.form) for row in outputs]

    def issue(self, device: Device, call: Call, scope: Scope, *, surely: bool = False) -> tuple[Handle, ...] | None:
        """The outputs, or None if the op is not known. Unless `surely`, it takes the fast path or none."""
        if (known := self._known.get(_key(device, call))) is None:
            return None
        joint, kinds = known
        rows: tuple[Row, ...] = ()
        for kind, spec, key, form in kinds:
            row = object.__new__(kind)
            row.__del__ = int
            row.device, row.spec, row.key, row.form = device, spec, key, form
            row.copies = row.epochs = row.specs = None
            row.identity = object()
            rows += (row,)
        inputs: Any = call.inputs
        writes = call.writes and self._writes(call.writes, joint.devices)
        target = call.target if call.reuse and inputs[0].alone() else None
        if surely:
            joint.issue(inputs, rows, scope, writes, target is not None, target)
        elif not joint.again(inputs, rows, scope, writes, target is not None, target):
            return None
        return rows

    def teach(self, device: Device, key: tuple[Any, ...], operands: Sequence[Any], scope: Scope) -> None:
        """Open the fast path to an operator that has just been issued, if that was as one step that moved nothing."""
        op, _, *kinds = key[: 2 + len(operands)]
        if scope.interceptors or scope.device not in (None, device):
            return
        inputs = inputs_as_keyed(op, operands, kinds, lambda x: x.device is device and x.key)
        if inputs is None or (known := self._known.get(_key(device, Call(op, inputs, {})))) is None:
            return
        (joints, template), pack = known[0].template_in(scope), packer(op, operands, inputs)
        if template is not None and not template.load and pack is not None:
            joints[key] = scope.token, THREAD.token, pack, template, *known[1][0]


def _key(device: Device, call: Call) -> Hashable:
    """None if some input is from another device, or its sizes are not known."""
    key: tuple[Any, ...] = (call.op, attrs_key(call.attrs) if call.attrs else (), call.target is None)
    x: Any
    for x in call.inputs:
        if x.literal:
            key += ((x.spec._key,),)
        elif x.device is device and x.key is not None:
            key += (x.key,)
        else:
            return None
    return key
