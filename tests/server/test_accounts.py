"""What the budget counts, what counting costs, and the memory that the machine has left."""

import gc
import random
import subprocess
import sys

import numpy as np
import pytest
from support.harness import W0, eventually

import farside as far
from farside import errors
from farside.core import cgroups
from farside_server import Server
from farside_server.execution import ledger, machine

MIB = 1 << 20


@pytest.mark.parametrize("seed", range(5))
def test_the_ledger_agrees_with_a_full_count(seed):
    rng, book, values = random.Random(seed), ledger.Ledger(), []
    for _ in range(500):
        if values and rng.random() < 0.45:
            values.pop(rng.randrange(len(values)))
        else:
            values.append(rng.choice(values)[1:] if values and rng.random() < 0.4 else np.empty(rng.randrange(50)))
            lacking = book.lacks(values[-1])
            assert book.add(values[-1]) == lacking
        assert book.read()[1] == sum({id(owner): owner.nbytes for owner in map(ledger.buffer_of, values)}.values())


@pytest.mark.parametrize("kind", ["tensors", "variables", "tensors that are replaced in turn"])
def test_near_the_limit_an_op_does_not_recount_what_is_alive(monkeypatch, kind):
    counted, buffer_of = [], ledger.buffer_of
    monkeypatch.setattr(ledger, "buffer_of", lambda value: counted.append(0) or buffer_of(value))
    with Server(listen="127.0.0.1:0", memory_limit=2500 * 1000) as server, far.connect(server.target, device=W0):
        live = [far.Variable(far.ones(128)) if kind == "variables" else far.ones(128) for _ in range(2000)]
        x = far.ones(128)
        assert server._worker.status().memory_limit * 0.97 < 2001 * (1024 + 200)
        (x + x).wait()
        server._worker.status()
        counted.clear()
        for n in range(3000):
            x = x + 1
            if "replaced" in kind:
                live[n % 2000] = x
        assert (x.tolist(), len(counted) <= 2 * 3000) == ([3001] * 128, True)
        with pytest.raises(errors.ResourceExhaustedError):
            far.ones(128 * 200).wait()
        far.clear_error()


def test_a_variable_counts_the_value_that_it_has_now(fleet):
    context = fleet.connect(fleet.worker("--memory-limit", "32MiB"), device=W0, asynchronous=False)
    variable = far.Variable(far.zeros(10 * MIB, dtype=far.uint8))
    for change in (lambda: variable.assign(variable + 1), lambda: (variable[...].reshape(-1), variable.assign_add(1))):
        change()
        eventually(lambda: context.worker_status(W0).live_bytes == 10 * MIB, "only the variable to be left")
        with pytest.raises(errors.ResourceExhaustedError):
            far.ones(24 * MIB, dtype=far.uint8)


