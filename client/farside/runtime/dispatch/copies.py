"""Bringing an op's inputs to its queue.

An op's inputs are always tensors of its own queue. Anything else is copied there first, by a send and a receive, which
between queues of one worker pass only a reference. So each tensor is used and released in one queue, in order.
"""

from __future__ import annotations

import contextlib
import time

from farside.core.errors import FarsideError, ResourceExhaustedError
from farside.core.tensor_spec import TensorSpec
from farside.core.waiting import Deadline
from farside.core.wire import protocol
from farside.ops.state import RECEIVE, TO_DEVICE
from farside.runtime.call import Call
from farside.runtime.context.state import context_of
from farside.runtime.dispatch.instructions import Retry, append
from farside.runtime.dispatch.placement import check_copy, check_visible
from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.executor_state import MAX_BYTES_IN_FLIGHT, ExecutorState
from farside.runtime.execution.holdings import largest
from farside.runtime.execution.kept import Kept, is_spare
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.handles import Handle, LocalHandle
from farside.runtime.scopes import Scope
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb

# A client-side tensor up to this size is sent with each use, which costs less than keeping a copy of it.
_ALWAYS_INLINE = 64
# Smaller instructions are held in check by the bound on ops alone.
_LIGHT = 256
# Copies between workers take no memory on the client, so this much of them may be in flight.
_MAX_COPY_BYTES = 1024 * protocol.MIB


