"""The torch back end takes sums of float16 in float32 too."""

import pytest
import torch
from support.op_modes import _eagerly_on
from support.op_sums import SUMS, check_sum

import farside as far

CUDA = pytest.param("GPU", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])


@pytest.mark.parametrize("kind", ["CPU", CUDA])
def test_float16_sums_have_the_right_values(kind):
    run = _eagerly_on(f"/job:worker/replica:0/task:0/device:{kind}:0")
    with far.LocalCluster(1, backend="torch") as cluster, far.connect(cluster):
        for name in SUMS:
            check_sum(run, name)
            check_sum(lambda function, inputs: run(far.function(function), inputs), name)
