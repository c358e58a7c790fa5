"""The fast path for an op on several devices, which costs little more for each than appending the same bytes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import call as invoke
from types import FrameType, MethodType
from typing import Any, NamedTuple

from farside.core.call_site import user_frame
from farside.core.wire.protocol import pack_word
from farside.ops.table import Attrs, Op
from farside.runtime.call import Call, Role
from farside.runtime.context.executor import executor_for
from farside.runtime.context.state import context_of
from farside.runtime.dispatch.copies import copy_window, share_of_load
from farside.runtime.dispatch.fastpath import MAX_LITERAL_BYTES, exhaust
from farside.runtime.dispatch.together import run_together
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.executor_state import MAX_BYTES_IN_FLIGHT
from farside.runtime.execution.queue import Definition
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.execution.row import Row
from farside.runtime.handles import Handle, Operand
from farside.runtime.scopes import Scope
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.worker import RemoteWorker

_MAX_TEMPLATES = 4096


class Template(NamedTuple):
    """A joint's signatures in one executor. Each list has an item for each device."""

    epochs: tuple[Epoch, ...]
    definitions: list[Definition]
    packs: list[Callable[..., bytes]]
    opcodes: list[int]
    specs: list[tuple[Any, ...]]  # for each output, rather
    appends: list[Callable[[Any], None]]
    extends: list[Callable[[Any], None]]  # of all the logs, and then of all the code
    load: int
    workers: list[RemoteWorker]


class Joint:
    """An op with attributes for each of several devices. It must always be given inputs of the same specs and kinds.

    `linked` is as for `run_together`, and `traffic` and `role` are as in a `Call`.
    """

    def __init__(
        self,
        op: Op,
        devices: Sequence[RemoteDevice],
        attrs: Sequence[Attrs],
        linked: bool = False,
        traffic: int | None = 0,
        role: Role | None = None,
    ) -> None:
        self.op, self.devices, self._attrs = op, devices, attrs
        self._linked, self._traffic, self._role = linked, traffic, role
        self._context = context_of(devices[0])
        self._workers = list({device.worker for device in devices})

    def issue(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Row],
        scope: Scope,
        writes: Sequence[tuple[Any, ...]] = (),
        reuse: bool = False,
        target: Operand | None = None,
    ) -> None:
        """Issue the op, and give the blank `outputs` their parts.

        Each device gets its own part of a row, and the whole of any other input. `writes` has each one's variables.
        With `reuse` they may overwrite the first input. If that is the value of `target`, this is bound to the output
        in the same step, so that an interrupt cannot leave it half written.
        """
        if self.again(inputs, outputs, scope, writes, reuse, target):
            return
        executor = executor_for(self._context, scope)
        sequencer = executor.sequencer
        if target is not None and not executor.asynchronous:  # an op that fails must leave it as it was
            reuse, target = False, None

        def also(epochs: list[Epoch], definitions: list[Definition], made: list[Any]) -> list[Any]:
            for row, parts in zip(outputs, zip(*made, strict=True), strict=True):
                row.parts = parts
                _look_at(row)
            if all([_is_at_hand(x, tuple(epochs)) for x in inputs]) and executor.asynchronous:  # noqa: C419 (sees all)
                if len(sequencer.joints) >= _MAX_TEMPLATES:
                    sequencer.joints = {}
                sequencer.joints[self, reuse] = self._template(epochs, definitions)
            return [] if target is None else [(functools.partial(setattr, target, "_h"), outputs[0])]

        calls = []
        for n, (device, attrs) in enumerate(zip(self.devices, self._attrs, strict=True)):
            own = tuple([x.parts[n] if isinstance(x, Row) else x for x in inputs])
            call = Call(
                self.op, own, attrs, device, writes[n] if writes else (), None, reuse, self._traffic, self._role
            )
            calls.append((call, device))
        run_together(calls, scope, linked=self._linked, also=also)

    def _template(self, epochs: list[Epoch], definitions: list[Definition]) -> Template:
        return Template(
            tuple(epochs),
            definitions,
            [definition.pack for definition in definitions],
            [definition.opcode for definition in definitions],
            list(zip(*[definition.outputs for definition in definitions], strict=True)),
            [epoch.append for epoch in epochs],
            [*[epoch.log.extend for epoch in epochs], *[epoch.append for epoch in epochs]],
            share_of_load(self._traffic, copy_window(*self._workers)) if self._linked else 0,
            self._workers,
        )

    def template_in(self, scope: Scope) -> tuple[dict[Any, Any], Template | None]:
        """The templates of the executor in force, and that for this op with no reuse of an input."""
        joints = executor_for(self._context, scope).sequencer.joints
        return joints, joints.get((self, False))

    def again(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Row],
        scope: Scope,
        writes: Sequence[tuple[Any, ...]],
        reuse: bool,
        target: Operand | None,
    ) -> bool:
        """`issue` with the checks taken out and its loops over the devices left to C, or False if that cannot be."""
        sequencer = executor_for(self._context, scope).sequencer
        joints = sequencer.joints
        if (template := joints.get((self, reuse))) is None:
            return False
        epochs, definitions, packs, opcodes, specs, appends, extends, load, workers = template
        words: tuple[Any, ...] = ()
        for x in inputs:
            if x.epochs == epochs:
                words += (x.ids,)
            elif x.literal:
                words += (repeat(x.array.tobytes()),)
            else:
                return False
        frame = user_frame(sys._getframe(2))
        with sequencer.lock:  # its loops are in functions; see `waiting`
            op_id = sequencer.last_id + (len(outputs) or 1)
            if op_id >= sequencer.admitted or sequencer.joints is not joints:
                return False
            if load and sequencer.load + load > MAX_BYTES_IN_FLIGHT:
                return False
            sequencer.last_id = op_id
            _fill(outputs, op_id, epochs, specs, appends, frame)
            entries = zip(repeat(op_id), definitions, repeat(frame.f_code), repeat(frame.f_lasti))
            instructions = map(invoke, packs, opcodes, repeat(op_id), *words)
            everything: Any = map(invoke, extends, chain(entries, instructions))
            if load or writes or target is not None:
                everything = chain(everything, _extras(epochs, op_id, load, writes, target, outputs))
                sequencer.load += load
            exhaust(everything)  # one C call, which no signal handler can split
        for worker in workers:
            if worker.idle:
                worker.wake()
        return True


