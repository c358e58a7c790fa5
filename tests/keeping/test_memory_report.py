"""`context.memory()`, and what an op that is refused memory says of it."""

import re
import sys
import threading

import numpy as np
import pytest
from support.harness import W0, W1, eventually, in_thread

import farside as far
from farside.errors import ResourceExhaustedError

MIB = 1 << 20


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def ones(mebibytes, device=W0):
    return far.full((mebibytes * MIB,), 1, dtype=far.uint8, device=device)


def test_each_buffer_is_put_down_to_one_line_or_holder(fleet):
    workers = fleet.workers(2)
    stranger = fleet.connect(*workers)
    theirs = ones(7)
    theirs.wait()
    context = fleet.connect(*workers)
    x, made = far.ones(4 * MIB, dtype=far.uint8, device=W0), here()
    x[0] = 2  # A write leaves it the line that made it, and a view adds nothing.
    view = far.reshape(x, (2, -1))
    several, looped = [x[: MIB // 2] + n for n in range(4)], here()
    variable, created = far.Variable(far.ones(3 * MIB, dtype=far.uint8, device=W1)), here()
    with far.device(W1):
        total, copied = far.sum(x), here()
    mesh = far.ones(12 * MIB, dtype=far.uint8, device=far.Mesh())
    for _ in range(3):
        sharded, stepped = mesh + 1, here()
    del mesh
    context.publish("five", ones(5, W1))
    far.wait()
    report = context.memory()
    rows = [(row.worker[-1], row.kind, row.where, row.count, row.nbytes / MIB) for row in report.rows]
    assert [row for row in rows if row[-1] >= 1] == [
        ("0", "other clients", "", 1, 7),
        ("0", "tensor", stepped, 1, 6),
        ("0", "tensor", made, 1, 4),
        ("0", "tensor", looped, 4, 2),
        ("1", "tensor", stepped, 1, 6),
        ("1", "published", "five", 1, 5),
        ("1", "kept copy", copied, 1, 4),
        ("1", "variable", created, 1, 3),
    ]
    for task in (W0, W1):
        assert sum(x.nbytes for x in report.rows if task.startswith(x.worker)) == context.worker_status(task).live_bytes
    assert re.search(rf"\n +4 MiB +1 +tensor +{re.escape(made)} +x, made = far\.ones", str(report))
    assert "/job:worker/replica:0/task:0 holds 19 MiB of " in report._repr_html_()
    assert [(row.kind, row.nbytes) for row in stranger.memory().rows][:2] == [
        ("other clients", 12 * MIB),
        ("tensor", 7 * MIB),
    ]
    del view, several, variable, total, sharded


def test_it_waits_for_no_op_and_charges_no_executor_for_anothers_tensor(pair, gate):
    for _ in range(9):  # so that the copy has the lower id
        far.ones(1, device=W0)
    x, made = far.ones(MIB, device=W0), here()
    held = gate()
    with far.Executor():
        held(x)
    held.wait_until_entered()
    assert (made, 8 * MIB) in [(row.where, row.nbytes) for row in pair.memory().rows]


@pytest.mark.thorough
def test_a_refusal_names_the_three_largest_lines_even_of_tensors_that_have_been_dropped(fleet, gate):
    context = fleet.connect(fleet.worker("--memory-limit", "64MiB"), device=W0)
    small = far.ones(MIB, dtype=far.uint8), here()
    many = [far.ones(8 << 10, dtype=far.uint8) for _ in range(1500)], here()
    second = far.ones(15 * MIB, dtype=far.uint8), here()
    first, line = far.ones(30 * MIB, dtype=far.uint8), here()
    far.wait()
    held = gate()
    held(small[0])
    result = far.concat([first, first])
    del first
    held.open()
    with pytest.raises(ResourceExhaustedError) as caught:
        result.wait()
    assert re.findall(r"([\d.]+) MiB \(made at (.*?:\d+)", str(caught.value)) == [
        ("30", line),
        ("15", second[1]),
        ("11.7", many[1]),
    ]
    assert "first, line = far.ones(" in str(far.clear_error())
    with pytest.raises(ResourceExhaustedError, match=re.escape(f"15 MiB (made at {second[1]}")):
        far.asarray(np.ones(50 * MIB, np.uint8))
    eventually(lambda: context.worker_status(W0).live_bytes < 30 * MIB, "the upload to leave nothing")


@pytest.mark.thorough
def test_looking_never_makes_a_write_copy_its_tensor(fleet):
    context = fleet.connect(fleet.worker("--memory-limit", "64MiB"), device=W0)
    x, done = ones(40), threading.Event()

    def look():
        while not done.is_set():
            context.memory()

    looking = in_thread(look)
    try:
        for n in range(30_000):
            x[n] = 2
        far.wait()
    finally:
        done.set()
        looking.result()
    assert int(far.sum(x[:30_000])) == 60_000