@pytest.fixture(params=["machine", "cgroup 1", "cgroup 2"])
def leave_free(request, monkeypatch, tmp_path):
    """Makes the system report that this many MiB of 1,024 can be had, 100 of them from the page cache."""
    group = tmp_path / ("memory/job" if request.param == "cgroup 1" else "job")
    (group / "step").mkdir(parents=True)
    (tmp_path / "membership").write_text("4:memory:/job/step\n" if request.param == "cgroup 1" else "0::/job/step\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(machine.Machine, "_claims_of_others", lambda self: [])  # those of tests that run beside this

    def leave(free):
        usage, cache = str((1124 - free) * MIB), f"active_file {40 * MIB}\ninactive_file {60 * MIB}\n"
        files = {
            "machine": {"../meminfo": f"MemTotal:  1048576 kB\nMemFree: 1 kB\nMemAvailable:  {free << 10} kB\n"},
            "cgroup 1": {
                "memory.limit_in_bytes": str(1024 * MIB),
                "memory.usage_in_bytes": usage,
                "memory.stat": "active_file 0\n" + "".join(f"total_{line}" for line in cache.splitlines(True)),
            },
            "cgroup 2": {
                "memory.max": str(1024 * MIB),
                "step/memory.max": "max",
                "memory.current": usage,
                "memory.stat": cache,
            },
        }
        for name, text in files[request.param].items():
            (group / name).write_text(text)

    leave(1000)
    return leave, "the machine" if request.param == "machine" else "the worker's cgroup"


def test_what_the_system_cannot_give_is_refused_below_the_limit(leave_free):
    leave, name = leave_free
    with Server(listen="127.0.0.1:0", memory_limit=768 * MIB) as server:
        context = far.connect(server.target, device=W0, asynchronous=False)
        with context:
            kept = far.ones(2 * MIB, dtype=far.uint8)
            leave(110)
            for attempt in (lambda: far.ones(50 * MIB, dtype=far.uint8), lambda: far.asarray(np.ones(7 * MIB))):
                with pytest.raises(errors.ResourceExhaustedError, match=f"{name} has only 4. MiB to spare, of 1 GiB"):
                    attempt()
            assert far.ones(40 * MIB, dtype=far.uint8).shape == (40 * MIB,)
            leave(40)
            assert [int(far.sum(kept[:1000] + n)) for n in range(200)] == [1000 * (1 + n) for n in range(200)]
            leave(1000)
            assert far.ones(50 * MIB, dtype=far.uint8).shape == (50 * MIB,)


def test_a_claim_is_seen_by_other_workers_until_it_or_its_process_ends(monkeypatch):
    key, size = str(random.SystemRandom().getrandbits(40)), 1024 * MIB
    pools = f"lambda: [machine.Pool('the machine', '{key}', {size}, {size})]"
    monkeypatch.setattr(machine, "pools", eval(pools))
    program = (
        f"from farside_server.execution import machine; machine.pools = {pools}; own = machine.Machine()\n"
        f"while True: print(own.claim(0, int(input()) * {MIB}).spare, flush=True)"
    )
    own = machine.Machine()
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True, bufsize=1) as other:

        def theirs(mebibytes):
            print(mebibytes, file=other.stdin)
            return int(other.stdout.readline()) // MIB

        try:
            assert (theirs(600), own.claim(0, 600 * MIB).spare // MIB, theirs(600)) == (360, -240, -240)
            assert (own.claim(0).contested // MIB, theirs(600), theirs(0), own.claim(0).contested) == (600, 360, 960, 0)
            theirs(600)
        finally:
            other.kill()
    assert own.claim(0).contested == 0


def test_pages_that_were_never_touched_are_claimed(monkeypatch):
    monkeypatch.setattr(machine, "pools", lambda: [machine.Pool("the machine", "1", 1 << 50, 1 << 50)])
    own = machine.Machine()
    assert own.claim(MIB).spare - own.claim(1 << 40).spare > 1 << 39
    own.claim(0)


def test_dead_executors_leave_no_signatures_and_are_not_looked_at():
    with Server(listen="127.0.0.1:0") as server, far.connect(server.target, device=W0) as context:
        executors, results = [far.Executor() for _ in range(100)], []
        for number, executor in enumerate(executors):
            with executor:
                results.append(far.full(2, number) + 1)
        context.wait()
        del executors, executor
        gc.collect()
        (session,) = server._worker.sessions()
        eventually(lambda: not any(runner._plans for runner in session.runners), "the signatures to go")
        eventually(lambda: float(far.ones(())) and len(session.runners.active) <= 3, "the idle queues to be set aside")
        assert [result.tolist() for result in results] == [[number + 1] * 2 for number in range(100)]
        for executor in [far.Executor() for _ in range(90)]:
            with executor:
                assert (results[5] + 1).tolist() == [7, 7]
        assert len(session.runners) <= 101
        results.clear()
        eventually(lambda: context.worker_status(W0).live_tensors == 0, "tensors of dead executors to be freed")


def test_what_the_allocator_keeps_of_freed_tensors_stays_near_the_limit(fleet):
    worker = fleet.worker("--memory-limit", "160MiB")
    fleet.connect(worker, device=W0)
    idle, executors, pins = worker.resident(), [far.Executor() for _ in range(8)], []
    for executor in executors:  # each has a thread, to which glibc would give a heap of its own
        with executor:
            far.ones(16 * MIB, dtype=far.uint8).wait()  # after which it keeps smaller blocks when they are freed
            blocks = []
            for _ in range(18):
                blocks.append(far.ones(8 * MIB, dtype=far.uint8))
                pins.append(far.ones(10_000))
            blocks.clear()
            far.ones(140 * MIB, dtype=far.uint8).wait()
            far.ones(1).wait()
    assert worker.peak() - idle < (160 + 64) * MIB, (worker.peak() - idle) / MIB
