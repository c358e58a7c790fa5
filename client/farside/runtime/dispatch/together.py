"""Issuing an op to several devices together."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from operator import call as invoke
from typing import Any, TypeAlias

from farside.core.call_site import user_frame
from farside.runtime.call import Call
from farside.runtime.context.executor import executor_for
from farside.runtime.context.state import context_of
from farside.runtime.dispatch.copies import bring, copy_window, share_of_load
from farside.runtime.dispatch.instructions import Retry, definition_for, input_words, new_outputs, note_uses
from farside.runtime.dispatch.local import check_in_place
from farside.runtime.dispatch.placement import check_visible
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.executor_state import MAX_BYTES_IN_FLIGHT, ExecutorState
from farside.runtime.execution.queue import Definition
from farside.runtime.handles import Handle
from farside.runtime.scopes import Scope
from farside.runtime.workers.device import RemoteDevice

# Called under the executor's lock with each device's epoch, definition and outputs, just before an op is issued. It
# gives C functions, each with its argument, to be called in the same step.
Also: TypeAlias = Callable[[list[Epoch], list[Definition], list[Any]], list[tuple[Callable[[Any], None], Any]]]


def _issue_together(
    parts: Sequence[tuple[Call, RemoteDevice]], executor: ExecutorState, scope: Scope, linked: bool, also: Also | None
) -> list[Any]:
    epochs = [executor.epoch_for(device) for _, device in parts]
    prepared = [
        (call, epoch, *bring(call, executor, epoch, scope)) for (call, _), epoch in zip(parts, epochs, strict=True)
    ]
    total = sum(load for *_, load in prepared)
    if linked:
        total += max(share_of_load(call.traffic, copy_window(epoch.worker)) for call, epoch, *_ in prepared)
    total = min(total, MAX_BYTES_IN_FLIGHT)
    executor.admit(total)
    peers, frame = [epoch.queue for epoch in epochs] if linked else [], user_frame()
    peers_key = b"".join([peer.key for peer in peers])

    def append_all(total: int) -> list[Any]:
        if not all(map(executor.accepts, epochs)):
            raise Retry
        definitions = [definition_for(epoch, call, inputs, peers, peers_key) for call, epoch, inputs, _ in prepared]
        for (call, _), definition in zip(parts, definitions, strict=True):
            if call.target is not None:
                check_in_place(call, definition.outputs)
        for epoch in epochs:
            total, epoch.queue.unbilled = total + epoch.queue.unbilled, 0
        op_id = executor.sequencer.last_id = executor.sequencer.last_id + max(
            1, *[len(definition.outputs) for definition in definitions]
        )
        outputs = [
            new_outputs(epoch, op_id, definition.outputs, frame)
            for epoch, definition in zip(epochs, definitions, strict=True)
        ]
        steps = also(epochs, definitions, outputs) if also else []
        shares = [total] + [0] * (len(epochs) - 1)
        for (call, epoch, inputs, _), definition in zip(prepared, definitions, strict=True):
            if epoch.queue.kept:
                note_uses(inputs, op_id)
            steps.append((epoch.log.extend, (op_id, definition, frame.f_code, frame.f_lasti)))
            steps.append((epoch.append, definition.pack(definition.opcode, op_id, *input_words(inputs))))
            if call.writes:
                steps.append((epoch.writes.append, (op_id, call.writes)))
            if total:
                steps.append((epoch.loads.append, (op_id, shares)))
        everything = map(invoke, *zip(*steps, strict=True))
        executor.sequencer.load += total
        deque(everything, 0)  # one C call, which no signal handler can split
        return outputs

    with executor.sequencer.lock:  # its loops are in a function; see `waiting`
        outputs = append_all(total)
    for epoch in epochs:
        if epoch.worker.idle:
            epoch.worker.wake()
    return outputs


def run_together(
    parts: Sequence[tuple[Call, RemoteDevice]], scope: Scope, *, linked: bool = True, also: Also | None = None
) -> list[tuple[Handle, ...]]:
    """Issue one op on each of several distinct devices of one context, all or none, under one op id.

    If `linked`, the kernels reach each other through `Environment.send` and `receive`, where peer n is the device of
    `parts[n]`. If one fails or is lost, the others stop waiting for it and count as discarded. No interceptor sees
    these calls, and no target is bound.
    """
    context = context_of(parts[0][1])
    context.lifetime.check_open()
    devices = [device for _, device in parts]
    for filtered in (device for device in devices if linked and device.worker.welcome.device_filters):
        for other in devices:
            check_visible(filtered, other)
    executor = executor_for(context, scope)
    with executor.turn if not executor.asynchronous else contextlib.nullcontext():
        while True:
            try:
                outputs = _issue_together(parts, executor, scope, linked, also)
            except Retry:
                continue
            if not executor.asynchronous:
                executor.finish()
            return outputs
