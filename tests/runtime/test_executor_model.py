"""Random programs with injected failures, on several devices and executors, against a sequential model.

The model runs every op in issue order with NumPy. The rules leave one thing open: an op issued after a failure, on
another device, may have run or been discarded. So the model says which outcomes are allowed, and the check then holds
the rest of the program to the outcome that the runtime chose.
"""

import gc
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from gated_ops import fail
from harness import eventually

import farside as far
from farside import errors


@dataclass(eq=False)
class Step:
    executor: int
    device: str
    inputs: list
    value: np.ndarray
    tensor: far.Tensor = field(repr=False)
    injected: str | None = None
    causes: set = field(default_factory=set)  # empty if it ran; else the failures that it may blame


def issue(rng, executors, devices, pool, label):
    """One random op, or None if it was refused at the call."""
    number, device = rng.randrange(len(executors)), rng.choice(devices)
    a, b = rng.choice(pool), rng.choice(pool)
    kind, scalar, injected = rng.choice(["add", "add", "scale", "negate", "write", "fail", "add"]), rng.random(), None
    if kind == "fail" and rng.random() < 0.6:
        kind = "add"
    inputs = [a, b] if kind == "add" else [a]
    try:
        with executors[number], far.device(device):
            if kind == "add":
                tensor, value = a.tensor + b.tensor, a.value + b.value
            elif kind == "scale":
                tensor, value = a.tensor * scalar, a.value * scalar
            elif kind == "negate":
                tensor, value = -a.tensor, -a.value
            elif kind == "write":
                tensor, value = far.execute("add", a.tensor, np.full(3, scalar)), a.value + scalar
            else:
                tensor, value, injected = fail(a.tensor, label), a.value, label
    except errors.OutOfRangeError:
        bad_input = any(far.debug_info(step.tensor).state in ("failed", "discarded") for step in inputs)
        assert bad_input or executors[number].error is not None
        return None
    return Step(number, device, inputs, value, tensor, injected)


def check(steps, reports):
    first = {}  # for each executor, the causes that its root error may have
    halted = set()
    in_play = {step.injected for step in steps if step.injected}
    discarded = [Counter() for _ in reports]
    for step in steps:
        state = far.debug_info(step.tensor).state
        inherited = set().union(*(source.causes for source in step.inputs))
        if step.executor not in first:
            expected = {"failed"} if inherited or step.injected else {"ready"}
        elif (step.executor, step.device) in halted:
            expected = {"discarded"}
        else:
            expected = {"failed", "discarded"} if inherited or step.injected else {"ready", "discarded"}
        assert state in expected, step
        if state == "ready":
            np.testing.assert_array_equal(step.tensor.numpy(), step.value)
            continue
        with pytest.raises(errors.OutOfRangeError, match=state) as caught:
            step.tensor.numpy()
        blamed = caught.value.message.partition(";")[0]
        assert caught.value.op == "test.fail"
        assert caught.value.call_site is not None
        if step.executor not in first:
            first[step.executor] = inherited or {step.injected}
            assert blamed in first[step.executor]
        assert blamed in in_play
        step.causes = {blamed} if state == "failed" else in_play
        halted.add((step.executor, step.device))
        discarded[step.executor][step.device] += state == "discarded"
    for number, report in enumerate(reports):
        assert (report is None) == (number not in first)
        if report is not None:
            assert report.error.message in first[number]
            assert report.discarded == +discarded[number]
            assert report.unknown_ops == []


def run_program(context, rng):
    devices = [str(device) for device in context.devices()][:3]
    executors = [far.Executor() for _ in range(rng.randint(1, 3))]
    pool = [Step(0, device, [], np.arange(3.0), far.arange(3.0, device=device)) for device in devices]
    for round_number in range(6):
        steps = []
        for index in range(rng.randint(5, 40)):
            if step := issue(rng, executors, devices, pool, f"failure {round_number}.{index}"):
                steps.append(step)
                pool.append(step)
            if rng.random() < 0.1:
                context.check_alive(rng.choice(devices))  # varies how the ops fall into batches
        check(steps, [executor.clear_error() for executor in executors])
        good = [step for step in pool if not step.causes]
        pool = rng.sample(good, min(len(good), 6))
        for step in pool:
            step.inputs = []


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_follow_the_rules(pair, seed):
    run_program(pair, random.Random(seed))
    gc.collect(1)
    eventually(
        lambda: all(pair.worker_status(task).live_tensors == 0 for task in ("/task:0", "/task:1")) or gc.collect() < 0,
        "every tensor to be freed",
    )
