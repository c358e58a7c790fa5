"""The states of a context's executors. Each outlives its `Executor`, as its tensors may, and then serves another."""

from __future__ import annotations

import itertools
import threading
import time

from farside.runtime.execution.epoch import Epoch
from farside.runtime.execution.errors import Causes
from farside.runtime.execution.executor_state import ExecutorState
from farside.runtime.execution.holdings import holdings, known_sites, largest
from farside.runtime.execution.services import Services
from farside.runtime.lifetime import Lifetime
from farside.runtime.workers.roster import Roster
from farside.runtime.workers.worker import RemoteWorker
from farside_protos import worker_pb2 as pb

_ADOPTION_TRIES = 32
_TIDY_SECONDS = 1.0  # seldom enough that short-lived threads go on finding their signatures in place


class ExecutorPool:
    def __init__(self, lifetime: Lifetime, roster: Roster) -> None:
        self.services = Services(lifetime, roster, Causes(self._site_of), self._blame)
        self.all: tuple[ExecutorState, ...] = ()  # replaced, never changed, so it is read without a lock
        self._lock = threading.RLock()
        self._probes = itertools.count()
        self._tidy_at = 0.0

    def take(self, owner: object, asynchronous: bool) -> ExecutorState:
        self.services.lifetime.check_open()
        executors = self.all
        for _ in range(min(len(executors), _ADOPTION_TRIES)):
            executor = executors[next(self._probes) % len(executors)]
            if executor.adopt(owner, asynchronous):
                return executor
        with self._lock:
            executor = ExecutorState(len(self.all), self.services)
            executor.adopt(owner, asynchronous)
            self.all = (*self.all, executor)
        return executor

    def tidy(self) -> None:
        """Called by the connections' threads, a few times a second."""
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            for executor in self.all:
                executor.reclaim()

    def epochs(self) -> list[Epoch]:
        return [epoch for executor in self.all for epoch in executor.epochs.values()]

    def _blame(self, worker: RemoteWorker, census: bytes) -> str:
        epochs = self.epochs()
        return largest(holdings(worker, census, epochs, known_sites(x for x in epochs if x.worker is worker)))

    def _site_of(self, failure: pb.Failure) -> str | None:
        """Takes no lock, since it reads one executor's log under the lock of another."""
        epochs = self.all[failure.executor].epochs.values() if failure.executor < len(self.all) else ()
        epoch = next((epoch for epoch in epochs if epoch.device.name == failure.device), None)
        entry = epoch.first_after(failure.op_id - 1) if epoch else None
        return entry[1].call_site if entry and entry[0] == failure.op_id else None
