"""Issuing an op to a worker: bringing its inputs to its queue, and appending its instruction.

An op's inputs are always tensors of its own queue. Anything else is copied there first, by a send and a receive, which
between queues of one worker pass only a reference. So each tensor is used and released in one queue, in order.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from operator import call as invoke
from typing import Any

from farside.core.call_site import current_site, user_frame
from farside.core.errors import DeadlineExceededError, FarsideError, UnavailableError
from farside.core.tensor_spec import TensorSpec
from farside.core.wire import protocol
from farside.core.wire.attrs import attrs_key
from farside.ops.state import RECEIVE, TO_DEVICE
from farside.runtime.call import Call
from farside.runtime.devices import RemoteDevice
from farside.runtime.executor import pipeline_for
from farside.runtime.handles import Handle, LocalHandle
from farside.runtime.kept import Kept, is_spare
from farside.runtime.lane import Lane
from farside.runtime.link import Link
from farside.runtime.local import check_in_place
from farside.runtime.pipeline import MAX_BYTES_IN_FLIGHT, Pipeline
from farside.runtime.placement import check_copy, check_visible
from farside.runtime.queue import Plan, Queue, Signature
from farside.runtime.remote_handle import RemoteHandle
from farside.runtime.scopes import THREAD, Scope
from farside_protos import worker_pb2 as pb

# A client-side tensor up to this size is sent with each use, which costs less than keeping a copy of it.
_ALWAYS_INLINE = 64
# Smaller instructions are held in check by the bound on ops alone.
_LIGHT = 256
# Copies between workers take no memory on the client, so this much of them may be in flight.
_MAX_COPY_BYTES = 1024 * protocol.MIB


class _Retry(Exception):
    """The lane closed between preparing an op and issuing it. Preparing it again raises any lasting reason."""


def plan_for(
    lane: Lane, call: Call, inputs: Sequence[Handle], peers: Sequence[Queue] = (), peers_key: bytes = b""
) -> Plan:
    """The registered signature of an op. An input that is not remote rides in the instruction. Needs the lock."""
    queue = lane.queue
    key = (
        call.op,
        attrs_key(call.attrs),
        call.reuse,
        peers_key,
        *[handle.spec._key if handle.lane else (handle.spec._key,) for handle in inputs],
    )
    plan = queue.plans.get(key)
    if plan is None:
        if queue.is_full():
            lane.shortcuts = {}
            queue.forget()
        specs, inline = [handle.spec for handle in inputs], [handle.lane is None for handle in inputs]
        try:
            plan = queue.define(key, Signature(call.op, specs, inline, call.attrs, call.reuse, peers))
        except FarsideError as error:
            error.device, error.call_site = lane.device.name, error.call_site or current_site()
            raise
    return plan


def _words(inputs: Sequence[Any]) -> list[Any]:
    return [handle.id if handle.lane else handle.array.tobytes() for handle in inputs]


def _note_uses(inputs: Sequence[Any], op_id: int) -> None:
    for handle in inputs:
        if handle.lane is not None:
            handle.last_use = op_id


def _outputs(lane: Lane, op_id: int, specs: Sequence[TensorSpec]) -> tuple[RemoteHandle, ...]:
    if len(specs) == 1:
        return (RemoteHandle.make(lane, op_id, specs[0]),)
    return tuple([RemoteHandle.make(lane, op_id - len(specs) + 1 + n, spec) for n, spec in enumerate(specs)])


def _append(
    lane: Lane,
    call: Call,
    inputs: Sequence[Handle],
    load: int,
    source: Queue | None = None,
    control: Callable[[int], pb.Control] | None = None,
) -> tuple[RemoteHandle, ...]:
    """Issue one op. A receive names its `source`, and the `control` that tells that queue's worker where to deliver."""
    pipeline = lane.pipeline
    pipeline.admit(load)
    words, frame = _words(inputs), user_frame()
    with pipeline.lock:
        if not pipeline.accepts(lane):
            raise _Retry
        if source is not None:
            source.check_reachable()
        plan = plan_for(lane, call, inputs, (source,), source.key) if source else plan_for(lane, call, inputs)
        if call.target is not None:
            check_in_place(call, plan.outputs)
        load, lane.queue.unbilled = load + lane.queue.unbilled, 0
        op_id = pipeline.last_id = pipeline.last_id + (len(plan.outputs) or 1)
        outputs = _outputs(lane, op_id, plan.outputs)
        instruction = plan.pack(plan.slot, op_id, *words)
        if lane.queue.kept:
            _note_uses(inputs, op_id)
        order = None if control is None else control(op_id)
        # No call from here to the end of the block. Python runs signal handlers only at calls and loops, so Ctrl-C
        # finds the op wholly issued or not at all.
        if source is not None and order is not None:
            source.session.controls += (order,)
        lane.log += (op_id, plan, frame.f_code, frame.f_lasti)
        lane.code += instruction
        if load:
            lane.loads += ((op_id, [load]),)
            pipeline.load += load
        if call.writes:
            lane.writes += ((op_id, call.writes),)
        if call.target is not None:
            call.target._h = outputs[0]
    if lane.link.idle:
        lane.link.ring()
    if source is not None and source.link.idle:
        source.link.ring()
    return outputs


