"""The state behind an executor: its lanes, its bound on work in flight, and its error state.

Op ids rise in issue order across the whole executor. When the client learns that op n failed, it tells every queue to
discard what follows n. Earlier ops still run, and if one of them fails it becomes the root error.

One lock guards the pipeline and its lanes. Nothing blocks while holding it, and it is never held with another
pipeline's. The link's thread takes it to report progress; the user's threads take it to issue.
"""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from farside.core.call_site import current_site
from farside.core.errors import CancelledError, ResourceExhaustedError, UnavailableError
from farside.core.waiting import Deadline, Signal
from farside.core.wire import protocol
from farside.core.wire.codec import encode_failure
from farside.runtime.devices import RemoteDevice
from farside.runtime.incident import Cause, ErrorReport, Incident
from farside.runtime.lane import Lane
from farside.runtime.queue import Queue
from farside_protos import worker_pb2 as pb

if TYPE_CHECKING:
    from farside.runtime.cluster import Cluster
    from farside.runtime.link import Link

# Enough to keep a worker busy at full speed across a round trip of 40 ms, and a few MiB on the client.
MAX_OPS_IN_FLIGHT = 65536
MAX_BYTES_IN_FLIGHT = 64 * protocol.MIB
# Small loads have a little more room, so that a large one which waits for a busy worker does not hold up the others.
_SMALL_LOAD = 64 << 10


