"""A fast sender, and a slow link or a slow receiver: the work waits, and no worker passes its limit."""

import numpy as np
import pytest
from harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors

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
        self.context._cluster.links[1].peer_address = self.link.address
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
    eventually(lambda: executor._pipeline.signal._waiters or thread.done(), "the client to wait")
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
    context._cluster.links[1].peer_address = link.address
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
