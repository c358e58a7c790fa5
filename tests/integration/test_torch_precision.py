"""The torch back end takes sums of 16-bit floats in float32 too, and has bfloat16."""

import numpy as np
import pytest
import torch
from support.op_bfloat16 import check_every_case
from support.op_modes import _eagerly_on
from support.op_sums import SUMS, check_sum

import farside as far

CUDA = pytest.param("GPU", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])


@pytest.mark.parametrize("kind", ["CPU", CUDA])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_sums_have_the_right_values(kind, dtype):
    run = _eagerly_on(f"/job:worker/replica:0/task:0/device:{kind}:0")
    with far.LocalCluster(1, backend="torch") as cluster, far.connect(cluster):
        for name in SUMS:
            check_sum(run, name, dtype)
            check_sum(lambda function, inputs: run(far.function(function), inputs), name, dtype)


@pytest.mark.parametrize("kind", ["CPU", CUDA])
def test_every_op_on_bfloat16(kind):
    device = f"/job:worker/replica:0/task:0/device:{kind}:0"
    with far.LocalCluster(1, backend="torch") as cluster, far.connect(cluster):
        check_every_case(_eagerly_on(device), 8)
        large = np.random.default_rng(0).normal(size=(1200, 1000)).astype(far.bfloat16)
        assert (-far.asarray(large, device=device).T).numpy().tobytes() == (-large.T).tobytes()
