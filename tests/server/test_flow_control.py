"""A fast sender, and a slow link or a slow receiver: the work waits, and no worker passes its limit."""

import gc
import random

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside.graph.exchange import Room, by_device
from farside.graph.ops import RECEIVE, SEND
from farside.graph.program import Node, Program
from farside.ops.table import OPS

MIB = 1 << 20
SIZE = 8 * MIB
LIMIT = 64 * MIB
OVERHEAD = 48 * MIB  # gRPC's buffers, shared memory, and what the allocator keeps


class Setting:
    """Two workers with a limit. What the first sends to the second goes through a proxy."""

    def __init__(self, fleet, *flags):
        self.workers = fleet.workers(2, "--memory-limit", LIMIT, *flags)
        self.context = fleet.connect(*self.workers)
        self.link = fleet.proxy(self.workers[1])
        self.context._state.roster.workers[1].peer_address = self.link.address
        far.ones(MIB, device=W0).to_device(W1).wait()
        self._idle = [worker.resident() for worker in self.workers]

    def live_bytes(self, device):
        return self.context.worker_status(device).live_bytes

    def check_peaks(self):
        for worker, idle in zip(self.workers, self._idle, strict=True):
            assert worker.peak() - idle < LIMIT + OVERHEAD


@pytest.fixture
def setting(fleet):
    return Setting(fleet)


def make(value, device=W0):
    return far.full(SIZE, value, dtype=far.uint8, device=device)


def running(work):
    """Run work on a thread and an executor of its own. Gives the thread once it is waiting for a worker."""
    executor = far.Executor()

    def run():
        with executor:
            result = work()
            far.wait()
            return result

    thread = in_thread(run)
    eventually(lambda: executor._state.sequencer.signal._waiters or thread.done(), "the client to wait")
    thread.executor = executor
    return thread


def relay(count=30):
    total = far.zeros((), dtype=far.int64, device=W1)
    for value in range(count):
        total = total + far.max(make(value).to_device(W1))
    return total


def test_what_waits_to_be_sent_is_counted_and_bounded(setting):
    setting.link.flowing.clear()
    sending = running(relay)
    eventually(lambda: setting.live_bytes(W0) >= 2 * SIZE, "the sender to count what it holds")
    setting.link.flowing.set()
    assert int(sending.result()) == sum(range(30))
    setting.check_peaks()
    eventually(lambda: setting.live_bytes(W0) == 0, "what was sent to be freed")


def fill_the_sender(fleet):
    """Executors that together send more than the sender can hold, down a link that has stalled."""
    sender, receiver = fleet.worker("--memory-limit", LIMIT), fleet.worker()
    context, link = fleet.connect(sender, receiver), fleet.proxy(receiver)
    context._state.roster.workers[1].peer_address = link.address
    link.flowing.clear()
    threads = [running(lambda: relay(4)) for _ in range(6)]
    eventually(lambda: context.worker_status(W0).live_bytes > LIMIT - 2 * SIZE, "the sender to fill up")
    return context, link, receiver, threads


def test_an_op_waits_for_memory_that_sends_will_free(fleet):
    context, link, _, threads = fill_the_sender(fleet)
    assert context.worker_status(W0).live_bytes <= LIMIT
    link.flowing.set()
    assert [int(thread.result()) for thread in threads] == [6] * 6


def test_an_op_that_waits_for_memory_can_be_cancelled(fleet):
    _, link, _, threads = fill_the_sender(fleet)
    with far.Executor() as executor:
        waiting = far.ones(3 * SIZE, dtype=far.uint8, device=W0)
        executor.cancel()
        assert executor.clear_error(timeout=10).discarded == {W0: 1}
        assert far.debug_info(waiting).state == "discarded"
    link.flowing.set()
    assert [int(thread.result()) for thread in threads] == [6] * 6


def test_a_lost_receiver_frees_what_waited_for_it(fleet):
    context, link, receiver, threads = fill_the_sender(fleet)
    waiting = far.max(far.ones(2 * SIZE, dtype=far.uint8, device=W0))
    receiver.kill()
    link.close()
    assert int(waiting) == 1
    for thread in threads:
        with pytest.raises(errors.UnavailableError):
            thread.result()
        thread.executor.clear_error()
    assert context.worker_status(W0).live_bytes <= LIMIT


