"""The worker's end of one queue: its tensors, how far it has got, and who waits for what.

The session's reader thread hands in code, halts, arrivals and watchers. The code runs in order, on one thread at a
time: the runner's own, or for tiny ops on an idle queue, the reader. The runner reads `limit` and `next_watch` and
writes `done` without the lock, because it does so for every op; each exchange is written so that whichever side moves
second sees the other's move.
"""

from __future__ import annotations

import heapq
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farside.core.dtypes import Array
from farside.core.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from farside.core.wire.codec import detached, encode_failure
from farside.core.wire.protocol import NEVER
from farside_protos import worker_pb2 as pb
from farside_server.execution.inbox import Arrival, Inbox
from farside_server.execution.leftovers import Leftover, Remains

# Called with a tensor, or with None and the reason that there is none.
Watcher: TypeAlias = Callable[[Any, pb.Failure | None], None]

_MAX_WATCHERS = 1 << 20
_MAX_EARLY_HALTS = 4096
_PAUSE_SECONDS = 5.0


class Stopped(BaseException):
    """Ends an op that a halt has overtaken. Not an `Exception`, so that no kernel takes it for an error of its own."""


class Inherited(BaseException):
    """Ends an op whose input failed elsewhere."""

    def __init__(self, failure: pb.Failure) -> None:
        self.failure = failure


class State(NamedTuple):
    epoch: int
    good: int = NEVER  # if halted: the last op that ran
    failed: int = 0
    failure: pb.Failure | None = None


