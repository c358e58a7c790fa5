"""Run by a test: a client that gets KeyboardInterrupt at hundreds of random moments."""

import gc
import random
import signal
import sys

import numpy as np

import farside as far

W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
large = np.ones(600_000)


def chain(state):
    state["x"] = state["x"] + state["one"]


def write(state):
    state["x"] += 1


def copy(state):
    state["x"] = state["x"].to_device(W1).to_device(W0)


def read(state):
    (state["x"] * 2).numpy()


def index(state):
    state["x"][0]


def transfer(state):
    far.asarray(large, device=W1).numpy()


def recover(state):
    far.take(state["x"], np.array([9]))
    far.clear_error()


def together(state):
    state["both"] + state["both"]


def main():
    rng = random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with far.connect(sys.argv[1:]) as context:
        before = [context.worker_status(task).live_tensors for task in (W0, W1)]
        state = {"x": far.zeros(2, device=W0), "one": far.ones(2, device=W0)}
        state["both"] = far.ParallelDevice([W0, W1]).pack([np.ones(2), np.ones(2)])
        actions = [chain, chain, write, copy, read, index, transfer, recover, together]
        for action in actions:
            action(state)  # an interrupt in an import is Python's problem
        for _ in range(400):
            action, start, finished = rng.choice(actions), float(state["x"][0]), 0
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
                for _ in range(1_000_000):  # on Python 3.13.0 an interrupt in a `while` can escape this `try`
                    action(state)
                    finished += 1
                sys.exit("an interrupt was lost")
            except KeyboardInterrupt:
                pass
            assert far.clear_error(timeout=20) is None or action is recover
            steps = {finished, finished + 1} if action in (chain, write) else {0}
            assert state["x"].numpy(timeout=20)[0] - start in steps, action
        state.clear()
        gc.collect()
        far.wait()
        assert all(context.worker_status(task).live_tensors <= n for task, n in zip((W0, W1), before, strict=True))
    print("usable")


main()
