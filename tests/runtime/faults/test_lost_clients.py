"""Clients that are killed, interrupted, forked or out of touch."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.harness import W0, eventually

import farside as far
from farside import errors

MIB = 1 << 20


def hoard(worker, keep_alive):
    """A client in a process of its own that holds 160 MiB on the worker, in tensors of several sizes."""
    program = f"""
import sys, farside as far
far.connect("{worker.address}", device="/job:worker", keep_alive={keep_alive})
tensors = [far.ones(1 << 12) for _ in range(2560)] + [far.ones(1 << 20) for _ in range(10)]
far.wait()
print(flush=True)
sys.stdin.read()
"""
    client = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert client.stdout.readline() == b"\n"
    return client


def test_a_killed_clients_memory_comes_back_when_its_lease_ends(fleet):
    worker = fleet.worker()
    context = fleet.connect(worker)
    idle = worker.resident()
    with hoard(worker, keep_alive=0.3) as client:
        assert worker.resident() > idle + 150 * MIB
        client.kill()
    eventually(lambda: context.worker_status(W0).live_bytes == 0, "the lease to expire")
    eventually(lambda: worker.resident() < idle + 20 * MIB, "the memory to go back to the system")


def test_a_client_that_is_out_of_touch_gives_way_to_one_that_needs_the_memory(fleet):
    worker = fleet.worker("--memory-limit", "200MiB")
    context = fleet.connect(worker, asynchronous=False)
    with hoard(worker, keep_alive=600) as client:
        with pytest.raises(errors.ResourceExhaustedError):
            far.ones(100 * MIB, dtype=far.uint8, device=W0)
        client.kill()
    eventually(lambda: context.worker_status(W0).clients == 1, "the worker to lose touch")
    assert context.worker_status(W0).live_bytes == 160 * MIB
    kept = far.ones(100 * MIB, dtype=far.uint8, device=W0)
    assert context.worker_status(W0).live_bytes == kept.size


def test_tensors_of_an_expired_lease_say_so(fleet):
    worker = fleet.worker()
    link, observer = fleet.link(worker), fleet.connect(worker)
    context = fleet.connect(link, keep_alive=0.1)
    x = far.ones(2, device=W0)
    x.wait()
    link.go_down()
    eventually(lambda: observer.worker_status(W0).live_tensors == 0, "the lease to expire")
    link.come_back()
    with pytest.raises(errors.UnavailableError, match="lease expired"):
        x.numpy()
    eventually(lambda: context.check_alive(W0), "a new session")
    assert far.ones(2, device=W0).tolist() == [1, 1]


def test_ctrl_c_at_random_moments_leaves_the_context_usable(_gated_workers):
    program = Path(__file__).parents[2] / "support" / "interrupted_client.py"
    addresses = [worker.address for worker in _gated_workers]
    result = subprocess.run([sys.executable, program, *addresses], capture_output=True, text=True)
    assert (result.stderr, result.stdout) == ("", "usable\n")


def test_use_after_a_fork_is_a_clear_error_and_the_parent_goes_on(_gated_workers):
    program = f"""
import os, sys, warnings, farside as far
warnings.simplefilter("ignore", DeprecationWarning)
context = far.connect("{_gated_workers[0].address}", device="/job:worker")
x = far.ones(2)
for _ in range(3):
    (x + x).wait()
if os.fork() == 0:
    for use in (lambda: x + x, x.numpy, context.wait, lambda: far.connect("{_gated_workers[0].address}")):
        try:
            use()
        except far.errors.FailedPreconditionError as error:
            print("spawn" in str(error), flush=True)
    del x
    sys.exit(0)
print(os.wait()[1], (x + x).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert (result.stdout, result.stderr) == ("True\n" * 4 + "0 [2.0, 2.0]\n", "")
