"""Values that come to a queue from outside its context's ops: leftovers, published tensors, and other contexts'."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from farside.core.tensor_spec import TensorSpec
from farside.core.wire.protocol import pack_word
from farside.runtime.context.executor import Executor, executor_for
from farside.runtime.context.state import context_of
from farside.runtime.dispatch.copies import receiving
from farside.runtime.dispatch.instructions import Retry, append
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.execution.queue import Queue
from farside.runtime.execution.remote_handle import RemoteHandle
from farside.runtime.scopes import SCOPE
from farside.runtime.workers.device import RemoteDevice
from farside_protos import worker_pb2 as pb


def _receive(
    executor: ExecutorState,
    device: RemoteDevice,
    spec: TensorSpec,
    source: Queue | None,
    order: Callable[[Queue, int], pb.Control],
) -> RemoteHandle:
    """`order` makes the control that has the source's worker deliver to a queue and an op."""
    while True:
        epoch = executor.epoch_for(device)
        with contextlib.suppress(Retry):
            queue = epoch.queue
            return append(executor, epoch, receiving(spec), (), 0, source or queue, lambda n: order(queue, n))[0]  # noqa: B023


def adopt(device: RemoteDevice, spec: TensorSpec, ticket: int) -> RemoteHandle:
    """The value that a worker has left as a finished upload."""

    def order(queue: Queue, op_id: int) -> pb.Control:
        return pb.Control(adopt=pb.Adopt(ticket=ticket, queue=queue.id, op_id=op_id))

    return _receive(executor_for(context_of(device), SCOPE.get()), device, spec, None, order)


def hand_over(
    handle: RemoteHandle, device: RemoteDevice, *, leftover: TensorSpec | None = None, aside: bool = True
) -> RemoteHandle:
    """A settled value on a device of any context, once it is there. If `aside`, it waits behind none of the ops."""
    source, context = handle.epoch.queue, context_of(device)
    stranger = context_of(source.device).dialer.metadata != context.dialer.metadata
    if stranger:
        for worker in (source.worker, device.worker):
            worker.require_keeping("exchange tensors with a cluster that has another token")

    def order(queue: Queue, op_id: int) -> pb.Control:
        send = pb.Send(queue=source.id, tensor=handle.id, to=queue.endpoint, op_id=op_id, leftover=bool(leftover))
        send.to.guest_key = queue.worker.welcome.guest_key if stranger else b""
        return pb.Control(send=send)

    def is_over() -> bool:
        source.check_reachable()  # Another context tells this one nothing of the workers that it loses.
        return copy.epoch.state_of(copy.id) != "pending"

    own = Executor._of(context, True) if aside else None
    executor = (own and own._state) or executor_for(context, SCOPE.get())
    try:
        copy = _receive(executor, device, leftover or handle.spec, source, order)
        source.worker.hurry()
        executor.wait_until(is_over, executor.deadline(None), "a tensor")
        copy.check()
    except BaseException:
        if aside:
            executor.cancel()
        raise
    return copy


def drop_leftover(handle: RemoteHandle) -> None:
    """Free it now, although a traceback may keep the handle. A second release does no harm."""
    handle.epoch.append(pack_word(-handle.id))
