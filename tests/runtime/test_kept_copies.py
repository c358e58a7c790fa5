"""Implicit copies stay while there is room for them, and give way when there is not."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside import errors
from farside_server import Server

MIB = 1 << 20
SIZE = 6 * MIB


@pytest.fixture
def workers(fleet):
    return fleet.worker(), fleet.worker("--memory-limit", "32MiB")


def sources(count, device=W0):
    return [far.full(SIZE, value, dtype=far.uint8, device=device) for value in range(count)]


def use(x):
    with far.device(W1):
        return far.max(x)


@pytest.mark.parametrize("home", [W0, "/job:localhost"])
@pytest.mark.parametrize("call", [use, far.function(use)], ids=["eager", "traced"])
def test_more_than_a_worker_can_hold_is_used_there_in_turn(fleet, workers, home, call):
    fleet.connect(*workers)
    tensors = sources(10, home)
    assert [int(result) for result in [call(x) for x in tensors * 2]] == [*range(10)] * 2


def test_copies_stay_until_the_memory_is_needed_and_the_oldest_go_first(fleet, workers):
    context = fleet.connect(*workers)
    tensors = sources(4)

    def copied(order):
        before = context.worker_status(W0).peer_bytes_sent
        assert [int(use(tensors[n])) for n in order] == order
        return (context.worker_status(W0).peer_bytes_sent - before) // SIZE

    assert (copied([0, 1, 2, 3]), copied([2, 1, 3, 0])) == (4, 0)
    far.ones(2 * SIZE, dtype=far.uint8, device=W1).wait()
    assert (copied([1, 3, 0]), copied([2])) == (0, 1)
    assert int(far.max(far.ones(31 * MIB, dtype=far.uint8, device=W1))) == 1
    tensors.clear()
    eventually(lambda: context.worker_status(W1).live_tensors == 0, "the copies to die with their sources")


def test_an_idle_clients_copies_give_way_to_another_client(fleet, workers):
    fleet.connect(*workers)
    tensors = sources(4)
    assert [int(use(x)) for x in tensors] == [0, 1, 2, 3]
    with fleet.connect(*workers):
        assert int(far.max(far.asarray(np.ones(30 * MIB, np.uint8), device=W1))) == 1
    assert [int(use(x)) for x in tensors] == [0, 1, 2, 3]


def test_copies_give_way_though_the_connection_is_cut_just_then(fleet, gate, monkeypatch):
    monkeypatch.setattr("farside_server.sessions.worker._EVICTION_GRACE", 60)
    with Server(listen="127.0.0.1:0", memory_limit="32MiB") as server:
        proxy, held = fleet.proxy(SimpleNamespace(address=server.target)), gate()
        with fleet.connect(proxy) as context, far.device(W0):
            tensors = sources(4, "/job:localhost")
            assert [int(far.max(x)) for x in tensors] == [0, 1, 2, 3]
            held(far.ones(1))
            large = far.ones(20 * MIB, dtype=far.uint8)
            held.wait_until_entered()
            (session,) = server._worker.sessions()
            assert context.check_alive(W0)  # so both ops have arrived
            proxy.accepting = False
            proxy.cut()
            eventually(lambda: session.on_news is None, "the worker to notice the cut")
            held.open()
            eventually(lambda: session.recall._request, "the worker to ask for the copies")
            proxy.accepting = True
            assert int(far.max(large)) == 1


def test_a_copy_that_a_waiting_op_needs_is_not_given_up(fleet, workers, gate):
    fleet.connect(*workers)
    held, (x,) = gate(), sources(1)
    use(x + 0).wait()
    use(x).wait()
    held(far.ones(1, device=W1))
    result = use(x)
    with far.Executor(asynchronous=False), pytest.raises(errors.ResourceExhaustedError, match="--memory-limit"):
        far.ones(30 * MIB, dtype=far.uint8, device=W1)
    held.open()
    assert int(result) == 0


def test_copies_are_given_up_under_threads_that_use_and_write_their_sources(fleet, workers):
    fleet.connect(*workers)
    tensors, executor = [far.full(MIB, n, dtype=far.int16, device=W0) for n in range(30)], far.Executor()

    def work(seed):
        rng, results = random.Random(seed), []
        with executor:
            for n in rng.choices(range(30), k=40):
                if rng.random() < 0.1:
                    tensors[n][seed] = -1
                results.append((n, use(tensors[n])))
        return [(n, int(result)) for n, result in results]

    for thread in [in_thread(lambda seed=seed: work(seed)) for seed in range(3)]:
        assert all(n == result for n, result in thread.result())


def test_small_copies_are_given_up_many_at_a_time(fleet, monkeypatch):
    context = fleet.connect(fleet.worker("--memory-limit", "1MiB"))
    session, requests = context._state.roster.workers[0].session, []
    answer = session.give_up_copies
    monkeypatch.setattr(session, "give_up_copies", lambda wanted: (requests.append(wanted), answer(wanted)))
    tensors = [far.full(128, n) for n in range(1500)]
    with far.device(W0):
        total = far.asarray(0)
        for n, x in enumerate(tensors):
            total += far.max(x)
            if n % 50 == 0:
                total.wait()
    assert (int(total), 0 < len(requests) < 50) == (sum(range(1500)), True)
