"""Appending one op's instruction to its queue, once its inputs are there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from farside.core.call_site import current_site, user_frame
from farside.core.errors import FarsideError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire.attrs import attrs_key
from farside.runtime.call import Call
from farside.runtime.dispatch.local import check_in_place
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.execution.queue import Definition, Queue, Signature
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import Handle
from farside_protos import worker_pb2 as pb


class Retry(Exception):
    """The epoch closed between preparing an op and issuing it. Preparing it again raises any lasting reason."""


def definition_for(
    epoch: Epoch, call: Call, inputs: Sequence[Handle], peers: Sequence[Queue] = (), peers_key: bytes = b""
) -> Definition:
    """The registered signature of an op. An input that is not remote rides in the instruction. Needs the lock."""
    queue = epoch.queue
    key = (
        call.op,
        attrs_key(call.attrs),
        call.reuse,
        peers_key if call.role is None else (peers_key, call.role),
        *[handle.spec._key if handle.epoch else (handle.spec._key,) for handle in inputs],
    )
    definition = queue.definitions.get(key)
    if definition is None:
        if queue.is_full():
            epoch.drop_templates()
            queue.forget()
        specs, inline = [handle.spec for handle in inputs], [handle.epoch is None for handle in inputs]
        try:
            definition = queue.define(key, Signature(call.op, specs, inline, call.attrs, call.reuse, peers, call.role))
        except FarsideError as error:
            error.op = call.role.name if call.role else error.op
            error.device, error.call_site = epoch.device.name, error.call_site or current_site()
            raise
    return definition


def input_words(inputs: Sequence[Any]) -> list[Any]:
    return [handle.id if handle.epoch else handle.array.tobytes() for handle in inputs]


def note_uses(inputs: Sequence[Any], op_id: int) -> None:
    for handle in inputs:
        if handle.epoch is not None:
            handle.last_use = op_id


def new_outputs(epoch: Epoch, op_id: int, specs: Sequence[TensorSpec], frame: FrameType) -> tuple[RemoteHandle, ...]:
    if len(specs) == 1:
        return (RemoteHandle.make(epoch, op_id, specs[0], frame),)
    return tuple([RemoteHandle.make(epoch, op_id - len(specs) + 1 + n, spec, frame) for n, spec in enumerate(specs)])


def append(
    executor: ExecutorState,
    epoch: Epoch,
    call: Call,
    inputs: Sequence[Handle],
    load: int,
    source: Queue | None = None,
    control: Callable[[int], pb.Control] | None = None,
) -> tuple[RemoteHandle, ...]:
    """Issue one op. A receive names its `source`, and the `control` that tells that queue's worker where to deliver."""
    executor.admit(load)
    sequencer, words, frame = epoch.sequencer, input_words(inputs), user_frame()
    with sequencer.lock:
        if not executor.accepts(epoch):
            raise Retry
        if source is not None:
            source.check_reachable()
        definition = (
            definition_for(epoch, call, inputs, (source,), source.key)
            if source
            else definition_for(epoch, call, inputs)
        )
        if call.target is not None:
            check_in_place(call, definition.outputs)
        load, epoch.queue.unbilled = load + epoch.queue.unbilled, 0
        op_id = sequencer.last_id = sequencer.last_id + (len(definition.outputs) or 1)
        outputs = new_outputs(epoch, op_id, definition.outputs, frame)
        instruction = definition.pack(definition.opcode, op_id, *words)
        if epoch.queue.kept:
            note_uses(inputs, op_id)
        order = None if control is None else control(op_id)
        # No call from here to the end of the block. Python runs signal handlers only at calls and loops, so Ctrl-C
        # finds the op wholly issued or not at all.
        if source is not None and order is not None:
            source.session.controls += (order,)
        epoch.log += (op_id, definition, frame.f_code, frame.f_lasti)
        epoch.code += instruction
        if load:
            epoch.loads += ((op_id, [load]),)
            sequencer.load += load
        if call.writes:
            epoch.writes += ((op_id, call.writes),)
        if call.target is not None:
            call.target._h = outputs[0]
    if epoch.worker.idle:
        epoch.worker.wake()
    if source is not None and source.worker.idle:
        source.worker.wake()
    return outputs
