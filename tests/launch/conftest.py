import psutil
import pytest

from farside.launch import base


@pytest.fixture
def nothing_is_left():
    me = psutil.Process()
    before = set(me.children(recursive=True))
    yield
    assert set(me.children(recursive=True)) <= before
    pids = {child.pid for child in before}
    assert all(worker.pid in pids for cluster in base._running for worker in cluster._workers.values())