def step(total, value):
    return total + far.max((make(0) + value).to_device(W1))


def in_a_loop(total):
    traced = far.function(step)
    for value in range(30):
        total = traced(total, np.uint8(value))
    return total


@far.function
def unrolled(total):
    for value in range(30):
        total = step(total, value)
    return total


def masked(total):
    traced = far.function(lambda total, value: total + far.max((x := make(0) + value)[x < 99].to_device(W1)))
    for value in range(30):
        total = traced(total, np.uint8(value))
    return total


@pytest.mark.parametrize("slow", ["receiver", "link"])
@pytest.mark.parametrize("program", [in_a_loop, unrolled, masked])
@pytest.mark.thorough
def test_a_traced_function_does_not_run_ahead(setting, gate, program, slow):
    held = gate()
    if slow == "link":
        held.open()
        setting.link.flowing.clear()
    calls = running(lambda: program(held(far.zeros((), dtype=far.int64, device=W1))))
    eventually(lambda: setting.live_bytes(W0 if slow == "link" else W1) >= SIZE or slow == "link", "a value to wait")
    held.open()
    setting.link.flowing.set()
    assert int(calls.result()) == sum(range(30))
    setting.check_peaks()


def test_a_function_keeps_values_on_their_sender_until_they_are_needed(fleet):
    fleet.connect(fleet.worker(), fleet.worker("--memory-limit", LIMIT))

    @far.function
    def backwards():
        made = [make(value) for value in range(12)]
        return sum(far.max(x.to_device(W1)) for x in reversed(made))

    assert int(backwards()) == sum(range(12))


def test_a_function_takes_large_values_from_several_senders_in_turn(fleet):
    context = fleet.connect(fleet.worker("--memory-limit", LIMIT), fleet.worker("--devices", 4))

    @far.function
    def gather():
        made = [far.full(3 * SIZE, n, dtype=far.uint8, device=device) for n, device in enumerate(context.devices()[1:])]
        return sum(far.max(x.to_device(W0)) for x in reversed(made))

    assert int(gather()) == 6


def test_a_function_does_not_keep_more_on_a_sender_than_it_can_hold(fleet):
    fleet.connect(fleet.worker("--memory-limit", LIMIT), fleet.worker("--memory-limit", 4 * LIMIT))

    @far.function
    def joined():
        made = [make(value) for value in range(15)]
        with far.device(W1):
            return far.max(far.concat(made))

    assert int(joined()) == 14


def test_a_function_counts_what_it_has_received(setting):
    @far.function
    def hoard():
        arrived = [make(value).to_device(W1) for value in range(12)]
        return sum(far.max(x) for x in arrived)

    with pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
        hoard().wait()
    far.clear_error()
    setting.check_peaks()


def test_small_slices_do_not_keep_what_a_function_has_dropped(setting):
    @far.function
    def corners():
        return sum(make(value)[:2].to_device(W1) for value in range(30)) // 1

    setting.link.flowing.clear()
    calls = running(corners)
    setting.link.flowing.set()
    assert calls.result().tolist() == [sum(range(30)) % 256] * 2
    setting.check_peaks()


@pytest.mark.parametrize("traced", [None, "each step", "all steps"])
def test_a_broadcast_does_not_run_ahead(setting, gate, traced):
    held, parallel = gate(), far.ParallelDevice([W0, W1])

    def one(total, value):
        return total + far.max(far.broadcast(make(0, parallel) + value, source=0))

    def everything(total):
        for value in range(20):
            total = each(total, np.uint8(value))
        return total

    each = far.function(one) if traced == "each step" else one
    program = far.function(everything) if traced == "all steps" else everything
    zero = far.zeros((), dtype=far.int64)
    calls = running(lambda: program(parallel.pack([zero, held(zero.to_device(W1))])))
    eventually(lambda: setting.live_bytes(W1) >= SIZE, "a value to wait")
    held.open()
    assert [int(total) for total in parallel.unpack(calls.result())] == [sum(range(20))] * 2
    setting.check_peaks()


