"""The state behind an `Executor`: its queues' epochs, its bound on work in flight, and its error state.

When the client learns that op n failed, it tells every queue to discard what follows n. Earlier ops still run, and if
one of them fails it becomes the root error.

The sequencer's lock guards all of this, and is never held with another executor's. A connection's thread takes it to
report progress; the user's threads take it to issue. Orders for the workers are only queued here, so there is no I/O.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from farside.core.call_site import current_site
from farside.core.errors import CancelledError, ResourceExhaustedError, UnavailableError
from farside.core.waiting import Deadline
from farside.core.wire import protocol
from farside.core.wire.codec import encode_failure
from farside.runtime.execution.epoch import Epoch, Phase
from farside.runtime.execution.errors import Cause, ErrorReport, ErrorState, IssuedOp
from farside.runtime.execution.kept import give_up
from farside.runtime.execution.queue import Queue
from farside.runtime.execution.sequencer import Sequencer
from farside.runtime.execution.services import Services
from farside.runtime.execution.wait_bar import WaitBar
from farside.runtime.workers.device import RemoteDevice
from farside.runtime.workers.session import QueueEnd
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb

# Enough to keep a worker busy at full speed across a round trip of 40 ms, and a few MiB on the client.
MAX_OPS_IN_FLIGHT = 65536
MAX_BYTES_IN_FLIGHT = 64 * protocol.MIB
# Small loads have a little more room, so that a large one which waits for a busy worker does not hold up the others.
_SMALL_LOAD = 64 << 10


class ExecutorState:
    def __init__(self, index: int, services: Services) -> None:
        self.index = index
        self.sequencer = Sequencer()
        self.turn = threading.RLock()  # held for the whole of a synchronous op, so that its error goes to its caller
        self.asynchronous = True
        self.is_default = False  # of a thread
        self.lost_writes = False  # in the last error that was cleared
        self.epochs: dict[RemoteDevice, Epoch] = {}  # the present ones; replaced, not changed, when it gains a key
        self.errors: ErrorState | None = None
        self.services = services
        self._lock = self.sequencer.lock
        self._owner: weakref.ref[object] | None = None
        self._stopped: list[Epoch] = []  # in the present error state
        self._cleared = 0  # a failure up to this id is history, should another executor bring it back

    def deadline(self, timeout: float | None) -> Deadline:
        return self.services.lifetime.deadline(timeout)

    # ---- Issuing ----

    def check_healthy(self) -> None:
        errors = self.errors
        if errors is not None:
            if not self.asynchronous:  # left by an op whose wait was interrupted
                self.finish()
                return
            error = errors.error()
            call = "farside.clear_error()" if self.is_default else "its clear_error()"
            error.add_note(f"This executor runs nothing until {call} is called.")
            raise error

    def epoch_for(self, device: RemoteDevice) -> Epoch:
        """The epoch that takes new ops for a device. Raises if none may be issued."""
        epoch = self.epochs.get(device)
        if epoch is not None and self.accepts(epoch):
            return epoch
        self.services.lifetime.check_open()
        self.check_healthy()
        with self._lock:
            if reason := device.worker.status.reason:
                raise UnavailableError(reason, device=device.name, call_site=current_site())
            epoch = self.epochs.get(device)
            return self._open_queue(device) if epoch is None or epoch.queue.session.lost is not None else epoch

    def _open_queue(self, device: RemoteDevice) -> Epoch:
        if device not in device.context.devices:
            raise UnavailableError(device.worker.describe("was restarted without this device"), device=device.name)
        if len(device.worker.session.queues) >= protocol.MAX_QUEUES:
            raise ResourceExhaustedError(
                f"a client may have {protocol.MAX_QUEUES} queues on a worker, one for each device and each "
                "executor in use at a time; let threads share an Executor"
            )
        queue = Queue(self.index, device, self.services.lifetime)
        epoch = Epoch(queue, self.sequencer, self.services)
        queue.session.attach(
            QueueEnd(
                queue.id,
                queue.code,
                issued=lambda: queue.forgotten + self.epochs[device].in_flight,
                on_progress=functools.partial(self._on_progress, queue),
                give_up=lambda: give_up(self.epochs[device]) if queue.kept else iter(()),
            )
        )
        self.epochs = {**self.epochs, device: epoch}  # last, or an interrupt would leave a queue that nothing sends
        return epoch

    def accepts(self, epoch: Epoch) -> bool:
        return (
            self.errors is None
            and epoch.worker.status.reason is None
            and epoch.queue.session.lost is None
            and self.epochs.get(epoch.device) is epoch
        )

    def admit(self, load: int) -> None:
        """Block until there is room for one more op with this many bytes, or there is an error to raise."""
        sequencer = self.sequencer
        most = MAX_BYTES_IN_FLIGHT + (MAX_BYTES_IN_FLIGHT // 16 if load <= _SMALL_LOAD else 0)
        if sequencer.last_id + 1 < sequencer.admitted and sequencer.load + load <= most:
            return

        def room() -> int:
            if sequencer.load and sequencer.load + load > most:
                return 0
            return MAX_OPS_IN_FLIGHT - sum(epoch.in_flight for epoch in self.epochs.values())

        if room() <= 0:
            self.wait_until(lambda: self.errors or room() > 0, self.deadline(None), "room to issue")
        with self._lock:
            if self.errors is None:
                sequencer.admitted = sequencer.last_id + 1 + room()

    def close_fast_paths(self) -> None:
        with self._lock:
            for epoch in self.epochs.values():
                epoch.close_fast_path()

    # ---- News from the workers ----

    def _on_progress(self, queue: Queue, progress: pb.Progress) -> None:
        if progress.census:
            progress.failure.message += self.services.blame(queue.worker, progress.census)
        with self._lock:
            epoch = self.epochs.get(queue.device)
            if epoch is None or epoch.queue is not queue or not epoch.hears(progress.epoch):
                return
            if progress.halted and epoch.may_run:
                self._on_halted(epoch, progress)
            self.sequencer.load -= epoch.advance(max(progress.done, progress.failed))
        self.sequencer.signal.notify()

    def _on_halted(self, epoch: Epoch, progress: pb.Progress) -> None:
        failure, failed, cause = progress.failure, progress.failed, None
        if failed:
            cause = self.services.causes.of(failure)
            own = failure.executor == self.index and self._cleared < failure.op_id <= failed
            position = failure.op_id if own else failed
            if self.errors is not None and epoch.is_step(failed):  # it may have failed on another device too
                cause = next((known for at, known in self.errors.causes if at == position), cause)
            self._fail(position, cause)
            if own and failure.device != epoch.device.name:
                failed = 0  # it only passed on the failure of an earlier op, which discards it
        assert self.errors is not None
        self._stopped.append(epoch)
        epoch.on_halted(self.errors, progress.good, failed, cause)

    def on_worker_lost(self, worker: RemoteWorker, reason: str) -> None:
        """Fail what was pending on a worker, and tell the other workers to expect nothing more from it."""
        with self._lock:
            # The others know a worker by its task's name, which one that was only dialled or has been replaced shares
            # with a member. Under the lock, no op for that member can be issued between this test and the notices.
            if worker not in self.services.roster.workers:
                return
            pending = []
            for epoch in self.epochs.values():
                if epoch.worker is worker:
                    epoch.close_fast_path()
                    if first := epoch.first_after(epoch.done):
                        pending.append((first, epoch))
                elif epoch.busy:
                    notice = pb.PeerLost(queue=epoch.queue.id, task=worker.task, through=epoch.last, reason=reason)
                    epoch.queue.session.controls.append(pb.Control(peer_lost=notice))
                    epoch.worker.hurry()
            cause = None
            for (op_id, op), epoch in sorted(pending, key=lambda pair: pair[0][0]):
                if epoch.may_run:
                    if cause is None:
                        error = UnavailableError(reason, op=op.op)
                        failure = encode_failure(error, device=op.device, executor=self.index, op_id=op_id)
                        cause = self.services.causes.of(failure)
                        self._fail(op_id, cause)
                    self._halt(epoch, 0, cause)  # should the worker come back, it must not run these late
                    self._stopped.append(epoch)
                assert self.errors is not None
                epoch.on_worker_lost(self.errors, cause)
                self.sequencer.load -= epoch.advance(epoch.last)
        self.sequencer.signal.notify()

    def _fail(self, position: int, cause: Cause, *, halt: bool = True) -> None:
        self.sequencer.admitted = 0
        errors = self.errors or ErrorState()
        earliest = errors.add(position, cause)
        self.errors = errors
        if earliest and halt:
            self._halt_all(position, cause)

    def _halt_all(self, after: int, cause: Cause, *, finish: bool = False) -> None:
        for epoch in self.epochs.values():
            if epoch.busy:
                self._halt(epoch, after, cause, finish=finish)

    def _halt(self, epoch: Epoch, after: int, cause: Cause, *, finish: bool = False) -> None:
        epoch.on_halt_ordered()
        halt = pb.Halt(queue=epoch.queue.id, epoch=epoch.number, after=after, cause=cause.failure, finish=finish)
        epoch.queue.session.halt(halt)
        epoch.worker.hurry()

    # ---- Waiting, clearing and cancelling ----

    @property
    def busy(self) -> bool:
        return any(epoch.busy for epoch in self.epochs.values())

    def wait_until(self, ready: Callable[[], object], deadline: Deadline, what: str) -> None:
        bar = WaitBar(self.epochs.values())
        self.services.roster.flush()
        try:
            self.sequencer.signal.wait_until(ready, deadline, what, bar.show)
        finally:
            bar.erase()

    def settle(self, deadline: Deadline) -> None:
        """Wait for the ops issued so far. If there is an error, wait until no other can follow it."""
        goals = [(epoch, epoch.last) for epoch in self.epochs.values() if epoch.busy]

        def settled() -> bool:
            while goals and goals[-1][0].done >= goals[-1][1]:
                goals.pop()
            return not goals and (self.errors is None or not self.busy)

        if not settled():
            self.wait_until(settled, deadline, "issued ops")
        self.services.lifetime.check_open()

    def wait(self, deadline: Deadline) -> None:
        if not self.asynchronous:
            return self.finish(deadline)
        while True:
            self.settle(deadline)
            with self._lock:
                if self.errors is None:
                    return
                if not self.busy:
                    raise self.errors.error()

    def clear(self, deadline: Deadline) -> ErrorReport | None:
        while True:
            self.settle(deadline)
            if self.errors is None:
                return None
            # A synchronous op that is under way on another thread must be left its own error.
            with self._lock if self.asynchronous else self.turn, self._lock:
                if self.errors is None:
                    return None
                if not self.busy:
                    return self._resume(self.errors)

    def _resume(self, errors: ErrorState) -> ErrorReport:
        # An interrupt leaves the error state standing, and the next call takes up where this one stopped.
        report = errors.report(*_damage(self._stopped))
        self._cleared = self.sequencer.last_id
        self.lost_writes = any(epoch.lost_writes for epoch in self._stopped)
        for device, epoch in self.epochs.items():
            if epoch.phase is not Phase.RUNNING:
                epoch.close_fast_path()
                epoch.code += protocol.pack_pair(protocol.RESUME, epoch.number + 1)
                self.epochs[device] = epoch.successor()
        stopped, self._stopped, self.errors = self._stopped, [], None
        for epoch in stopped:
            epoch.forget(len(epoch.log))
            epoch.writes.clear()
        return report

    def finish(self, deadline: Deadline | None = None) -> None:
        """The end of a synchronous op: wait for it, and raise its failure without leaving an error state."""
        report = self.clear(deadline or self.deadline(None))
        if report is not None:
            try:
                raise report.error
            finally:
                del report  # or the traceback, and the tensors in its frames, would be left in a cycle

    def cancel(self, finish: int = 0) -> list[RemoteWorker]:
        """Discard what has not started, but for ops up to `finish`. Gives the workers that are sent the order."""
        with self._lock:
            self.sequencer.last_id += 1
            failure = encode_failure(CancelledError("the executor was cancelled"), executor=self.index)
            failure.op_id = self.sequencer.last_id
            cause = self.services.causes.of(failure, current_site())
            cause.seen = True
            self._fail(failure.op_id, cause, halt=False)
            self._halt_all(finish, cause, finish=bool(finish))
            workers = self._busy_workers()
        self.sequencer.signal.notify()
        return workers

    def _busy_workers(self) -> list[RemoteWorker]:
        return list({epoch.worker for epoch in self.epochs.values() if epoch.busy})

    def unseen(self) -> ErrorState | None:
        errors = self.errors
        return errors if errors is not None and errors.unseen() else None

    # ---- After its `Executor` has gone ----

    @property
    def _ownerless(self) -> bool:
        return self._owner is None or self._owner() is None

    @property
    def standing_errors(self) -> ErrorState | None:
        """Its error state, unless that has been seen and nothing is left that could clear it."""
        return self.unseen() if self._ownerless else self.errors

    def reclaim(self) -> None:
        """Once the work is done, free the signatures, which may hold whole programs."""
        if self._ownerless and any(epoch.queue.definitions for epoch in self.epochs.values()):
            with self._lock:
                for epoch in self.epochs.values():
                    if not epoch.busy:
                        epoch.close_fast_path()
                        epoch.queue.forget()

    def adopt(self, owner: object, asynchronous: bool) -> bool:
        """Serve a new `Executor` if this is idle, so that short-lived threads do not pile up queues."""
        if not self._ownerless:
            return False
        with self._lock:
            if not self._ownerless or self.busy or self.unseen():
                return False
            if self.errors is not None:
                self._resume(self.errors)
            self.close_fast_paths()
            self._owner, self.asynchronous, self.is_default = weakref.ref(owner), asynchronous, False
            return True


def _damage(stopped: list[Epoch]) -> tuple[dict[str, int], list[Any], list[IssuedOp]]:
    """The ops discarded on each device, the variables that missed an update, and the ops of unknown fate."""
    discarded: dict[str, int] = {}
    missed: dict[int, Any] = {}
    unknown: list[IssuedOp] = []
    for epoch in stopped:
        if epoch.phase is Phase.LOST:
            unknown += epoch.ops_after(epoch.good)
        elif count := epoch.count_after(max(epoch.good, epoch.failed)):
            discarded[epoch.device.name] = discarded.get(epoch.device.name, 0) + count
        for op_id, variables in epoch.writes:
            if op_id > epoch.good:
                alive = [x() if isinstance(x, weakref.ref) else x for x in variables]  # torch's are held weakly
                missed.update((id(variable), variable) for variable in alive if variable is not None)
    return discarded, list(missed.values()), unknown
