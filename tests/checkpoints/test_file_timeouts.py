"""The timeout of `save`, `load` and `farside.files` covers every wait inside them."""

import numpy as np
import pytest
from support.harness import W0, in_thread

import farside as far
from farside import errors
from farside.runtime.execution import executor_state


def test_no_call_outwaits_its_timeout_for_a_frozen_worker(fleet, tmp_path):
    worker = fleet.worker("--data-dir", tmp_path)
    fleet.connect(worker, device=W0, heartbeat_timeout=600)
    many = {str(number): np.zeros(100_000) for number in range(100)}
    calls = [
        lambda: far.save("state", {"x": np.zeros(2_000_000)}, timeout=0.05),
        lambda: far.save("state", many, timeout=0.05),
        lambda: far.load("state", timeout=0.05),
        lambda: far.files.listdir(timeout=0.05),
    ]
    far.save("state", {"x": 0})
    worker.freeze()
    try:
        for call in calls:
            with pytest.raises(errors.DeadlineExceededError, match=r"after 0\.05 s"):
                in_thread(call).result(10)
    finally:
        worker.thaw()
    far.save("state", {"x": np.ones(2_000_000)})
    assert far.sum(far.load("state")["x"]).item() == 2_000_000


def test_a_timeout_covers_an_upload_that_stalls_half_way(fleet, tmp_path):
    proxy = fleet.proxy(fleet.worker("--data-dir", tmp_path, FARSIDE_SHARED_MEMORY="0"))
    fleet.connect(proxy, device=W0, heartbeat_timeout=600)
    proxy.stall_at = proxy.carried + 1_000_000
    try:
        with pytest.raises(errors.DeadlineExceededError, match="the upload"):
            in_thread(lambda: far.save("state", {"x": np.zeros(4_000_000)}, timeout=1)).result(10)
    finally:
        proxy.flowing.set()
    assert not far.files.exists("state")


def test_a_timeout_covers_the_wait_for_room_on_the_callers_executor(data, tmp_path, monkeypatch):
    far.save("state", {"x": far.ones(1, device=W0)})
    monkeypatch.setattr(executor_state, "MAX_OPS_IN_FLIGHT", 2)

    def load():
        x = far.ones(1, device=W0)
        x.wait()
        with far.Executor():
            far.execute("sample.held", x, until=str(tmp_path / "go"))
            far.load("state", device=W0, timeout=0.5)

    try:
        with pytest.raises(errors.DeadlineExceededError, match="room to issue"):
            in_thread(load).result(10)
    finally:
        (tmp_path / "go").touch()