def test_one_device_of_a_worker_does_not_run_ahead_of_another(fleet, gate):
    context, held = fleet.connect(fleet.worker("--memory-limit", LIMIT, "--devices", 2)), gate()
    first, second = context.devices()

    def program():
        total = held(far.zeros((), dtype=far.int64, device=second))
        for value in range(30):
            total = total + far.max(make(value, first).to_device(second))
        return total

    calls = running(program)
    eventually(lambda: context.worker_status(first).live_bytes >= SIZE, "a value to wait")
    held.open()
    assert int(calls.result()) == sum(range(30))


def test_tensors_that_take_most_of_the_limit_pass_back_and_forth(fleet):
    fleet.connect(*fleet.workers(2, "--memory-limit", LIMIT))
    x = far.ones(36 * MIB, dtype=far.uint8, device=W0)
    for device in [W1, W0] * 8:
        x = x.to_device(device)
    assert int(far.max(x)) == 1
    parallel = far.ParallelDevice([W0, W1])
    x = far.ones(19 * MIB, dtype=far.uint8, device=parallel)
    for _ in range(7):
        x = far.all_reduce(x)
    assert [int(part) for part in parallel.unpack(far.max(x))] == [128, 128]


def test_a_tensor_that_comes_early_waits_for_the_ops_that_make_room(setting, gate):
    held, large = gate(), far.ones(LIMIT - SIZE // 2, dtype=far.uint8, device=W1)
    held(large[0])
    held.wait_until_entered()
    del large
    before, copy = setting.link.carried, make(7).to_device(W1)
    eventually(lambda: setting.link.carried > before + 100, "the sender to call")
    setting.context.check_alive(W1)
    held.open()
    assert int(far.max(copy)) == 7


def test_a_send_that_fails_keeps_no_memory(fleet):
    sender, receiver = fleet.worker("--memory-limit", LIMIT), fleet.worker()
    context = fleet.connect(sender, receiver, asynchronous=False, heartbeat_timeout=1)
    context._state.roster.workers[1].peer_address = fleet.free_address()
    with pytest.raises(errors.UnavailableError):
        make(1).to_device(W1)
    gc.collect()
    eventually(lambda: context.worker_status(W0).live_bytes == 0, "the sender to let go")


@pytest.mark.parametrize("seed", range(100))
def test_the_parts_of_a_function_never_wait_for_each_other_nor_pass_the_window(seed):
    """Random programs are divided, and their parts run in a random order, with no network."""
    rng, specs, nodes, window = random.Random(seed), {}, [], 100
    for value in range(rng.randint(2, 30)):
        inputs = tuple(rng.sample(range(value), min(value, rng.randint(0, 2))))
        specs[value] = far.TensorSpec([rng.choice([1, 30, 60, 150])], far.uint8)
        nodes.append(Node(OPS["add"], inputs, {}, (value,), device=rng.choice("abc")))
    parts = by_device(Program([], {}, nodes, [], specs), nodes, set(), lambda device: Room(window, 1 << 40))
    todo, waiting, ran = [list(part.nodes) for part in parts.values()], [{} for _ in parts], []
    while any(todo):
        ready = [n for n, part in enumerate(todo) if part]
        n = rng.choice([n for n in ready if todo[n][0].op is not RECEIVE or todo[n][0].attrs["slot"] in waiting[n]])
        node = todo[n].pop(0)
        if node.op is SEND:
            inbox = waiting[node.attrs["peer"]]
            inbox[node.attrs["slot"]] = specs[node.inputs[0]].nbytes if node.inputs[0] in specs else 0
            assert sum(inbox.values()) <= max(window, 150) + 2 * 150  # beyond it, only the inputs of one node
        elif node.op is RECEIVE:
            del waiting[n][node.attrs["slot"]]
        else:
            ran += node.outputs
    assert sorted(ran) == list(specs) and not any(waiting)
