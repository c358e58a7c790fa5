"""Large conversions and views on a real worker with a memory limit."""

import sys

import numpy as np
import pytest
from support.harness import W0, W1
from support.resident_peaks import status_bytes

import farside as far
from farside.errors import ResourceExhaustedError
from farside.runtime.dispatch import copies

MIB = 1 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_a_tensor_that_nearly_fills_the_limit_stays_within_it(fleet):
    worker = fleet.worker("--memory-limit", "200MiB")
    fleet.connect(worker, device=W0)
    assert int(far.ones(1).sum()) == 1
    idle = worker.resident()
    x = far.tile(far.asarray([1, 3], dtype=far.int8), (10_240, 7_680))  # 150 MiB
    weights = far.ones((x.shape[1], 2))
    assert float(far.var(x)) == 1
    assert float(far.linalg.vector_norm(x)) == pytest.approx((5 * x.size) ** 0.5)
    assert far.unique_values(x @ weights).tolist() == [30_720]
    assert float(far.function(lambda a, b: far.max(a @ b))(x, weights)) == 30_720
    assert status_bytes("VmHWM", worker.process.pid) - idle < 200 * MIB
    with pytest.raises(ResourceExhaustedError):
        far.unique_values(x).wait()  # which needs a sorted copy
    assert status_bytes("VmHWM", worker.process.pid) - idle < 200 * MIB


def test_a_view_is_free_and_its_copies_are_not(fleet):
    context = fleet.connect(*fleet.workers(2, "--memory-limit", "16MiB"), device=W0)
    row = far.arange(10_000.0)

    def huge():
        return far.broadcast_to(row, (10_000, 10_000))  # 763 MiB, if it were copied

    def written():
        x = huge()
        x[0, 0] = 1
        return x

    views = [
        huge(),
        far.broadcast_arrays(row, row[:, None])[0],
        far.real(huge()),
        far.flip(huge(), axis=0),
        huge()[:999],
    ]
    assert [view[-1, :3].tolist() for view in views] == [[0, 1, 2]] * 5
    assert context.worker_status("/job:worker/task:0").live_bytes < MIB
    for copy in (
        written,
        lambda: huge() + 1,
        far.function(lambda: far.sum(huge().reshape(-1))),
        far.function(lambda: far.sum(huge()[row >= 0])),
        lambda: huge().reshape(-1),
        lambda: huge()[row >= 0],
        lambda: far.imag(huge()),
        lambda: huge().to_device(W1),
        lambda: far.asarray(far.Variable(huge()).assign_add(1)),
    ):
        with pytest.raises(ResourceExhaustedError):
            copy().wait()
        far.clear_error()

    x = far.broadcast_to(row, (50, 10_000))
    expected = np.tile(np.arange(10_000.0), (50, 1))
    np.testing.assert_array_equal(x.numpy(), expected)
    np.testing.assert_array_equal(x.to_device(W1).numpy(), expected)
    x[1] = expected[1] = -1
    np.testing.assert_array_equal(x.numpy(), expected)
    assert row[:2].tolist() == [0, 1]


def test_an_upload_has_the_room_of_tensors_that_were_dropped_before_it(fleet, gate, monkeypatch):
    fleet.connect(fleet.worker("--memory-limit", "64MiB"))
    data = np.ones(40 << 20, np.uint8)
    for _ in range(5):
        far.asarray(data, device=W0).wait()
    held, catch_up = gate(), copies._catch_up
    x = far.asarray(data, device=W0)
    held(far.ones(1, device=W0))
    del x  # so its release waits behind the gate, which opens once the upload has been refused
    monkeypatch.setattr(copies, "_catch_up", lambda *arguments: (held.open(), catch_up(*arguments)))
    x = far.asarray(data, device=W0)
    with pytest.raises(ResourceExhaustedError):
        far.asarray(data, device=W0)
    assert int(far.max(x)) == 1
