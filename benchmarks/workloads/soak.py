"""Clients that check every value while workers are killed and frozen and connections are cut.

Time is divided into episodes. Each strikes with one or two faults at once, undoes them, and ends when every client
has done a whole round without an error. If that takes too long, it is a hang. The clients wait with no timeout, but
for saves that they abandon on purpose.
"""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import os
import random
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import farside as far
from benchmarks.job import Figure, Job
from benchmarks.tools import memory, transports
from benchmarks.tools.children import daemon
from benchmarks.tools.cutting import cut_connections
from benchmarks.tools.ports import free_addresses
from benchmarks.workloads.soak_client import Client

_HEARTBEAT_SECONDS = 3.0
_HANG_SECONDS = 45.0
_TRANSPORTS = ("farside", "farside-tcp", "farside-grpc")  # one for each worker
_LIMIT_MIB = 320
_UNCOUNTED_MIB = 150  # the process itself and its buffers, as docs/memory.md says


class _Target:
    """A worker that comes back at the same address."""

    def __init__(self, stack: contextlib.ExitStack, data_dir: str, **environment: str) -> None:
        (address,) = free_addresses(1)
        flags = ("--memory-limit", f"{_LIMIT_MIB}MiB", "--data-dir", data_dir)
        self.worker = stack.enter_context(daemon(address, *flags, **environment))
        self.lives = 0
        self._peak = 0.0

    def peak(self) -> float:
        """Its largest resident size in any of its lives, in MiB."""
        self._peak = max(self._peak, memory.peak(self.worker.process.pid))
        return self._peak

    def kill(self, chance: random.Random) -> None:
        self.peak()
        self.worker.kill()
        self.lives += 1
        time.sleep(chance.uniform(0, 1))
        self.worker.start()

    def freeze(self, chance: random.Random) -> None:
        """For long enough, at times, to be given up for dead."""
        self.worker.process.send_signal(signal.SIGSTOP)
        time.sleep(chance.uniform(0.1, 2.5 * _HEARTBEAT_SECONDS))
        self.worker.process.send_signal(signal.SIGCONT)

    def cut(self, chance: random.Random) -> None:
        for _ in range(chance.randint(1, 5)):
            print(f"cut {cut_connections(self.worker.process.pid)} connections of {self.worker.address}")
            time.sleep(chance.uniform(0.01, 0.3))


def soak(job: Job) -> Iterator[Figure]:
    chance = random.Random(job.seed)
    survived: collections.Counter[str] = collections.Counter()
    hangs = errors_of_cuts = 0
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(tempfile.TemporaryDirectory())
        targets = [_Target(stack, data, **transports.ENVIRONMENTS[peer]) for peer in _TRANSPORTS]
        context = far.connect([target.worker.address for target in targets], heartbeat_timeout=_HEARTBEAT_SECONDS)
        stop = threading.Event()
        lives = {
            str(device): lambda t=target: t.lives for device, target in zip(context.devices(), targets, strict=True)
        }
        clients = [Client(lives, job.seed + index, stop) for index in range(2)]
        for client in clients:
            client.start()

        end = time.monotonic() + job.soak_seconds
        while time.monotonic() < end and not hangs:
            time.sleep(chance.uniform(0, 0.5))
            errors = sum(client.errors for client in clients)
            faults = _strike(targets, chance)
            if _recover(clients):
                survived.update(faults)
            else:
                hangs += 1
            if set(faults) == {"cut"}:  # a dropped connection is resumed, so no op may fail
                errors_of_cuts += sum(client.errors for client in clients) - errors
        stop.set()
        for client in clients:
            client.join(0 if hangs else _HANG_SECONDS)
        if hangs := hangs or sum(client.is_alive() for client in clients):
            faulthandler.dump_traceback()

        wrong = sum(client.wrong_values for client in clients)
        strange = errors_of_cuts + sum(client.strange_errors for client in clients)
        kinds = ", ".join(f"{count} {kind}s" for kind, count in sorted(survived.items()))
        yield Figure(f"Faults survived in {job.soak_seconds:g} s", "faults", [survived.total()], kinds)
        cleared = f"{sum(client.errors for client in clients)} errors were raised and cleared"
        values = sum((client.values for client in clients), collections.Counter[str]())
        checked = ", ".join(f"{count} {kind}" for kind, count in sorted(values.items()))
        yield Figure("Values checked", "values", [values.total()], f"{checked}; {cleared}")
        peaks, most = [target.peak() for target in targets], _LIMIT_MIB + _UNCOUNTED_MIB
        each = f"{', '.join(f'{peak:.0f}' for peak in peaks)} MiB, each under a limit of {_LIMIT_MIB} MiB"
        yield Figure("Largest resident size of a worker", "MiB", [max(peaks)], each, at_most=most)
        yield Figure("Hangs", "hangs", [hangs], at_most=0)
        yield Figure("Wrong values", "values", [wrong], at_most=0)
        yield Figure("Errors that no fault explains", "errors", [strange], at_most=0)
        if hangs or wrong or strange or max(peaks) > most:
            print(f"the soak with seed {job.seed} failed: {hangs} hangs, {wrong} wrong values, {strange} other errors")
            print(f"the workers peaked at {each}")
            os._exit(1)  # a context that hangs would not close
        context.close()


def _strike(targets: list[_Target], chance: random.Random) -> list[str]:
    struck = chance.sample(range(len(targets)), chance.choice([1, 1, 2]))
    faults = [chance.choice(["kill", "freeze", "cut"]) for _ in struck]
    print(f"{time.monotonic():.2f} faults by task: {dict(zip(struck, faults, strict=True))}")
    with ThreadPoolExecutor() as pool:
        for running in [
            pool.submit(getattr(targets[task], fault), random.Random(chance.random()))
            for task, fault in zip(struck, faults, strict=True)
        ]:
            running.result()
    return faults


def _recover(clients: list[Client]) -> bool:
    began = time.monotonic()
    while any(client.last_good_start < began for client in clients):
        if time.monotonic() > began + _HANG_SECONDS:
            return False
        time.sleep(0.02)
    return True