def _fill(
    rows: Sequence[Row], op_id: int, epochs: tuple[Epoch, ...], specs: list[Any], appends: list[Any], frame: FrameType
) -> None:
    n = -len(rows)
    for row in rows:
        row.specs = specs[n]
        n += 1
        row.id, row.epochs, row.ids = op_id + n, epochs, repeat(op_id + n)
        row.code, row.at = frame.f_code, frame.f_lasti
        row.__del__ = MethodType(exhaust, map(invoke, appends, repeat(pack_word(-op_id - n))))


def _extras(
    epochs: Sequence[Epoch], op_id: int, load: int, writes: Sequence[Any], target: Operand | None, rows: Sequence[Row]
) -> Any:
    steps: list[tuple[Any, Any]] = []
    if load:
        shares = [load] + [0] * (len(epochs) - 1)
        steps += [(epoch.loads.append, (op_id, shares)) for epoch in epochs]
    if writes:
        steps += [(epoch.writes.append, (op_id, own)) for epoch, own in zip(epochs, writes, strict=True)]
    if target is not None:
        steps.append((functools.partial(setattr, target, "_h"), rows[0]))
    return map(invoke, *zip(*steps, strict=True))


def _look_at(row: Row) -> None:
    parts: Any = row.parts
    if all(isinstance(part, RemoteHandle) for part in parts):
        row.ids = [part.id for part in parts]
        row.epochs = tuple([part.epoch for part in parts])


def _is_at_hand(x: Handle, epochs: tuple[Epoch, ...]) -> bool:
    """Whether an input goes into each instruction as it is."""
    if not isinstance(x, Row):
        return x.literal and (x.spec.nbytes or 0) <= MAX_LITERAL_BYTES
    if x.epochs != epochs:
        _look_at(x)
    return bool(x.epochs == epochs)