class Pipeline:
    def __init__(self, cluster: Cluster, index: int) -> None:
        self.cluster = cluster
        self.index = index
        self.lock = threading.RLock()
        self.turn = threading.RLock()  # held for the whole of a synchronous op, so that its error goes to its caller
        self.signal = Signal()
        self.owner: weakref.ref[object] | None = None
        self.asynchronous = True
        self.lanes: dict[RemoteDevice, Lane] = {}  # replaced, not changed, when it gains a key
        self.last_id = 0
        self.mark = 0  # ids below this are admitted already; 0 sends every op by the slow path
        self.load = 0
        self.incident: Incident | None = None
        self._cleared = 0  # a failure up to this id is history, should another executor bring it back

    # ---- Issuing ----

    def check_healthy(self) -> None:
        incident = self.incident
        if incident is not None:
            if not self.asynchronous:  # left by an op whose wait was interrupted
                self.finish()
                return
            error = incident.error()
            error.add_note("This executor runs nothing until farside.clear_error() is called.")
            raise error

    def lane_for(self, device: RemoteDevice) -> Lane:
        """The lane that takes new ops for a device. Raises if none may be issued."""
        lane = self.lanes.get(device)
        if lane is not None and self.accepts(lane):
            return lane
        self.cluster.check_open()
        self.check_healthy()
        with self.lock:
            link = device.link
            if refusal := link.down or link.draining:
                raise UnavailableError(refusal, device=device.name, call_site=current_site())
            lane = self.lanes.get(device)
            if lane is None or lane.queue.session.lost is not None:
                if device not in self.cluster.devices:
                    raise UnavailableError(link.describe("was restarted without this device"), device=device.name)
                if len(link.session.queues) >= protocol.MAX_QUEUES:
                    raise ResourceExhaustedError(
                        f"a client may have {protocol.MAX_QUEUES} queues on a worker, one for each device and each "
                        "executor in use at a time; let threads share an Executor"
                    )
                lane = Lane(self, Queue(self.index, device))
                lane.queue.session.attach(lane)  # first, or an interrupt would leave a lane that nothing sends for
                self.lanes = {**self.lanes, device: lane}
            return lane

    def accepts(self, lane: Lane) -> bool:
        link = lane.link
        return (
            self.incident is None
            and link.down is None
            and link.draining is None
            and lane.queue.session.lost is None
            and self.lanes.get(lane.device) is lane
        )

    def admit(self, load: int) -> None:
        """Block until there is room for one more op with this many bytes, or there is an error to raise."""
        most = MAX_BYTES_IN_FLIGHT + (MAX_BYTES_IN_FLIGHT // 16 if load <= _SMALL_LOAD else 0)
        if self.last_id + 1 < self.mark and self.load + load <= most:
            return

        def room() -> int:
            if self.load and self.load + load > most:
                return 0
            return MAX_OPS_IN_FLIGHT - sum(lane.in_flight for lane in self.lanes.values())

        if room() <= 0:
            self.cluster.flush()
            self.signal.wait_until(lambda: self.incident or room() > 0, self.cluster.deadline(None), "room to issue")
        with self.lock:
            if self.incident is None:
                self.mark = self.last_id + 1 + room()

    # ---- News from the workers ----

    def on_progress(self, queue: Queue, progress: pb.Progress) -> None:
        with self.lock:
            lane = self.lanes.get(queue.device)
            if lane is None or lane.queue is not queue or lane.epoch != progress.epoch or lane.cut_off:
                return
            if progress.halted and lane.good == protocol.NEVER:
                if progress.failed:
                    self._on_failure(lane, progress)
                self._halted(lane, progress.good)
            self.load -= lane.advance(max(progress.done, progress.failed))
        self.signal.notify()

    def _on_failure(self, lane: Lane, progress: pb.Progress) -> None:
        failure = progress.failure
        lane.cause = self.cluster.cause_of(failure)
        lane.failed = progress.failed
        if failure.executor == self.index and self._cleared < failure.op_id <= progress.failed:
            self._fail(failure.op_id, lane.cause)
            if failure.device != lane.device.name:
                lane.failed = 0  # it only passed on the failure of an earlier op, which discards it
        else:
            self._fail(progress.failed, lane.cause)
        if lane.failed and (user := lane.first_after(progress.failed - 1, counted=True)):
            lane.failed = user[0]  # when a receive fails, so does the op that it was for

    def _halted(self, lane: Lane, good: int) -> None:
        assert self.incident is not None
        lane.incident = self.incident
        self.incident.lanes.append(lane)
        lane.good = good

    def _fail(self, position: int, cause: Cause) -> None:
        self.mark = 0
        incident = self.incident or Incident()
        earliest = incident.add(position, cause)
        self.incident = incident
        if earliest:
            self._halt_all(position, cause)

    def _halt_all(self, after: int, cause: Cause) -> None:
        for lane in self.lanes.values():
            if lane.busy:
                self._halt(lane, after, cause)

    def _halt(self, lane: Lane, after: int, cause: Cause) -> None:
        lane.told_to_halt = True
        lane.queue.session.halt(pb.Halt(queue=lane.queue.id, epoch=lane.epoch, after=after, cause=cause.failure))
        lane.link.hurry()

    def on_link_down(self, link: Link, reason: str) -> None:
        """Fail what was pending on a worker, and tell the other workers to expect nothing more from it."""
        with self.lock:
            pending = []
            for lane in self.lanes.values():
                if lane.link is link:
                    lane.revoke()
                    if first := lane.first_after(lane.done):
                        pending.append((first, lane))
                elif lane.busy:
                    notice = pb.PeerLost(queue=lane.queue.id, task=link.task, through=lane.last, reason=reason)
                    lane.queue.session.controls.append(pb.Control(peer_lost=notice))
                    lane.link.hurry()
            cause = None
            for (op_id, op), lane in sorted(pending, key=lambda pair: pair[0][0]):
                if lane.good == protocol.NEVER:
                    if cause is None:
                        error = UnavailableError(reason, op=op.op)
                        failure = encode_failure(error, device=op.device, executor=self.index, op_id=op_id)
                        cause = self.cluster.cause_of(failure)
                        self._fail(op_id, cause)
                    lane.cause, lane.fate_unknown = cause, True
                    self._halt(lane, 0, cause)  # should the worker come back, it must not run these late
                    self._halted(lane, lane.done)
                lane.cut_off = True
                self.load -= lane.advance(lane.last)
        self.signal.notify()

    def revoke(self) -> None:
        with self.lock:
            for lane in self.lanes.values():
                lane.revoke()

    # ---- Waiting, clearing and cancelling ----

    @property
    def busy(self) -> bool:
        return any(lane.busy for lane in self.lanes.values())

    def settle(self, deadline: Deadline) -> None:
        """Wait for the ops issued so far. If there is an error, wait until no other can follow it."""
        goals = [(lane, lane.last) for lane in self.lanes.values() if lane.busy]

        def settled() -> bool:
            while goals and goals[-1][0].done >= goals[-1][1]:
                goals.pop()
            return not goals and (self.incident is None or not self.busy)

        if not settled():
            self.cluster.flush()
            self.signal.wait_until(settled, deadline, "issued ops")
        self.cluster.check_open()

    def wait(self, deadline: Deadline) -> None:
        if not self.asynchronous:
            return self.finish(deadline)
        while True:
            self.settle(deadline)
            with self.lock:
                if self.incident is None:
                    return
                if not self.busy:
                    raise self.incident.error()

    def clear(self, deadline: Deadline) -> ErrorReport | None:
        while True:
            self.settle(deadline)
            if self.incident is None:
                return None
            # A synchronous op that is under way on another thread must be left its own error.
            with self.lock if self.asynchronous else self.turn, self.lock:
                if self.incident is None:
                    return None
                if not self.busy:
                    return self._resume(self.incident)

    def _resume(self, incident: Incident) -> ErrorReport:
        # An interrupt leaves the incident standing, and the next call takes up where this one stopped.
        report = incident.report()
        self._cleared = self.last_id
        for device, lane in self.lanes.items():
            if lane.told_to_halt or lane.incident is not None:
                lane.revoke()
                lane.code += protocol.pack_pair(protocol.RESUME, lane.epoch + 1)
                self.lanes[device] = Lane(self, lane.queue, lane.epoch + 1, lane.done)
        self.incident = None
        for lane in incident.lanes:
            lane.forget(len(lane.log))
            lane.writes.clear()
        incident.lanes.clear()
        return report

    def finish(self, deadline: Deadline | None = None) -> None:
        """The end of a synchronous op: wait for it, and raise its failure without leaving an error state."""
        report = self.clear(deadline or self.cluster.deadline(None))
        if report is not None:
            raise report.error

    def cancel(self) -> list[Link]:
        """Discard what has not started. Gives the links that carry the order."""
        with self.lock:
            self.last_id += 1
            failure = encode_failure(CancelledError("the executor was cancelled"), executor=self.index)
            failure.op_id = self.last_id
            cause = self.cluster.cause_of(failure, current_site())
            cause.seen = True
            self._fail(failure.op_id, cause)
            self._halt_all(0, cause)
            links = self._busy_links()
        self.signal.notify()
        return links

    def _busy_links(self) -> list[Link]:
        return list({lane.link for lane in self.lanes.values() if lane.busy})

    def unseen(self) -> Incident | None:
        incident = self.incident
        return incident if incident is not None and incident.unseen() else None

    def reclaim(self) -> None:
        """Once the executor is gone and its work is done, free its signatures, which may hold whole programs."""
        if (self.owner is None or self.owner() is None) and any(lane.queue.plans for lane in self.lanes.values()):
            with self.lock:
                for lane in self.lanes.values():
                    if not lane.busy:
                        lane.revoke()
                        lane.queue.forget()

    def adopt(self, owner: object, asynchronous: bool) -> bool:
        """Give an idle pipeline whose executor is gone a new one, so that short-lived threads do not pile up queues."""
        if self.owner is not None and self.owner() is not None:
            return False
        with self.lock:
            if (self.owner is not None and self.owner() is not None) or self.busy or self.unseen():
                return False
            if self.incident is not None:
                self._resume(self.incident)
            self.revoke()
            self.owner, self.asynchronous = weakref.ref(owner), asynchronous
            return True