def copy_window(*links: Link, most: int = _MAX_COPY_BYTES) -> int:
    """The bytes that may be in flight to or from these workers, where they wait and must not fill the memory."""
    return max(1, min([most, *[link.welcome.memory_limit // 4 for link in links]]))


def _load(nbytes: int | None, window: int) -> int:
    """A tensor's share of the bound on bytes in flight. One of unknown size takes it all."""
    return MAX_BYTES_IN_FLIGHT if nbytes is None else min(nbytes, window) * MAX_BYTES_IN_FLIGHT // window


def _receive(spec: TensorSpec) -> Call:
    return Call(RECEIVE, (), {"shape": spec.shape, "dtype": spec.dtype})


def _transfer(handle: RemoteHandle, lane: Lane) -> RemoteHandle:
    source, spec = handle.lane.queue, handle.spec
    check_visible(source.device, lane.device)

    def send(op_id: int) -> pb.Control:
        return pb.Control(send=pb.Send(queue=source.id, tensor=handle.id, to=lane.queue.endpoint, op_id=op_id))

    load = _load(spec.nbytes, copy_window(source.link, lane.link))
    return _append(lane, _receive(spec), (), load, source, send)[0]


def _upload(handle: LocalHandle, lane: Lane) -> RemoteHandle:
    nbytes = handle.array.nbytes
    if nbytes <= protocol.MAX_INLINE_UPLOAD_BYTES:
        return _append(lane, Call(TO_DEVICE, (handle,), {}), (handle,), nbytes)[0]
    queue, link = lane.queue, lane.link
    ticket = link.bulk.next_ticket()

    def adopt(op_id: int) -> pb.Control:
        return pb.Control(adopt=pb.Adopt(ticket=ticket, queue=queue.id, op_id=op_id))

    load = _load(nbytes, copy_window(link, most=MAX_BYTES_IN_FLIGHT))
    lane.pipeline.admit(load)
    began = time.perf_counter()
    try:
        link.bulk.upload(queue.session.id, ticket, handle.array, lane.pipeline.cluster.deadline(None))
        (copy,) = _append(lane, _receive(handle.spec), (), load, queue, adopt)
    except BaseException:
        queue.session.controls.append(adopt(0))  # does nothing if the ticket was adopted after all
        raise
    for observer in link.cluster.transfer_observers:
        observer("upload", copy, began)
    return copy


def _usable_in(handle: RemoteHandle, lane: Lane) -> bool:
    """Whether a handle is a good tensor of this lane's queue. One from before a cleared error joins the new lane."""
    if handle.lane is not lane and handle.lane.queue is lane.queue and handle.id <= handle.lane.good:
        if handle.lane.epoch > lane.epoch:
            raise _Retry
        handle.lane = lane
    return handle.lane is lane


def _nearest(handle: Handle, lane: Lane) -> Handle:
    """The handle, or a good copy of it on the lane's worker."""
    copies = {place: kept.get() for place, kept in (handle.copies or {}).items() if isinstance(kept, Kept)}
    own = copies.get(lane.queue)
    if own is not None and _usable_in(own, lane):
        return own
    for copy in copies.values():
        if copy is not None and copy.lane.link is lane.link and copy.lane.state_of(copy.id) == "ready":
            return copy
    return handle


def _copy(handle: Handle, lane: Lane, *, keep: bool) -> RemoteHandle:
    source = _nearest(handle, lane)
    if keep:
        lane.queue.session.keeps = True
    if isinstance(source, LocalHandle):
        copy = _upload(source, lane)
    else:
        assert isinstance(source, RemoteHandle)
        if source.lane is lane:
            return source
        copy = _transfer(source, lane)
    if keep and not handle.shared:
        handle.copies = {**(handle.copies or {}), lane.queue: Kept(copy)}
    return copy


def _bring(call: Call, lane: Lane, scope: Scope) -> tuple[list[Handle], int]:
    """The op's inputs as tensors of the lane or values to send inline, and the op's load."""
    inputs = list(call.inputs)
    strangers = []
    for position, handle in enumerate(inputs):
        if handle.lane is not lane:
            if isinstance(handle, RemoteHandle):
                handle.check()
                if _usable_in(handle, lane):
                    continue
            if not handle.literal and handle.device is not lane.device:
                check_copy(call, handle, lane.device, scope, lane.device.cluster)
            strangers.append(position)
    load = pinned = 0
    explicit = call.op is TO_DEVICE
    for position in strangers:
        handle = inputs[position]
        nbytes = handle.spec.nbytes or 0
        once = explicit or handle.literal or handle.shared or nbytes <= _ALWAYS_INLINE
        if handle.lane is None and once and load + nbytes <= protocol.MAX_INLINE_UPLOAD_BYTES:
            load += nbytes
        else:
            copy = inputs[position] = _copy(handle, lane, keep=not explicit)
            if copy.id in lane.queue.kept and is_spare(copy, lane):
                pinned += nbytes  # the worker cannot have this memory back until the op has run, as for a new copy
    size = load + protocol.WORD * len(inputs)
    return inputs, (size if size > _LIGHT else 0) + (pinned and _load(pinned, copy_window(lane.link)))


def _issue(call: Call, device: RemoteDevice, pipeline: Pipeline, scope: Scope) -> tuple[Handle, ...]:
    while True:
        lane = pipeline.lane_for(device)
        try:
            inputs, load = _bring(call, lane, scope)
            outputs = _append(lane, call, inputs, load)
        except _Retry:
            continue
        permitted = lane.scope is scope.token and lane.thread is THREAD.token
        if not permitted and pipeline.asynchronous and (scope.device is None or scope.device is device):
            with pipeline.lock:
                if pipeline.accepts(lane) and not scope.interceptors:
                    lane.scope, lane.thread = scope.token, THREAD.token
        return outputs


def run_remotely(call: Call, device: RemoteDevice, scope: Scope) -> tuple[Handle, ...]:
    pipeline = pipeline_for(device.cluster, scope)
    if pipeline.asynchronous:
        return _issue(call, device, pipeline, scope)
    device.cluster.check_open()
    with pipeline.turn:
        outputs = _issue(call, device, pipeline, scope)
        try:
            pipeline.finish()
        except (DeadlineExceededError, UnavailableError):
            raise  # the op may yet run, or may have run
        except FarsideError:
            if call.target is not None:
                call.target._h = call.inputs[0]
            raise
        return outputs


def _issue_together(
    parts: Sequence[tuple[Call, RemoteDevice]], pipeline: Pipeline, scope: Scope, linked: bool
) -> list[Any]:
    lanes = [pipeline.lane_for(device) for _, device in parts]
    prepared = [(call, lane, *_bring(call, lane, scope)) for (call, _), lane in zip(parts, lanes, strict=True)]
    total = sum(load for *_, load in prepared)
    if linked:
        total += max(_load(call.traffic, copy_window(lane.link)) for call, lane, *_ in prepared)
    total = min(total, MAX_BYTES_IN_FLIGHT)
    pipeline.admit(total)
    peers, frame = [lane.queue for lane in lanes] if linked else [], user_frame()
    peers_key = b"".join([peer.key for peer in peers])

    def append_all(total: int) -> list[Any]:
        if not all(map(pipeline.accepts, lanes)):
            raise _Retry
        plans = [plan_for(lane, call, inputs, peers, peers_key) for call, lane, inputs, _ in prepared]
        for (call, _), plan in zip(parts, plans, strict=True):
            if call.target is not None:
                check_in_place(call, plan.outputs)
        for lane in lanes:
            total, lane.queue.unbilled = total + lane.queue.unbilled, 0
        op_id = pipeline.last_id = pipeline.last_id + max(1, *[len(plan.outputs) for plan in plans])
        outputs = [_outputs(lane, op_id, plan.outputs) for lane, plan in zip(lanes, plans, strict=True)]
        steps: list[tuple[Callable[[Any], None], Any]] = []
        shares = [total] + [0] * (len(lanes) - 1)
        for (call, lane, inputs, _), plan in zip(prepared, plans, strict=True):
            if lane.queue.kept:
                _note_uses(inputs, op_id)
            steps.append((lane.log.extend, (op_id, plan, frame.f_code, frame.f_lasti)))
            steps.append((lane.append, plan.pack(plan.slot, op_id, *_words(inputs))))
            if call.writes:
                steps.append((lane.writes.append, (op_id, call.writes)))
            if total:
                steps.append((lane.loads.append, (op_id, shares)))
        everything = map(invoke, *zip(*steps, strict=True))
        pipeline.load += total
        deque(everything, 0)  # one C call, which no signal handler can split
        return outputs

    with pipeline.lock:  # its loops are in a function; see `waiting`
        outputs = append_all(total)
    for lane in lanes:
        if lane.link.idle:
            lane.link.ring()
    return outputs


def run_together(
    parts: Sequence[tuple[Call, RemoteDevice]], scope: Scope, *, linked: bool = True
) -> list[tuple[Handle, ...]]:
    """Issue one op on each of several distinct devices of one context, all or none, under one op id.

    If `linked`, the kernels reach each other through `Environment.send` and `receive`, where peer n is the device of
    `parts[n]`. If one fails or is lost, the others stop waiting for it and count as discarded. No interceptor sees
    these calls, and no target is bound.
    """
    cluster = parts[0][1].cluster
    cluster.check_open()
    devices = [device for _, device in parts]
    for filtered in (device for device in devices if linked and device.link.welcome.device_filters):
        for other in devices:
            check_visible(filtered, other)
    pipeline = pipeline_for(cluster, scope)
    with pipeline.turn if not pipeline.asynchronous else contextlib.nullcontext():
        while True:
            try:
                outputs = _issue_together(parts, pipeline, scope, linked)
            except _Retry:
                continue
            if not pipeline.asynchronous:
                pipeline.finish()
            return outputs