def copy_window(*workers: RemoteWorker, most: int = _MAX_COPY_BYTES) -> int:
    """The bytes that may be in flight to or from these workers, where they wait and must not fill the memory."""
    return max(1, min([most, *[worker.welcome.memory_limit // 4 for worker in workers]]))


def share_of_load(nbytes: int | None, window: int) -> int:
    """A tensor's share of the bound on bytes in flight. One of unknown size takes it all."""
    return MAX_BYTES_IN_FLIGHT if nbytes is None else min(nbytes, window) * MAX_BYTES_IN_FLIGHT // window


def receiving(spec: TensorSpec) -> Call:
    return Call(RECEIVE, (), {"shape": spec.shape, "dtype": spec.dtype})


def _transfer(handle: RemoteHandle, executor: ExecutorState, epoch: Epoch) -> RemoteHandle:
    source, spec = handle.epoch.queue, handle.spec
    check_visible(source.device, epoch.device)

    def send(op_id: int) -> pb.Control:
        return pb.Control(send=pb.Send(queue=source.id, tensor=handle.id, to=epoch.queue.endpoint, op_id=op_id))

    load = share_of_load(spec.nbytes, copy_window(source.worker, epoch.worker))
    return append(executor, epoch, receiving(spec), (), load, source, send)[0]


def _upload(handle: LocalHandle, executor: ExecutorState, epoch: Epoch) -> RemoteHandle:
    nbytes = handle.array.nbytes
    if nbytes <= protocol.MAX_INLINE_UPLOAD_BYTES:
        return append(executor, epoch, Call(TO_DEVICE, (handle,), {}), (handle,), nbytes)[0]
    queue, worker = epoch.queue, epoch.worker
    epoch.device._check_able((), [handle.spec.dtype])  # the bytes leave before the op is checked
    upload = worker.next_upload()

    def adopt(op_id: int) -> pb.Control:
        return pb.Control(adopt=pb.Adopt(ticket=upload, queue=queue.id, op_id=op_id))

    load = share_of_load(nbytes, copy_window(worker, most=MAX_BYTES_IN_FLIGHT))
    executor.admit(load)
    began, deadline = time.perf_counter(), executor.deadline(None)
    try:
        try:
            worker.upload(queue.session, upload, handle.array, deadline)
        except ResourceExhaustedError:
            if nbytes > worker.welcome.memory_limit:
                raise
            _catch_up(epoch, deadline)
            worker.upload(queue.session, upload, handle.array, deadline)
        (copy,) = append(executor, epoch, receiving(handle.spec), (), load, queue, adopt)
    except BaseException as error:
        queue.session.controls.append(adopt(0))  # does nothing if the upload was adopted after all
        if isinstance(error, ResourceExhaustedError):
            with contextlib.suppress(FarsideError):
                error.message += largest(context_of(epoch.device).holdings([worker], deadline)[0])
                error.args = (error.message,)
        raise
    for on_transfer in epoch.services.on_transfer:
        on_transfer("upload", copy, began)
    return copy


def _catch_up(epoch: Epoch, deadline: Deadline) -> None:
    """Let the worker reach the releases in a queue, which an upload overtakes."""
    last, until = epoch.last, time.monotonic() + protocol.ROOM_SECONDS
    epoch.worker.hurry()
    epoch.sequencer.signal.wait_until(lambda: epoch.done >= last or time.monotonic() > until, deadline, "memory")
    epoch.worker.query(pb.Query.STATUS, deadline)  # whose answer follows the releases after the last op


def _usable_in(handle: RemoteHandle, epoch: Epoch) -> bool:
    """Whether a handle is a good tensor of this epoch's queue. One from before a cleared error joins the new epoch."""
    if handle.epoch is not epoch and handle.epoch.queue is epoch.queue and handle.id <= handle.epoch.good:
        if handle.epoch.number > epoch.number:
            raise Retry
        handle.epoch = epoch
    return handle.epoch is epoch


def _nearest(handle: Handle, epoch: Epoch) -> Handle:
    """The handle, or a good copy of it on the epoch's worker."""
    kept = (handle.copies or {}).get(epoch.queue)
    own: RemoteHandle | None = None if kept is None else kept.get()
    if own is not None and _usable_in(own, epoch):
        return own
    return copy_on(handle, epoch.worker) or handle


def copy_on(handle: Handle, worker: RemoteWorker) -> RemoteHandle | None:
    """A kept copy that is ready on a worker."""
    for kept in list((handle.copies or {}).values()):
        copy = kept.get() if isinstance(kept, Kept) else None
        if copy is not None and copy.epoch.worker is worker and copy.epoch.state_of(copy.id) == "ready":
            return copy
    return None


def keep_copy(handle: Handle, copy: RemoteHandle) -> None:
    """Keep a copy for the value's next use, until that dies or the worker needs the memory."""
    copy.epoch.queue.session.keeps = True
    kept = Kept(copy)  # first, so that no other thread runs within the next line
    handle.copies = {**(handle.copies or {}), copy.epoch.queue: kept}


def _copy(handle: Handle, executor: ExecutorState, epoch: Epoch, *, keep: bool) -> RemoteHandle:
    source = _nearest(handle, epoch)
    if keep:
        epoch.queue.session.keeps = True
    if isinstance(source, LocalHandle):
        copy = _upload(source, executor, epoch)
    else:
        assert isinstance(source, RemoteHandle)
        if source.epoch is epoch:
            return source
        copy = _transfer(source, executor, epoch)
    if keep and not handle.shared:
        keep_copy(handle, copy)
    return copy


def bring(call: Call, executor: ExecutorState, epoch: Epoch, scope: Scope) -> tuple[list[Handle], int]:
    """The op's inputs as tensors of the epoch or values to send inline, and the op's load."""
    inputs = list(call.inputs)
    strangers = []
    for position, handle in enumerate(inputs):
        if handle.epoch is not epoch:
            if isinstance(handle, RemoteHandle):
                handle.check()
                if _usable_in(handle, epoch):
                    continue
            if not handle.literal and handle.device is not epoch.device:
                check_copy(call, handle, epoch.device, scope, epoch.device.context)
            strangers.append(position)
    load = pinned = 0
    explicit = call.op is TO_DEVICE
    for position in strangers:
        handle = inputs[position]
        nbytes = handle.spec.nbytes or 0
        once = explicit or (handle.literal and not handle.lasting) or handle.shared or nbytes <= _ALWAYS_INLINE
        if handle.epoch is None and once and load + nbytes <= protocol.MAX_INLINE_UPLOAD_BYTES:
            load += nbytes
        else:
            copy = inputs[position] = _copy(handle, executor, epoch, keep=not explicit)
            if copy.id in epoch.queue.kept and is_spare(copy, epoch):
                pinned += nbytes  # the worker cannot have this memory back until the op has run, as for a new copy
    size = load + protocol.WORD * len(inputs)
    return inputs, (size if size > _LIGHT else 0) + (pinned and share_of_load(pinned, copy_window(epoch.worker)))
