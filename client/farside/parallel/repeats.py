"""The ops that a parallel device has run before, which it issues again without looking at each component."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import attrs_key
from farside.parallel.operation import replicas
from farside.parallel.parts import PartsHandle
from farside.runtime import SCOPE, Call, Handle, Joint, Row, VirtualDevice

_MOST = 2048


class Repeats:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Joint, list[TensorSpec]]] = {}

    def learn(self, device: VirtualDevice, call: Call, joint: Callable[[], Joint], outputs: Sequence[Handle]) -> None:
        if (key := _key(device, call)) is not None:
            if len(self._known) >= _MOST:
                self._known = {}
            self._known[key] = joint(), [output.spec for output in outputs]

    def issue(self, device: VirtualDevice, call: Call, reuse: bool) -> tuple[Handle, ...] | None:
        """The outputs, or None if the op is not known."""
        if (known := self._known.get(_key(device, call))) is None:
            return None
        joint, specs = known
        outputs: tuple[Row, ...] = ()
        for spec in specs:
            row = object.__new__(PartsHandle)
            Row.__init__(row, device, spec)
            outputs += (row,)
        writes = call.writes and [replicas(call.writes, member, len(joint.devices)) for member in joint.devices]
        joint.issue(call.inputs, outputs, SCOPE.get(), writes, reuse, call.target if reuse else None)
        return outputs


def _key(device: VirtualDevice, call: Call) -> Hashable:
    """None if some input is from another device."""
    key: list[Any] = [call.op, attrs_key(call.attrs) if call.attrs else (), call.target is None]
    for x in call.inputs:
        if x.literal:
            key.append((x.spec._key,))
        elif x.device is not device:
            return None
        elif x.spec.nbytes is None:
            key.append((None, *[part.spec._key for part in x.parts]))
        else:
            key.append(x.spec._key)
    return tuple(key)
