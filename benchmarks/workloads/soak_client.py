"""A thread of the soak: work whose every result is known, done in rounds that visit all the workers."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

import farside as far

_BLOCK = 4 << 20  # bytes


@far.function
def _pipeline_step(total: far.Tensor, value: far.Tensor, first: str, second: str) -> far.Tensor:
    block = far.zeros(_BLOCK, dtype=far.uint8, device=first) + value
    return total + far.max(block.to_device(second))


@far.function
def _spread_and_sum(x: far.Tensor) -> far.Tensor:
    return far.all_reduce(far.broadcast(x, source=0) + x)


@dataclass
class _Counter:
    """A variable that lives as long as its worker. An increment of unknown fate raises only `most`."""

    variable: far.Variable
    life: int
    least: int = 0
    most: int = 0


class Client(threading.Thread):
    """`lives` gives, for each device, how often its worker has been killed."""

    def __init__(self, lives: Mapping[str, Callable[[], int]], seed: int, stop: threading.Event) -> None:
        super().__init__(daemon=True)
        self.values: collections.Counter[str] = collections.Counter()
        self.wrong_values = self.errors = self.strange_errors = 0
        self.last_good_start = 0.0  # when the latest round without an error began
        self._lives, self._stopping = lives, stop
        self._chance = np.random.default_rng(seed)
        self._counters: dict[str, _Counter] = {}
        self._parallel = far.ParallelDevice(list(lives))
        self._sources = [far.full(_BLOCK, value, dtype=far.uint8) for value in range(64)]
        self._path = f"client{seed}.safetensors"
        self._begun = self._saved = 0  # the numbers of the last save that was called, and of the last that returned

    def run(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            route = [str(device) for device in self._chance.permutation(list(self._lives))]
            try:
                for work in (self._relay, self._pipeline, self._reduce, self._copy, self._save):
                    work(route)
                for device in route:
                    self._count(device)
                far.wait()
                self.last_good_start = began
                continue
            except far.errors.UnavailableError as error:
                self.errors += 1
                self._log(str(error))
            except Exception:
                self.strange_errors += 1
                self._log(f"STRANGE ERROR {traceback.format_exc()}")
            far.clear_error()
            time.sleep(0.1)

    def _relay(self, route: list[str]) -> None:
        """An array of 8 bytes to 32 MiB goes up, from worker to worker with adds on each, and down."""
        array = self._chance.integers(0, 1 << 40, int(2 ** self._chance.uniform(0, 22)))
        x, total = far.asarray(array, device=route[0]), 0
        for device in route:
            x = x.to_device(device)
            for step in self._chance.integers(1, 1000, 2 if array.size > 10_000 else 200).tolist():
                x += step
                total += step
        self._judge(np.array_equal(x.numpy(), array + total), "relays", f"{array.size} elements along {route}")

    def _pipeline(self, route: list[str]) -> None:
        """A traced function on two workers is called in a loop. At times it sends more than they could hold."""
        values = self._chance.integers(0, 256, 100 if self._chance.random() < 0.2 else 5, np.uint8)
        total = far.zeros((), dtype=far.int64, device=route[1])
        for value in values:
            total = _pipeline_step(total, value, route[0], route[1])
        self._judge(int(total) == values.sum(), "traced loops", f"{values.size} steps along {route[:2]}")

    def _reduce(self, route: list[str]) -> None:
        """A broadcast and a sum of up to 8 MiB over all workers, eager or traced."""
        parts = self._chance.integers(0, 1 << 40, (len(route), 1 << int(self._chance.choice([0, 10, 16, 20]))))
        run = _spread_and_sum if self._chance.random() < 0.5 else _spread_and_sum.__wrapped__
        results = self._parallel.unpack(run(self._parallel.pack(list(parts))))
        expected = len(parts) * parts[0] + parts.sum(0)
        self._judge(all(np.array_equal(x.numpy(), expected) for x in results), "collectives", f"shape {parts.shape}")

    def _copy(self, route: list[str]) -> None:
        """Tensors of the client's are used on a worker. Their implicit copies fill it, and have to give way."""
        chosen = self._chance.choice(len(self._sources), 12).tolist()
        with far.device(route[0]):
            results = far.stack([far.max(self._sources[value]) for value in chosen])
        self._judge(results.tolist() == chosen, "implicit copies", f"the sources {chosen} on {route[0]}")

    def _save(self, route: list[str]) -> None:
        """A checkpoint is whole, and never older than the last save that returned, whatever was abandoned before."""
        self._check_checkpoint(route[0])
        for timeout in (self._chance.uniform(0, 0.03), None):
            self._begun += 1
            holders = route[: self._chance.integers(1, len(route) + 1)]
            tensors = {str(n): far.full(50_000, self._begun, device=device) for n, device in enumerate(holders)}
            with contextlib.suppress(far.errors.DeadlineExceededError):
                far.save(self._path, tensors, timeout=timeout)
                self._saved = self._begun
        self._check_checkpoint(route[-1])

    def _check_checkpoint(self, device: str) -> None:
        if self._saved:
            found = {int(n) for x in far.load(self._path, device=device).values() for n in np.unique(x.numpy())}
            right = len(found) == 1 and self._saved <= min(found) <= self._begun
            self._judge(right, "checkpoints", f"{found}, not one of {self._saved} to {self._begun}")

    def _count(self, device: str) -> None:
        """Each increment runs once, or at most once if an error hid its fate. A freeze must not lose the variable."""
        life, counter = self._lives[device](), self._counters.get(device)
        if counter is None or counter.life != life:
            with far.device(device):
                variable = far.Variable(far.zeros((), dtype=far.int64))
            far.wait()
            counter = self._counters[device] = _Counter(variable, life)
        increments = int(self._chance.integers(1, 300))
        counter.most += increments
        for _ in range(increments):
            counter.variable.assign_add(1)
        value, least = int(counter.variable.numpy()), counter.least + increments
        self._judge(least <= value <= counter.most, "counters", f"{device}: {value}, not {least} to {counter.most}")
        counter.least = counter.most = value

    def _judge(self, right: bool, kind: str, what: str) -> None:
        self.values[kind] += 1
        if not right:
            self.wrong_values += 1
            self._log(f"WRONG VALUE among the {kind}: {what}")

    def _log(self, text: str) -> None:
        print(f"{time.monotonic():.2f} {self.name}: {text}")
