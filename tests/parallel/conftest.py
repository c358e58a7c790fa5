import pytest

import farside as far

CLIENT = "/job:localhost"
WORKERS = ["/job:worker/task:0/cpu:0", "/job:worker/task:1/cpu:0", "/job:ps/task:0/cpu:0"]
LAYOUTS = {
    "workers": WORKERS,
    "one_worker": ["/job:worker/task:0/cpu:0", "/job:worker/task:0/cpu:1"],
    "mixed": ["/job:worker/task:1/cpu:1", "/job:worker/task:0/cpu:0", "/job:worker/task:1/cpu:0", "/job:ps"],
    "with_client": [CLIENT, *WORKERS[:2]],
    "client_alone": [CLIENT],
}


@pytest.fixture
def trio(context):
    return far.ParallelDevice(WORKERS)


@pytest.fixture(params=LAYOUTS)
def parallel(request, context):
    """A parallel device of each kind."""
    return far.ParallelDevice(LAYOUTS[request.param])
