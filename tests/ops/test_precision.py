"""Sums of 16-bit floats are taken in float32, and a worker's results have the dtype that was promised."""

import numpy as np
import pytest
from support.harness import W0
from support.op_modes import MODES
from support.op_sums import SUMS, check_sum

import farside as far


@pytest.mark.parametrize("name", SUMS)
def test_a_float16_sum_has_the_right_value(name, request):
    with MODES["local"][0](request) as run:
        check_sum(run, name)


@pytest.mark.parametrize("mode", ["remote", "traced"])
def test_float16_sums_are_right_on_a_worker(mode, request):
    with MODES[mode][0](request) as run:
        for name in SUMS:
            check_sum(run, name)


@pytest.mark.parametrize(
    "mode", ["local", *[pytest.param(mode, marks=pytest.mark.thorough) for mode in ("remote", "traced", "mesh_of_3")]]
)
def test_bfloat16_sums_are_right(mode, request):
    with MODES[mode][0](request) as run:
        for name in SUMS:
            check_sum(run, name, "bfloat16")


@pytest.mark.parametrize("length", [2, 1_000_000])
def test_scatter_add_gives_a_float16_row_every_update(length, context):
    with far.device(W0):
        table = far.Variable(far.zeros((length, 2), dtype=far.float16))
    table.scatter_add(np.ones(5000, np.int8), np.ones((5000, 2), np.float16))
    for outside in (length, -length - 1):
        table.scatter_add([0, outside], np.ones((2, 2), np.float16))
        with pytest.raises(far.errors.OutOfRangeError):
            table[0].numpy()
        far.clear_error()
    assert table[:2].tolist() == [[0, 0], [5000, 5000]]


def test_a_float32_mean_downloads_as_float32(context):
    """NumPy before 2.1.2 would make it float64, on any thread but the main one."""
    mean = far.mean(far.arange(10_000, dtype=far.float32, device=W0)).numpy()
    assert (mean.dtype, mean) == (np.float32, 4999.5)
