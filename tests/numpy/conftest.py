import pytest

import farside as far


@pytest.fixture
def on_worker(context):
    """New arrays go to one worker."""
    with far.device("/job:worker/task:0"):
        yield context
