"""The worker's memory limits: one for the host, and one for each GPU."""

from __future__ import annotations

import functools
import gc
import random
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from farside.core.dtypes import Array, DType
from farside.core.errors import ResourceExhaustedError
from farside.core.units import format_bytes
from farside.core.wire.protocol import MIB
from farside_server.backends.protocol import DeviceFullError, DeviceMemory
from farside_server.execution.buffers import Buffers
from farside_server.execution.heap import Heap, return_free_memory
from farside_server.execution.ledger import Ledger, place_of
from farside_server.execution.machine import Machine, default_limit
from farside_server.execution.outflow import Outflow
from farside_server.execution.queue import Queue

TENSOR_OVERHEAD = 200  # an array object and its entry in a store, so that empty tensors are not free

T = TypeVar("T")
Check: TypeAlias = Callable[[], None]  # raises if the op that is waiting for memory should stop

# A smaller allocation may take most of the machine's margin, so that a client can still read and reduce what it has.
_LARGE_BYTES = MIB
# The machine is asked again once this share of what it had to spare is taken, or half its margin if that is less. For
# a large allocation, it is also asked if the last answer is this old.
_LOOK_SHARE = 16
_LOOK_SECONDS = 0.1
_CONTESTS = 3
_GPU_SHARE = 0.9  # the rest is for CUDA's context and kernels' temporaries
_NAPS = 8
_RECALL_SHARE = 16  # of the limit is asked of clients at least, so that small copies do not cost a round trip each
_EXTRA_ROUNDS = 1000  # an op waits for this many later sends at most, or a busy sender could keep it for ever


class _Shortage(NamedTuple):
    nbytes: int
    reason: str
    promised: int  # how much of what was counted had only been reserved
    contested: bool = False  # other workers' claims explain it


