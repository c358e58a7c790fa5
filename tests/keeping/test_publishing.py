"""Tensors that outlive their client under a name."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import W0, W1, eventually, in_thread
from support.interrupts import at_boundary

import farside as far
import farside.numpy as fnp
from farside.errors import (
    DTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    ResourceExhaustedError,
    UnavailableError,
)


@pytest.fixture
def names(pair):
    yield pair
    far.clear_error()
    for name in pair.published():
        pair.unpublish(name)


def test_another_client_finds_them_where_they_were_and_nothing_travels(names, _gated_workers):
    data = np.arange(1 << 18).reshape(-1, 4)
    addresses = [worker.address for worker in _gated_workers]
    with far.connect({"other": addresses[::-1]}) as first:
        mesh = far.Mesh(gather="refuse")
        first.publish("split", far.shard(data, mesh, 1, sizes=[1, 3]))
        first.publish("everywhere", far.shard(data[:2], mesh, None))
        first.publish("array", fnp.asarray(data, device="/job:other/task:0/device:CPU:1")[5:])
        first.publish("variable", far.Variable(far.ones((), dtype=far.bfloat16, device=mesh.devices[1])))
    assert names.published() == ["array", "everywhere", "split", "variable"]
    before = names.traffic().bytes_received + sum(names.worker_status(task).peer_bytes_sent for task in (W0, W1))
    split, everywhere, array, variable = map(names.lookup, ["split", "everywhere", "array", "variable"])
    far.wait()
    after = names.traffic().bytes_received + sum(names.worker_status(task).peer_bytes_sent for task in (W0, W1))
    assert after - before < 8192
    assert [str(device) for device in split.device.devices] == [W1, W0] and "refuse" in repr(split.device)
    assert (far.layout(split).axis, far.layout(split).sizes, far.layout(everywhere).axis) == (1, (1, 3), None)
    assert everywhere.device is split.device
    np.testing.assert_array_equal((split + everywhere[1]).numpy(), data + data[1])
    assert type(array) is fnp.ndarray and str(array.device) == W1[:-1] + "1" and array[0].tolist() == data[5].tolist()
    assert type(variable) is far.Tensor and variable.dtype == far.bfloat16 and float(variable) == 1


def test_a_name_keeps_the_value_that_it_was_given_until_it_is_given_another(names):
    before = [names.worker_status(task).live_bytes for task in (W0, W1)]
    x = far.zeros(1 << 17, device=W0)
    names.publish("x", x)
    x += 1
    found = names.lookup("x")
    found[0] = 5
    assert (float(names.lookup("x").sum()), float(found.sum())) == (0, 5)
    names.publish("x", x.to_device(W1))
    del x, found
    assert str(names.lookup("x").device) == W1

    def added():
        return [(names.worker_status(task).live_bytes - n) >> 20 for task, n in zip((W0, W1), before, strict=True)]

    eventually(lambda: added() == [0, 1], "the first value to be freed")
    kept = names.lookup("x")
    names.unpublish("x")
    assert names.published() == [] and float(kept[0]) == 1
    del kept
    eventually(lambda: added() == [0, 0], "the second to be freed")


@pytest.mark.parametrize("name", ["../../etc/passwd", "a/b", "/", " x ", "é", "e\u0301", "\0", "<b>\n", "x" * 1024])
def test_names_are_text(names, name):
    names.publish(name, far.ones(1, device=W0))
    assert names.published() == [name] and names.lookup(name).tolist() == [1]
    assert "<b>" not in names.memory()._repr_html_()


def test_mistakes_are_named_and_replace_nothing(names):
    x = far.ones(1, device=W0)
    names.publish("x", x)
    for name, error in [("", InvalidArgumentError), ("é" * 513, InvalidArgumentError), ("\ud800", ValueError)]:
        with pytest.raises(error, match="name"):
            names.publish(name, x)
    with pytest.raises(DTypeError, match="is text"):
        names.publish(x, "x")
    for call in (names.lookup, names.unpublish):
        with pytest.raises(NotFoundError, match="nothing is published as 'y'; the names are 'x'"):
            call("y")
    with pytest.raises(InvalidArgumentError, match="on the client"):
        names.publish("x", np.ones(3))
    with pytest.raises(InvalidArgumentError, match="cannot be published"):
        names.publish("x", far.ones(1, device=far.ParallelDevice([W0, W1])))
    with pytest.raises(FailedPreconditionError, match="traced function"):
        far.function(lambda y: names.publish("x", y))(x)
    with pytest.raises(OutOfRangeError):
        names.publish("x", fail(x))
    names.publish("even in the error state", x)
    far.clear_error()
    assert names.lookup("x").tolist() == names.lookup("even in the error state").tolist() == [1]


@pytest.mark.thorough
def test_a_lookup_finds_one_whole_version_while_others_are_published(names):
    mesh = far.Mesh()

    def publish(values):
        for value in values:
            names.publish("x", far.shard(np.full(4, value), mesh))

    publish([0])
    writers = [in_thread(lambda start=start: publish(range(start, 40, 2))) for start in (1, 2)]
    while not all(writer.done for writer in writers):
        assert len(set(names.lookup("x").tolist())) == 1
    for writer in writers:
        writer.result()
    assert [row.count for row in names.memory().rows if row.kind == "published"] == [1, 1]


@pytest.mark.thorough
def test_an_interrupted_publication_leaves_the_old_value_or_the_new(names):
    def press():
        raise KeyboardInterrupt

    old, new = (far.shard(np.full(4, value), far.Mesh()) for value in (1, 2))
    for number in itertools.count(0, 2):
        names.publish("x", old)
        boundary = at_boundary(number, press)
        with contextlib.suppress(KeyboardInterrupt), boundary:
            names.publish("x", new)
            names.lookup("x")
        assert names.lookup("x").tolist() in ([1] * 4, [2] * 4)
        if not boundary.reached:
            break


@pytest.mark.thorough
def test_it_outlives_a_killed_client_and_is_never_evicted(fleet):
    worker = fleet.worker("--memory-limit", "64MiB")
    program = (
        f"import os, farside as far; context = far.connect('{worker.address}', device='/job:worker');"
        "other = far.ones(20 << 20, dtype=far.uint8); context.publish('x', other[:] * 3); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    context = fleet.connect(worker, device=W0)
    far.ones(30 << 20, dtype=far.uint8).wait()  # for which the dead client's own tensor goes
    with pytest.raises(ResourceExhaustedError, match=r"20 MiB \(published as 'x'\)"):
        far.ones(50 << 20, dtype=far.uint8).wait()
    far.clear_error()
    assert int(context.lookup("x").min()) == 3


@pytest.mark.thorough
def test_a_lost_worker_costs_its_shards_but_no_replicated_tensor(fleet):
    workers = fleet.workers(2)
    context = fleet.connect(*workers)
    for name, axis in (("split", 0), ("everywhere", None)):
        context.publish(name, far.shard(np.arange(4), far.Mesh(), axis))
    workers[1].kill()
    eventually(lambda: not context.check_alive(W1), "the worker to be missed")
    assert context.lookup("everywhere").tolist() == [0, 1, 2, 3]
    with pytest.raises(UnavailableError, match="no worker that is up has all of 'split'"):
        context.lookup("split")
    assert workers[1].address in str(context.memory())
    workers[1].restart()
    eventually(lambda: context.check_alive(W1), "the worker to rejoin")
    with pytest.raises(UnavailableError, match="only 1 of the 2 shards"):
        context.lookup("split")
    context.unpublish("split")
    assert context.published() == ["everywhere"]
