"""Ops with which a test decides when a worker goes on, and how it fails. `harness.WorkerProcess` loads them too."""

import ctypes
import itertools
import time
from pathlib import Path

import farside as far
from farside.ops.table import define
from support.harness import eventually


def _same(x, **attrs):
    return x


def _gate(env, x, *, path, fail):
    Path(f"{path}.entered").touch()
    while not Path(path).exists():
        time.sleep(0.002)
    if fail:
        raise IndexError(fail)
    return x.copy()


def _fail(x, *, message):
    raise IndexError(message)


def _hold_gil(x, *, seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    return x.copy()


define("test.gate", _same, _gate, stateful=True)
define("test.fail", _same, _fail)
define("test.hold_gil", _same, _hold_gil)

_numbers = itertools.count()


def fail(x, message="injected"):
    return far.execute("test.fail", x, message=message)


class Gate:
    """Holds a queue inside an op until it is opened."""

    def __init__(self, folder):
        self.path = str(folder / f"gate{next(_numbers)}")

    def __call__(self, x, fail=""):
        return far.execute("test.gate", x, path=self.path, fail=fail)

    def wait_until_entered(self):
        eventually(Path(f"{self.path}.entered").exists, "an op to reach the gate")

    def open(self):
        Path(self.path).touch()


class Gates:
    def __init__(self, folder):
        self._folder = folder
        self._made = []

    def __call__(self):
        self._made.append(Gate(self._folder))
        return self._made[-1]

    def open_all(self):
        for gate in self._made:
            gate.open()