class MemoryBudget:
    """Refuses an allocation that would take the worker past its limit, or that the machine cannot give.

    Noting each result and each free would cost every op something. So the budget adds up allocations until they seem
    not to fit, and only then shows its ledger the tensors that have been stored since it last did so. A value that is
    kept anywhere but in a store has to be shown to `hold`.

    The host's budget and those that `add_gpu` makes share the ledger, the outflow and the lock. Whichever is shown a
    value, that counts against the budget of the place where it lies.
    """

    def __init__(
        self,
        limit: int,
        queues: Callable[[], Iterable[Queue]],
        *,
        recall_copies: Callable[[int, Check | None], bool],
        evict_client: Callable[[bytes], bool],
        on_host: bool,
    ) -> None:
        """The two functions free what they can, and say whether they did. The machine is asked only if `on_host`."""
        self.limit = limit
        self.place: str | None = None
        self._memory: DeviceMemory | None = None
        self._by_place: dict[str | None, MemoryBudget] = {None: self}
        self.ledger = Ledger()
        self.outflow = Outflow()
        self._queues = queues
        self._recall_copies = recall_copies
        self._evict_client = evict_client
        self._on_host = on_host
        self._machine = Machine()
        self._heap = Heap(limit)
        self._buffers = Buffers(min(limit // 4, default_limit() // 16))  # other workers cannot have them given up
        self._lock = threading.Lock()
        self._at_most = 0
        self._promised = 0  # reserved, and not yet where a count would find it
        self._leeway = 0  # what may be reserved without asking the machine
        self._looked_at = 0.0

    def add_gpu(self, memory: DeviceMemory, limit: int | None, evict_client: Callable[[bytes], bool]) -> None:
        limit = min(limit, memory.size) if limit else int(memory.size * _GPU_SHARE)
        gpu = MemoryBudget(
            limit, self._queues, recall_copies=self._recall_copies, evict_client=evict_client, on_host=False
        )
        gpu.place, gpu._memory, gpu._buffers = memory.place, memory, Buffers(0)
        gpu.ledger, gpu.outflow, gpu._lock, gpu._by_place = self.ledger, self.outflow, self._lock, self._by_place
        self._by_place[memory.place] = gpu

    def at(self, place: str | None) -> MemoryBudget:
        return self._by_place.get(place) or self._by_place[None]

    def limits(self) -> dict[str | None, int]:
        """By place."""
        return {place: budget.limit for place, budget in self._by_place.items()}

    def live_bytes(self) -> int:
        """In all places together."""
        with self._lock:
            self._count()
            return self.ledger.read()[1]

    def _count(self) -> None:
        stored = 0
        for queue in self._queues():
            if queue.store:
                stored += len(queue.store)
                for value in queue.newly_stored():
                    self.ledger.add(value)
        for place, budget in self._by_place.items():
            buffers, nbytes = self.ledger.read_at(place)
            budget._at_most = nbytes + max(0 if place else stored, buffers) * TENSOR_OVERHEAD + budget._promised

    def _take(self, nbytes: int) -> _Shortage | None:
        with self._lock:
            look = nbytes > self._leeway or (
                nbytes >= _LARGE_BYTES and time.monotonic() > self._looked_at + _LOOK_SECONDS
            )
            if look or self._at_most + nbytes + self._buffers.idle_bytes() > self.limit:
                self._count()
            if self._at_most + nbytes > self.limit:
                flag = "--gpu-memory-limit" if self.place else "--memory-limit"
                return _Shortage(
                    self._at_most + nbytes - self.limit,
                    f"its memory limit is {format_bytes(self.limit)}; drop some tensors, or raise {flag}",
                    self._promised,
                )
            if look and (shortage := self._ask_machine(nbytes)):
                return shortage
            self._charge(nbytes)
            self._promised += nbytes
            return None

    def _charge(self, nbytes: int) -> None:
        self._buffers.shrink_to(self.limit - self._at_most - nbytes)
        self._heap.expect(nbytes)
        self._leeway -= nbytes
        self._at_most += nbytes

    def _ask_machine(self, nbytes: int) -> _Shortage | None:
        for last in (False, True):
            room = self._machine.claim(self._at_most, nbytes) if self._on_host else None
            self._looked_at = time.monotonic()
            if room is None:
                self._leeway = self.limit
                return None
            spare = room.spare + (room.pool.margin * 3 // 4 if nbytes < _LARGE_BYTES else 0)
            if spare >= 0:
                self._leeway = nbytes + min(spare // _LOOK_SHARE, room.pool.margin // 2)
                return None
            if not last:
                self._buffers.shrink_to(0)
                return_free_memory()
        self._leeway = 0
        self._machine.claim(self._at_most)
        assert room is not None
        reason = (
            f"{room.pool.name} has only {format_bytes(max(0, spare + nbytes))} to spare, of "
            f"{format_bytes(room.pool.size)} that it shares with other processes; drop some tensors, free memory "
            "there, or give each worker its share with --memory-limit"
        )
        return _Shortage(-spare, reason, self._promised, room.contested >= -spare)

    def credit(self, most: int) -> int:
        """Hand out up to this much of what is known to be free, for small ops to draw on without asking."""
        with self._lock:
            nbytes = max(0, min(most, self.limit - self._at_most, self._leeway))
            self._charge(nbytes)
            return nbytes

    def reserve(
        self, nbytes: int, session: bytes, check: Check | None = None, patience: Callable[[], bool] | None = None
    ) -> None:
        """Make room if need be, or raise. Call `settle` with the same number once it is used, or is not needed.

        An op gives `check`, and waits for sends as long as they take. An arriving tensor gives `patience`, which says
        whether to go on waiting and has to say no in the end, or two workers could wait for each other for ever.
        """
        if self.place and (host := self.at(None))._at_most > host.limit:  # Some results of a GPU's ops stay there.
            host.reserve(0, session, check, patience)
        outflow, contests, naps = self.outflow, 0, 0
        seen = outflow.rounds
        last_round = seen + len(outflow) + _EXTRA_ROUNDS
        while shortage := self._take(nbytes):
            leaving = (len(outflow) and outflow.nbytes + shortage.promised >= shortage.nbytes) or outflow.rounds != seen
            if shortage.contested and contests < _CONTESTS:  # they may be backing off too, so not all at one time
                contests += 1
                time.sleep(random.uniform(0.1, 0.4))
            elif shortage.nbytes > self._at_most:
                raise self._refusal(nbytes, shortage)
            elif shortage.nbytes <= shortage.promised and (naps := naps + 1) <= _NAPS:
                time.sleep(0.005)  # What a running op has reserved may be more than it keeps.
            elif check is not None and leaving and seen < last_round:
                seen, naps = outflow.next_round(seen, check), 0
            elif not self._recall_copies(max(shortage.nbytes, self.limit // _RECALL_SHARE), check):
                if patience is not None and self._take_while(patience, nbytes):
                    return
                if not self._evict_client(session):
                    gc.collect()  # a failure's traceback may hold a tensor in a cycle
                    if shortage := self._take(nbytes):
                        raise self._refusal(nbytes, shortage)
                    return

    def retry(self, attempt: Callable[[], T], session: bytes, check: Check | None = None) -> T:
        """Try again what the device had no memory for, each time with more of it freed. It may wait as `reserve` does.

        A kernel's temporaries are not counted, and other processes may share a GPU, so no budget can foresee this.
        """
        gc.collect()
        has_waited = False
        while True:
            self._release()
            try:
                return attempt()
            except DeviceFullError as error:
                if error.wanted > self.limit:
                    raise
                if check is not None and len(self.outflow) and not has_waited:
                    has_waited = True
                    self.outflow.wait_for_all(check)
                elif not (
                    self._recall_copies(max(error.wanted, self.limit // _RECALL_SHARE), check)
                    or self._evict_client(session)
                ):
                    raise

    def to_host(self, value: Any, session: bytes) -> Array:
        """A value as an ndarray. If that takes a copy, the copy is counted."""
        if type(value) is np.ndarray or (place := place_of(value)) is None:
            return np.asarray(value)
        host, array = self.at(None), None
        host.reserve(value.nbytes, session)
        try:
            try:
                array = np.asarray(value)
            except DeviceFullError:
                array = self.at(place).retry(functools.partial(np.asarray, value), session)
            return array
        finally:
            host.settle(value.nbytes, [array])

    def reserve_if_free(self, nbytes: int) -> bool:
        """As `reserve`, but it makes no room and waits for none."""
        return self._take(nbytes) is None

    def _take_while(self, patience: Callable[[], bool], nbytes: int) -> bool:
        pause = 0.001
        while patience():
            time.sleep(pause)
            if self._take(nbytes) is None:
                return True
            pause = min(2 * pause, 0.05)
        return False

    def _refusal(self, nbytes: int, shortage: _Shortage) -> ResourceExhaustedError:
        what, held = format_bytes(nbytes) if nbytes else "the result", format_bytes(self._at_most)
        holder = f"the worker's GPU {self.place}" if self.place else "the worker"
        return ResourceExhaustedError(f"cannot allocate {what}: {holder} holds {held} and {shortage.reason}")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An array for which room has been reserved."""
        with self._lock:
            return self._buffers.empty(shape, dtype)

    def drop_idle_buffers(self) -> None:
        """In all places."""
        for budget in self._by_place.values():
            budget._release()

    def _release(self) -> None:
        with self._lock:
            self._buffers.shrink_to(0)
        if self._memory is not None:
            self._memory.release()

    def settle(self, nbytes: int, made: Iterable[Any] = ()) -> None:
        """Trade a reservation for what was `made` with it, in one step, so that no count finds both or neither."""
        with self._lock:
            self._promised -= nbytes
            before = self._at_most
            for value in made:
                if value is not None and (added := self.ledger.add(value)):
                    self.at(place_of(value))._at_most += added
            self._at_most = max(before, self._at_most - nbytes)

    def note(self, nbytes: int) -> None:
        """Count memory that may have been allocated without asking."""
        with self._lock:
            self._at_most += nbytes
            self._leeway -= nbytes

    def hold(self, value: Any) -> None:
        """Count a value from now until it is freed, wherever it goes."""
        if added := self.ledger.add(value):
            with self._lock:
                self.at(place_of(value))._at_most += added

    def tidy(self, *, stopping: bool = False) -> None:
        """Bring the claim that other workers see up to date, since the kernel knows by now of what was touched."""
        with self._lock:
            self._buffers.tidy()
            if self._machine.claiming:
                self._count()
                self._machine.claim(0 if stopping else self._at_most)
        for budget in self._by_place.values():
            if budget._memory is not None:
                budget._memory.tidy()
