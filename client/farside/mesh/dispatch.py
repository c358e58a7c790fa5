"""What a mesh does with an op: find its plan and issue that, or else gather its inputs on one device."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from farside.core.call_site import current_site, warn
from farside.core.errors import DataMovementWarning, FailedPreconditionError, FarsideError, UnavailableError
from farside.core.units import format_bytes
from farside.core.wire.attrs import attrs_key
from farside.mesh import rules
from farside.mesh.copies import assemble, distribute, extract
from farside.mesh.handle import MeshHandle
from farside.mesh.layout import Policy
from farside.mesh.moves import resplit
from farside.mesh.plan import Plan
from farside.mesh.planner import Gathers, Planner
from farside.ops.mesh.layouts import JOIN, SHARD
from farside.ops.shapes import one_axis
from farside.ops.state import TO_DEVICE
from farside.ops.table import infer_outputs
from farside.ops.variables import READ
from farside.runtime import (
    HOSTED,
    SCOPE,
    Call,
    Device,
    Handle,
    RemoteDevice,
    Repeats,
    VirtualDevice,
    check_copy,
    check_in_place,
    context_of_inputs,
    dispatch_call,
    mixed_contexts,
    within,
)

_FREE_GATHER_BYTES = 8 << 20
_MAX_PLANS = 2048


class _Known(NamedTuple):
    plan: Plan | None  # None if the op gathers
    constants: dict[int, Handle]
    reads: tuple[int, ...] = ()  # if there are any, the plan is under another key, with these inputs' values


class Dispatcher(VirtualDevice):
    """The part of `Mesh` that the runtime sees."""

    _lays_out = True

    def __init__(self, name: str, devices: tuple[RemoteDevice, ...], gather: str) -> None:
        super().__init__(name)
        self._members, self._gather = devices, gather
        self._policy = Policy(len(devices))
        self._plans: dict[Hashable, _Known] = {}
        self._repeats = Repeats(lambda variables, members: [variables] * len(members))
        self._warned: set[str] = set()

    def _member_devices(self) -> Sequence[Device]:
        return self._members

    def _intercept(self, call: Call) -> tuple[Handle, ...]:
        try:
            home = self._home_of(call)
            return self._run(call) if home is self else self._leave(call, home)
        except UnavailableError:
            if (outputs := self._without_the_lost(call)) is None:
                raise
            return outputs
        except FarsideError as error:
            if error.device is None:
                error.op, error.device, error.call_site = call.op.name, self.name, error.call_site or current_site()
            raise

    def _run(self, call: Call) -> tuple[Handle, ...]:
        key: list[Any] = [call.op, attrs_key(call.attrs) if call.attrs else (), call.target is None]
        for x in call.inputs:
            if type(x) is MeshHandle and x.device is self:
                key.append(x.key)
            elif self._is_at_hand(x, call):
                key.append((x.literal or x.device, x.spec._key))
            else:
                return self._arrive(call)
        known = self._plans.get(signature := tuple(key))
        if known is not None and known.reads:
            known = self._plans.get(_with_values(signature, call, known.reads))
        if known is None:
            if call.op is JOIN or call.op in HOSTED:
                return self._arrive(call)
            known, reusable = self._plan(call, signature)
            if not reusable and known.plan is not None:
                return known.plan.issue(call, known.constants)
        if known.plan is None:
            return self._gathered(call)
        outputs = known.plan.issue(call, known.constants.copy())
        if known.plan.only is not None and self._plans.get(signature) is known:
            self._repeats.learn(self, call, known.plan.only, outputs)
        return outputs

    def _plan(self, call: Call, signature: Hashable) -> tuple[_Known, bool]:
        if (theirs := context_of_inputs(call.inputs)) not in (None, self._members[0].context):
            raise mixed_contexts(theirs, self._members[0].context)
        if call.target is not None:
            check_in_place(call, infer_outputs(call.op, [x.spec for x in call.inputs], call.attrs)[0])
        planner = Planner(self, self._policy, call, resplit)
        try:
            known = _Known(planner.plan(), planner.values)
        except Gathers:
            known = _Known(None, {})
        if planner.reusable:
            if len(self._plans) >= _MAX_PLANS:
                self._plans = {}
            if reads := tuple(planner.reads):
                self._plans[signature] = _Known(None, {}, reads)
            self._plans[_with_values(signature, call, reads) if reads else signature] = known
        return known, planner.reusable

    def _is_own(self, x: Handle) -> bool:
        return isinstance(x, MeshHandle) and x.device is self

    def _is_at_hand(self, x: Handle, call: Call) -> bool:
        """Whether each member can fetch an input as any op would."""
        if not x.literal and isinstance(x.device, VirtualDevice):
            return False
        crosses = call.op is TO_DEVICE and _context_of(x) not in (None, self._members[0].context)
        return self._policy.is_small(x.spec) and not crosses

    def _arrive(self, call: Call) -> tuple[Handle, ...]:
        """Run an op some of whose inputs have to be laid out first."""
        infer_outputs(call.op, [x.spec for x in call.inputs], call.attrs)
        if call.op is JOIN:
            parts = [extract(x, member) for x, member in zip(call.inputs, self._members, strict=True)]
            return (assemble(parts, self, one_axis(call.attrs["axis"], parts[0].spec.ndim)),)
        if call.op in HOSTED:
            return tuple(HOSTED[call.op](self, call))
        (first, *_), context = call.inputs, self._members[0].context
        if call.op is SHARD:
            return (distribute(first, self, rules.elementwise.as_told(self._policy, first.spec.shape, **call.attrs)),)
        inputs = list(call.inputs)
        for n, x in enumerate(inputs):
            if not (self._is_own(x) or self._is_at_hand(x, call)):
                if call.op is not TO_DEVICE and (theirs := _context_of(x)) not in (None, context):
                    raise mixed_contexts(theirs, context)
                check_copy(call, x, self, SCOPE.get(), context)
                inputs[n] = distribute(x, self, self._policy.default(x.spec))
        return (inputs[0],) if call.op is TO_DEVICE else self._run(dataclasses.replace(call, inputs=tuple(inputs)))

    def _leave(self, call: Call, home: Device) -> tuple[Handle, ...]:
        """Run an op on another device, which is given the whole of each input that is on this one."""
        if call.op is TO_DEVICE:
            return (extract(call.inputs[0], home),)
        if isinstance(home, RemoteDevice) and home.context is not self._members[0].context:
            raise mixed_contexts(home.context, self._members[0].context)
        for x in filter(self._is_own, call.inputs):
            check_copy(call, x, home, SCOPE.get(), self._members[0].context)
        self._allow_gather(call, f"{call.op.name} runs on {home}", "move the tensor there with to_device() to say so")
        inputs = tuple([extract(x, home) if self._is_own(x) else x for x in call.inputs])
        return dispatch_call(dataclasses.replace(call, inputs=inputs, reuse=False))

    def _take_off(self, handle: Handle) -> Handle:
        with within(SCOPE.get().bare()):
            return extract(handle, self._members[0])

    def _gathered(self, call: Call) -> tuple[Handle, ...]:
        home = self._members[0]
        if len(self._members) > 1:
            reason = f"{call.op.name} has no rule for these shapes and layouts, and runs on {home} alone"
            self._allow_gather(call, reason, "move the tensors to one device with to_device() to say so")
        inputs = tuple([x if x.literal else extract(x, home) for x in call.inputs])
        outputs = dispatch_call(Call(call.op, inputs, call.attrs, home))
        return tuple([distribute(x, self, self._policy.default(x.known_spec())) for x in outputs])

    def _allow_gather(self, call: Call, reason: str, cure: str) -> None:
        split = [x for x in call.inputs if isinstance(x, MeshHandle) and x.layout.axis is not None]
        nbytes, site = sum(x.spec.nbytes or 0 for x in split), current_site()
        if nbytes <= _FREE_GATHER_BYTES or self._gather == "allow":
            return
        message = f"{reason}, which gathers {format_bytes(nbytes)} ({nbytes} bytes) there"
        if self._gather == "refuse":
            raise FailedPreconditionError(f"{message}, and the mesh has gather='refuse'; {cure}")
        if site not in self._warned:
            warn(f"{message}, at {site}; {cure}, or make the mesh with gather='allow'", DataMovementWarning)
            self._warned.add(site)

    def _without_the_lost(self, call: Call) -> tuple[Handle, ...] | None:
        """An op that has been refused because some part is lost, if it can be run without that."""
        if call.op is READ and isinstance(variable := call.inputs[0], MeshHandle):
            parts = tuple(map(_read_if_there, variable.parts))
            return None if parts == variable.parts else (MeshHandle(self, variable.form, parts),)
        kept = call.op.stateful and call.op.pinned  # the first input is a variable, whose parts cannot be replaced
        inputs = [x.mended() if isinstance(x, MeshHandle) and (n or not kept) else x for n, x in enumerate(call.inputs)]
        if tuple(inputs) == call.inputs:
            return None
        return self._run(dataclasses.replace(call, inputs=tuple(inputs), reuse=False))


def _context_of(x: Handle) -> Any:
    return context_of_inputs(x.parts or (x,))


def _with_values(signature: Hashable, call: Call, reads: tuple[int, ...]) -> Hashable:
    return signature, *[call.inputs[n].read().item() for n in reads]


def _read_if_there(variable: Handle) -> Handle:
    """A part of a variable that is out of reach stands for its own value, and raises when it is used."""
    try:
        return dispatch_call(Call(READ, (variable,), {}))[0]
    except UnavailableError:
        return variable
