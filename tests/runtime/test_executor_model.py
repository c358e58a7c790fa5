"""Random programs with injected failures, on several devices and executors, against a sequential model.

The model runs every op in issue order with NumPy. The rules leave one thing open: an op issued after a failure, on
another device, may have run or been discarded. So the model says which outcomes are allowed, and the check then holds
the rest of the program to the outcome that the runtime chose.

A second kind of program has threads that write at once, through views and traced functions, to rows of their own in
shared tensors. Each thread's rows then have one right value, however the threads interleave.
"""

import contextlib
import gc
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import eventually, in_thread

import farside as far
from farside import errors


@dataclass(eq=False)
class Step:
    executor: int
    device: str
    inputs: list
    value: np.ndarray
    tensor: far.Tensor | None = field(repr=False)  # None if the call met its executor's error
    injected: str | None = None
    causes: set = field(default_factory=set)  # empty if it ran; else the failures that it may blame


@far.function
def difference(a, b):
    return a - far.flip(b)


def issue(rng, executors, devices, pool, label):
    """One random op, or None if it was refused and left its executor as it was."""
    number, device = rng.randrange(len(executors)), rng.choice(devices)
    a, b = rng.choice(pool), rng.choice(pool)
    kinds = ["add", "add", "scale", "negate", "write", "fail", "add", "traced", "view"]
    kind, scalar, injected = rng.choice(kinds), rng.random(), None
    if kind == "fail" and rng.random() < 0.6:
        kind = "add"
    inputs, device = [a, b] if kind in ("add", "traced") else [a], a.device if kind == "view" else device
    try:
        with executors[number], far.device(device):
            if kind == "add":
                tensor, value = a.tensor + b.tensor, a.value + b.value
            elif kind == "scale":
                tensor, value = a.tensor * scalar, a.value * scalar
            elif kind == "traced":
                tensor, value = difference(a.tensor, b.tensor), a.value - b.value[::-1]
            elif kind == "view":
                tensor, value = a.tensor[::-1], a.value[::-1]
            elif kind == "negate":
                tensor, value = -a.tensor, -a.value
            elif kind == "write":
                tensor, value = far.execute("add", a.tensor, np.full(3, scalar)), a.value + scalar
            else:
                tensor, value, injected = fail(a.tensor, label), a.value, label
    except errors.OutOfRangeError:
        if executors[number].error is not None:
            return Step(number, device, inputs, a.value, None)
        assert any(far.debug_info(step.tensor).state in ("failed", "discarded") for step in inputs)
        return None
    return Step(number, device, inputs, value, tensor, injected)


def check(steps, reports):
    first = {}  # for each executor, the causes that its root error may have
    halted = set()
    in_play = {step.injected for step in steps if step.injected}
    discarded = [Counter() for _ in reports]
    for step in steps:
        inherited = set().union(*(source.causes for source in step.inputs))
        if step.tensor is None:  # The error may be its own: the copy of a bad input can fail before the call ends.
            first.setdefault(step.executor, inherited)
            continue
        state = far.debug_info(step.tensor).state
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
                pool += [] if step.tensor is None else [step]
            if rng.random() < 0.1:
                context.check_alive(rng.choice(devices))  # varies how the ops fall into batches
        check(steps, [executor.clear_error() for executor in executors])
        good = [step for step in pool if not step.causes]
        pool = rng.sample(good, min(len(good), 6))
        for step in pool:
            step.inputs = []


@pytest.mark.filterwarnings("ignore:.* keeps being retraced")
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_follow_the_rules(pair, seed):
    run_program(pair, random.Random(seed))
    check_all_freed(pair)


THREADS, ROWS, COLUMNS = 3, 4, 4
PRIME = 10_007


def mix(target, source):
    target += source[::-1]
    target %= PRIME


def mix_own_rows(whole, source, first):
    mix(whole[first::THREADS], source)


def by_way_of(source, device):
    return (source.to_device(device) if isinstance(source, far.Tensor) else source) * 3 % PRIME


def random_view(rng, pair, first):
    """The same view of a tensor and of its model, within one thread's rows, by one of several routes."""
    keys = rng.choice(
        [[np.s_[first::THREADS]], [np.s_[:, :], np.s_[first::THREADS]], [np.s_[first:], np.s_[::THREADS]]]
    )
    for key in keys + rng.choice([[], [np.s_[::-1]], [np.s_[:, ::-1], np.s_[...]]]):
        pair = [x[key] for x in pair]
    return pair


def write_at_random(rng, first, shared, devices, traced):
    """One thread's program. Each step is done to tensors and to arrays, and older views have to keep up."""
    views = [random_view(rng, pair, first) for pair in shared]
    for _ in range(25):
        views[rng.randrange(len(views))] = random_view(rng, rng.choice(shared), first)
        (target, source), whole = rng.choices(views, k=2), rng.choice(shared)
        kind, row, device = rng.randrange(7), rng.randrange(ROWS), rng.choice(devices)
        for side, run in enumerate((traced.get, lambda function: function)):
            if kind == 0:
                target[side][row] = source[side][0] + row
            elif kind == 1:
                mix(target[side], source[side] + 1)
            elif kind == 2:
                run(mix)(target[side], source[side] + 2)
            elif kind == 3:
                run(mix_own_rows)(whole[side], source[side] + 3, first)
            elif kind == 4:
                target[side][...] = run(by_way_of)(source[side], device)
            elif kind == 5:
                target[side][target[side] % 3 == 0] = row
        if kind == 6:  # a failure on another executor touches none of it
            with far.Executor(asynchronous=False), pytest.raises(errors.OutOfRangeError):
                fail(source[0])
        if rng.random() < 0.2:
            np.testing.assert_array_equal(target[0].numpy(), target[1])


def run_threads(context, rng):
    devices = [str(device) for device in context.devices()][:3]
    arrays = [np.arange(THREADS * ROWS * COLUMNS).reshape(-1, COLUMNS) * n for n in (1, 2, 3)]
    shared = [(far.asarray(array, device=rng.choice([*devices, "/job:localhost"])), array) for array in arrays]
    traced = {function: far.function(function) for function in (mix, mix_own_rows, by_way_of)}
    executors = [contextlib.nullcontext(), far.Executor(), far.Executor(asynchronous=False)]

    def start(first, seed, executor):
        def work():
            with executor:
                write_at_random(random.Random(seed), first, shared, devices, traced)

        return in_thread(work)

    for thread in [start(first, rng.random(), rng.choice(executors)) for first in range(THREADS)]:
        thread.result()
    for tensor, array in shared:
        np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.filterwarnings("ignore:.* keeps being retraced")
@pytest.mark.parametrize("seed", range(12))
def test_threads_that_write_through_views_and_traces_lose_nothing(pair, seed):
    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        run_threads(pair, random.Random(seed))
    finally:
        sys.setswitchinterval(interval)
    check_all_freed(pair)


def check_all_freed(pair):
    gc.collect(1)
    eventually(
        lambda: all(pair.worker_status(task).live_tensors == 0 for task in ("/task:0", "/task:1")) or gc.collect() < 0,
        "every tensor to be freed",
    )
