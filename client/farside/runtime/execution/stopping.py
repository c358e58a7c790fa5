"""Cancelling so that all the shards of a tensor stop after the same write, and it can be restored."""

from __future__ import annotations

import contextlib
from collections import defaultdict

from farside.core.errors import DeadlineExceededError, UnavailableError
from farside.core.waiting import Deadline
from farside.core.wire.protocol import pack_word
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.workers.worker import RemoteWorker, ask_all
from farside_protos import worker_pb2 as pb


def cancel_evenly(executor: ExecutorState, deadline: Deadline) -> None:
    """It waits until the deadline at most, for the workers to have the order."""
    finish = 0
    try:
        with contextlib.suppress(DeadlineExceededError, UnavailableError):
            finish = _last_write_begun(executor, deadline)
    finally:
        workers = executor.cancel(finish)
    for worker in workers:
        with contextlib.suppress(DeadlineExceededError, UnavailableError):
            worker.query(pb.Query.PING, deadline)


def _last_write_begun(executor: ExecutorState, deadline: Deadline) -> int:
    """Of the writes on several devices that have not settled on all, or 0. If there are any, this pauses the queues."""
    epochs = list(executor.epochs.values())
    busy = [epoch for epoch in epochs if epoch.busy]
    settled = min([epoch.done for epoch in busy], default=executor.sequencer.last_id)
    writes = [op_id for op_id in list(executor.sequencer.joint_writes) if op_id > settled]
    if not writes or not all(epoch.queue.inherits for epoch in busy):
        return 0
    queues: dict[RemoteWorker, bytes] = defaultdict(bytes)
    for epoch in busy:
        queues[epoch.worker] += pack_word(epoch.queue.id)
    replies = ask_all(list(queues), pb.Query.PAUSE, deadline, list(queues.values()))
    fronts = {worker: int.from_bytes(x.payload, "little") for worker, x in zip(queues, replies, strict=True)}
    following = [found[0] for epoch in busy if (found := epoch.first_after(fronts[epoch.worker]))]
    front = max([*fronts.values(), *following, *[epoch.done for epoch in epochs]])
    return max([op_id for op_id in writes if op_id <= front], default=0)
