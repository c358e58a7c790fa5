"""Blocks that do not end innermost first, as when a suspended generator holds one."""

import asyncio
import contextlib
import itertools
import random

import pytest
from support.harness import W0, W1, in_thread

import farside as far
from farside.runtime.scopes import SCOPE

CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def holding(manager):
    """A generator that is suspended inside a block."""

    def generator():
        with manager:
            yield

    next(suspended := generator())
    return suspended


def where():
    return str(far.ones(1).device)


def test_a_generator_that_ends_inside_a_block_leaves_that_block_in_force(context):
    x, generator = far.ones(1, device=W1), holding(far.device(W1))
    with far.device(W0):
        generator.close()
        assert where() == str((x + x).device) == W0
    assert where() == CLIENT


def test_a_tape_stops_recording_at_the_end_of_its_block(context):
    x = far.asarray(3.0, device=W0)
    with far.GradientTape(persistent=True) as tape:
        tape.watch(x)
        generator = holding(far.device(W1))
        inside = x * x
    outside = inside * x
    assert (float(tape.gradient(inside, x)), tape.gradient(outside, x), where()) == (6, None, W1)
    generator.close()
    assert where() == CLIENT


def test_the_fast_path_notices_a_block_that_ended_out_of_turn(context):
    x, generator = far.ones(1, device=W0), holding(first := far.Executor())
    with far.placement_policy("silent"):
        for _ in range(3):
            x = x + x
        generator.close()
        x = x + x
    assert x._h.epoch.sequencer is not first._state.sequencer
    assert x.tolist() == [16]


def test_one_object_may_be_entered_by_a_generator_and_by_its_caller(context):
    shared = far.device(W0)
    generator = holding(shared)
    with far.device(W1):
        with shared:
            generator.close()
            assert where() == W0
        assert where() == W1


def test_a_generator_that_ends_on_another_thread_changes_only_the_thread_that_began_it(context):
    generator = holding(far.device(W1))

    def close():
        with far.device(W0):
            generator.close()
            return where()

    with far.placement_policy("explicit"):
        assert in_thread(close).result() == W0
        assert (where(), context.placement) == (CLIENT, "explicit")
    assert where() == CLIENT


def test_a_generator_may_end_inside_a_trace(context):
    generator = holding(far.device(W1))
    assert far.function(lambda x: generator.close() or x + 1)(far.ones(1)).tolist() == [2]
    assert where() == CLIENT


def test_a_task_keeps_the_scope_that_it_was_made_in(context):
    async def later():
        return where()

    async def main():
        with far.device(W1):
            task = asyncio.create_task(later())
        return where(), await task

    assert asyncio.run(main()) == (CLIENT, W1)


def test_generators_that_take_turns_leave_nothing_behind(context):
    def batches(device):
        while True:
            with far.device(device):
                yield where()

    with far.placement_policy("silent"), contextlib.closing(batches(W0)) as a, contextlib.closing(batches(W1)) as b:
        assert set(itertools.islice(zip(a, b, strict=True), 100)) == {(W0, W1)}
        assert [len(SCOPE.get().parent.parent.inner), SCOPE.get().parent.parent.changes] == [1, {"policy": "silent"}]


@pytest.mark.parametrize("seed", range(10))
def test_blocks_of_every_kind_may_end_in_any_order(context, seed):
    rng, parallel, executor, open_blocks = random.Random(seed), far.ParallelDevice([W0, W1]), far.Executor(), []
    for _ in range(60):
        if open_blocks and rng.random() < 0.45:
            open_blocks.pop(rng.randrange(len(open_blocks)))[0].close()
        else:
            name, policy, tape = rng.choice([W0, W1]), rng.choice(["warn", "explicit"]), far.GradientTape()
            manager, kind, value = rng.choice(
                [
                    (far.device(name), "device", name),
                    (parallel, "device", str(parallel)),
                    (far.placement_policy(policy), "policy", policy),
                    (executor, "executor", executor),
                    (tape, "tape", tape),
                ]
            )
            open_blocks.append((holding(manager), kind, value))
        expected = dict.fromkeys(("device", "policy", "executor", "tape"), ())
        for _, kind, value in open_blocks:
            expected[kind] = (value, *expected[kind])
        assert where() == (*expected["device"], CLIENT)[0]
        assert context.placement == (*expected["policy"], "silent")[0]
        assert (SCOPE.get().executors, SCOPE.get().interceptors) == (expected["executor"], expected["tape"])
    for generator, *_ in open_blocks:
        generator.close()
    assert where() == CLIENT
