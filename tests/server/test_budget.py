"""The budget refuses only a shortage that is real, however its users' threads are interleaved."""

import numpy as np
import pytest
from support.harness import eventually, in_thread

from farside import errors
from farside_server.execution.memory import MemoryBudget
from farside_server.execution.outflow import Item

MIB = 1 << 20


@pytest.fixture
def budget():
    return MemoryBudget(33 * MIB, list, recall_copies=lambda *_: False, evict_client=lambda _: False, on_host=False)


def made(budget, mib):
    budget.reserve(mib * MIB, b"")
    array = np.empty(mib * MIB, np.uint8)
    budget.settle(mib * MIB, [array])
    return array


def test_a_result_is_counted_once_from_its_reservation_until_it_is_freed(budget):
    arrays = [made(budget, 8) for _ in range(4)]
    assert budget.live_bytes() == 32 * MIB
    with pytest.raises(errors.ResourceExhaustedError, match="holds 32 MiB"):
        made(budget, 8)
    arrays.pop()
    assert made(budget, 8).nbytes == 8 * MIB


def test_an_op_waits_if_only_a_send_and_another_op_together_will_make_room(budget):
    kept, item, waiting = made(budget, 16), Item(1, 1, 0, made(budget, 8), None), []
    budget.outflow.add(item)
    budget.reserve(8 * MIB, b"")
    thread = in_thread(lambda: budget.reserve(16 * MIB, b"", lambda: waiting.append(True)))
    eventually(lambda: waiting or thread.done(), "the op to wait")
    budget.settle(8 * MIB)
    budget.outflow.done([item])
    thread.result()
    assert budget.live_bytes() == kept.nbytes
