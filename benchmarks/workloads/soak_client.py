"""A thread of the soak: work whose every result is known, done in rounds that visit all the workers."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

import farside as far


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
        self.values = self.wrong_values = self.errors = self.strange_errors = 0
        self.last_good_start = 0.0  # when the latest round without an error began
        self._lives, self._stopping = lives, stop
        self._chance = np.random.default_rng(seed)
        self._counters: dict[str, _Counter] = {}

    def run(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            route = [str(device) for device in self._chance.permutation(list(self._lives))]
            try:
                self._relay(route)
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
        self._judge(np.array_equal(x.numpy(), array + total), f"{array.size} elements along {route}")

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
        self._judge(least <= value <= counter.most, f"the counter on {device}: {value}, not {least} to {counter.most}")
        counter.least = counter.most = value

    def _judge(self, right: bool, what: str) -> None:
        self.values += 1
        if not right:
            self.wrong_values += 1
            self._log(f"WRONG VALUE of {what}")

    def _log(self, text: str) -> None:
        print(f"{time.monotonic():.2f} {self.name}: {text}")