class Queue:
    def __init__(self, queue_id: int, device_name: str) -> None:
        self.id = queue_id
        self.device_name = device_name
        self.store: dict[int, Any] = {}
        self.done = 0
        self.state = State(0)  # replaced whole, and before `done` passes the op that it is about
        self.limit: float = NEVER  # ops with higher ids are discarded, and one with this id stops if it waits
        self.bar: float = NEVER  # the limit, or -1 during a pause: an op with a higher id has to ask `admits`
        self._paused_until = 0.0
        self.next_watch = NEVER
        self.closed = False
        self.census = b""  # of the moment when an op was refused memory, until the client is told
        self.take_census: Callable[[], bytes] = bytes
        self._awaited = (0, 0)  # the op and the slot of the latest receive

        self._changed = threading.Condition(threading.Lock())
        self._inbox = Inbox()
        self._watchers: list[tuple[int, int, Watcher, bool]] = []
        self._late: weakref.WeakValueDictionary[int, Remains] = (
            weakref.WeakValueDictionary()
        )  # by the id that they await
        self._order = itertools.count()
        self._halts: dict[int, pb.Halt] = {}  # by epoch
        self._lost_peers: dict[str, pb.PeerLost] = {}
        self._last_failure: pb.Failure | None = None
        self._counted = 0  # the last id that `newly_stored` gave

    def values(self) -> Iterator[Any]:
        yield from list(self.store.values())
        yield from self._inbox.values()

    def newly_stored(self) -> list[Any]:
        """What has been stored since the last call, and is still there. For the budget, under its lock."""
        # Ids rise, so these are at the end. The iterator is made and used up in one call, which no thread can split.
        latest = itertools.chain.from_iterable(map(reversed, [self.store]))
        tensors: list[Any] = list(itertools.takewhile(self._counted.__lt__, latest))
        if tensors:
            self._counted = tensors[0]
        return [value for value in map(self.store.get, tensors) if value is not None]

    def progress(self) -> pb.Progress:
        done, state = self.done, self.state
        if state.failure is None:
            return pb.Progress(queue=self.id, epoch=state.epoch, done=done)
        census, self.census = self.census, b""
        return pb.Progress(
            queue=self.id,
            epoch=state.epoch,
            done=done,
            halted=True,
            good=state.good,
            failed=state.failed,
            failure=state.failure if state.failed else None,
            census=census,
        )

    # ---- For the session ----

    def computed(self, tensor: int) -> Any:
        """The value of a tensor whose op has run, or None."""
        value = self.store.get(tensor) if tensor <= self.done else None
        if type(value) is Leftover:
            return None
        return np.array(value) if isinstance(value, np.generic) else value  # An open op may have left such a scalar.

    def _leftover(self, tensor: int) -> Leftover | None:
        value = self.store.get(tensor)
        return value if type(value) is Leftover and value.resolved()[0] is not None else None

    def promise_leftover(self, tensor: int) -> Leftover:
        """For another queue: the leftover of a tensor that has failed, which the next instruction may have to make."""
        with self._changed:
            if type(value := self.store.get(tensor)) is Leftover:
                return value
            return Leftover(self._late.setdefault(tensor, Remains()), 0)

    def watch(self, tensor: int, watcher: Watcher, leftover: bool = False) -> None:
        """Call `watcher` once the tensor's op has settled, and before any later instruction can touch the tensor."""
        with self._changed:
            if len(self._watchers) >= _MAX_WATCHERS:
                raise ResourceExhaustedError(f"more than {_MAX_WATCHERS} fetches and sends are waiting on one queue")
            heapq.heappush(self._watchers, (tensor, next(self._order), watcher, leftover))
            self.next_watch = self._watchers[0][0]
        if tensor <= self.done:
            self.serve_watchers()

    def halt(self, halt: pb.Halt) -> None:
        with self._changed:
            known = self._halts.get(halt.epoch)
            if halt.epoch >= self.state.epoch and (known is None or known.after > halt.after):
                if len(self._halts) >= _MAX_EARLY_HALTS:
                    raise ResourceExhaustedError("too many halts are waiting on one queue")
                self._halts[halt.epoch] = detached(halt)
                if halt.epoch == self.state.epoch:
                    self.limit = min(self.limit, _limit_of(halt))
            self.bar, self._paused_until = self.limit, 0.0
            self._changed.notify_all()

    def pause(self) -> None:
        """Begin no op until a halt comes, or it has long been due."""
        with self._changed:
            self.bar, self._paused_until = -1, time.monotonic() + _PAUSE_SECONDS

    def lose_peer(self, notice: pb.PeerLost) -> None:
        with self._changed:
            if len(self._lost_peers) >= _MAX_WATCHERS:
                raise ResourceExhaustedError("too many peers are reported lost")
            self._lost_peers[notice.task] = detached(notice)
            self._changed.notify_all()

    def deliver(self, op_id: int, slot: int, arrival: Arrival) -> None:
        with self._changed:
            if op_id > self.done and not self.closed:
                self._inbox.put(op_id, slot, arrival)
                self._changed.notify_all()
            if self._late and (remains := self._late.pop(op_id, None)):
                remains.source = arrival.leftover or arrival.value

    def expect(self, op_id: int, slot: int) -> Arrival | None:
        """The arrival for a large tensor to fill, or None if its op is over. Call `wake` as it fills."""
        with self._changed:
            return self._inbox.slot(op_id, slot) if op_id > self.done and not self.closed else None

    def is_early(self, op_id: int, slot: int) -> bool:
        """Whether a value would have to wait for its op, while the queue gets on with work that may free memory."""
        return op_id > self.done and not self.closed and self._awaited != (op_id, slot)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed, self.limit, self.bar, self._paused_until = True, -1, -1, 0.0
            self._watchers.clear()
            self._inbox.clear()
            self._changed.notify_all()
        self.store.clear()

    # ---- For the runner ----

    def admits(self, op_id: int) -> bool:
        """Whether an op that is above the bar may run after all. It waits for the end of a pause."""
        with self._changed:
            while op_id <= self.limit and (left := self._paused_until - time.monotonic()) > 0:
                self._changed.wait(left)
            self.bar, self._paused_until = self.limit, 0.0
            return op_id <= self.limit

    def serve_watchers(self) -> None:
        due = []
        with self._changed:
            while self._watchers and self._watchers[0][0] <= self.done:
                tensor, _, watcher, leftover = heapq.heappop(self._watchers)
                due.append((watcher, tensor, self._leftover(tensor) if leftover else self.computed(tensor)))
            self.next_watch = self._watchers[0][0] if self._watchers else NEVER
        for watcher, tensor, value in due:
            watcher(value, self._why_missing(tensor) if value is None else None)

    def _why_missing(self, tensor: int) -> pb.Failure:
        return self._last_failure or encode_failure(InvalidArgumentError(f"there is no tensor with id {tensor}"))

    def aim(self, op_id: int, slot: int, target: Array) -> None:
        with self._changed:
            if not self.closed:
                self._inbox.slot(op_id, slot).target = target

    def arrives(self, op_id: int, slot: int, seconds: float) -> bool:
        """Wait for a value, but only so long."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: (x := self._inbox.find(op_id, slot)) and x.complete, seconds))

    def receive(self, op_id: int, slot: int, source: str, first_bytes: int | None = None) -> Any:
        """With `first_bytes`, it waits only for those, and leaves the value to be received."""
        self._awaited = (op_id, slot)
        with self._changed:
            while True:
                arrival = self._inbox.find(op_id, slot)
                if arrival is not None and (arrival.complete or arrival.held >= (first_bytes or NEVER)):
                    if arrival.failure is not None:
                        raise Inherited(arrival.failure)
                    if (value := arrival.value) is None:
                        raise InvalidArgumentError(f"slot {slot} was received twice")
                    if first_bytes is None:
                        arrival.value = arrival.target = None
                    return value
                if op_id >= self.limit:
                    raise Stopped
                lost = self._lost_peers.get(source)
                if lost is not None and op_id <= lost.through:
                    raise UnavailableError(f"{self.device_name} cannot receive from {source}: {lost.reason}")
                self._changed.wait()

    def retire(self, op_id: int) -> None:
        """Settle an op that may have been sent something."""
        with self._changed:
            self._inbox.drop(op_id)
            self.done = op_id

    def fail(self, op_id: int, failure: pb.Failure) -> None:
        with self._changed:
            self._last_failure = failure
            self.state = State(self.state.epoch, self.done, op_id, failure)
            self.limit = self.bar = -1
        self.retire(op_id)

    def discard(self, op_id: int) -> None:
        if self.state.failure is None:
            with self._changed:
                halt = self._halts.get(self.state.epoch)
                self._last_failure = pb.Failure() if halt is None else halt.cause
                self.state = State(self.state.epoch, self.done, 0, self._last_failure)
                self.limit = self.bar = -1
        self.retire(op_id)

    def leave(self, tensor: int, leftover: Leftover) -> None:
        with self._changed:
            self.store[tensor] = leftover
            if self._late and (remains := self._late.pop(tensor, None)):
                remains.source = leftover

    def receive_anyway(self, op_id: int) -> None:
        """Before a receive fails or is discarded: keep what it is sent, which may be the last value of a tensor."""
        with self._changed:
            arrival = self._inbox.find(op_id, 0)
            remains = Remains(arrival and (arrival.leftover or arrival.value))
            self.store[op_id], self._late[op_id] = Leftover(remains, 0), remains

    def resume(self, epoch: int) -> None:
        with self._changed:
            if epoch < self.state.epoch:
                raise InvalidArgumentError(f"cannot go back from epoch {self.state.epoch} to {epoch}")
            if epoch > self.state.epoch and not self.closed:
                self._halts = {number: halt for number, halt in self._halts.items() if number >= epoch}
                self.state = State(epoch)
                self.limit = _limit_of(self._halts[epoch]) if epoch in self._halts else NEVER
                self.bar = -1 if self._paused_until else self.limit


def _limit_of(halt: pb.Halt) -> float:
    return halt.after + 0.5 * halt.finish
