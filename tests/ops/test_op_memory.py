"""Every kernel keeps within the memory that its op declares, and declares little more than it needs."""

import itertools
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.op_cases import CASES
from support.op_scaling import large_calls, prepared, small_calls

from farside.core.dtypes import REAL_FLOATING, as_dtype
from farside.errors import FarsideError
from farside.ops import blocks
from farside.ops.environment import buffer_of
from farside.ops.table import OPS

NAMES = sorted(CASES.keys() & OPS.keys())
SIZE, BLOCK, SLACK = 300_000, 4096, 290_000  # The slack holds NumPy's buffers, but not even a mask of an input.


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", BLOCK)
    with np.errstate(all="ignore"):
        np.setbufsize(1024)
        yield


def traced_peak(kernel, inputs):
    tracemalloc.start()
    try:
        return kernel(*inputs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def check_allocations(name, calls):
    count = 4 if isinstance(OPS[name].into, np.ufunc) else 8
    size = (
        SIZE // 4 if name.startswith(("linalg.", "fft.")) and OPS[name].workspace else SIZE
    )  # all in double precision
    ran = 0
    for inputs, attrs in itertools.islice(calls(name, size), count):
        try:
            kernel, reserved, counted_afterwards = prepared(name, inputs, attrs)
            result, peak = traced_peak(kernel, inputs)
        except (
            FarsideError,
            ValueError,
            IndexError,
        ):  # made invalid, as a matrix is singular once its rows are broadcast
            continue
        if counted_afterwards:
            buffers = {id(x): x for x in map(buffer_of, result if isinstance(result, list) else [result])}
            reserved += sum(x.nbytes for x in buffers.values() if not any(x is buffer_of(y) for y in inputs))
        call = [(x.dtype.name, x.shape, x.strides) for x in inputs], attrs
        assert peak <= reserved + SLACK, f"declare a workspace, or work in blocks: {call}"
        ran += 1
    assert ran


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_allocates_no_more_than_is_reserved(name, small_buffers):
    check_allocations(name, large_calls)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.startswith(("linalg.", "backward.cof")) or "norm" in name]
)
def test_16_bit_floats_are_widened_within_what_is_reserved(name, dtype, small_buffers):
    def narrowed(name, size):
        for inputs, attrs in large_calls(name, size):
            yield [x.astype(as_dtype(dtype)) if x.dtype in REAL_FLOATING else x for x in inputs], attrs

    check_allocations(name, narrowed)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_buffers_of_numpys_libraries_are_reserved_but_not_many_times_over():
    env = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "0"}
    command = [sys.executable, "-m", "support.resident_peaks"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | env)
    for call, peak, reserved in json.loads(output):
        assert peak - 2 * SLACK <= reserved <= 2 * (peak + SLACK), call


@pytest.mark.filterwarnings("error")
def test_results_do_not_depend_on_the_size_of_a_block(monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", 6)
    for name in NAMES:
        if not isinstance(OPS[name].kernel, np.ufunc):
            for inputs, attrs, expected in small_calls(name, 30):
                inputs = [x.T.copy().T for x in inputs]
                with np.errstate(all="ignore"):
                    results = prepared(name, inputs, attrs)[0](*inputs)
                for result, right in zip(results if isinstance(results, list) else [results], expected, strict=True):
                    assert (result.shape, result.dtype) == (right.shape, right.dtype), (name, attrs)
                    if result.tobytes() != right.tobytes():
                        tolerance = 32 * float(np.finfo(right.dtype).eps) if right.dtype.kind in "fc" else 0
                        np.testing.assert_allclose(result, right, tolerance, tolerance, err_msg=f"{name} {attrs}")


def test_a_long_sort_keeps_signed_zeros_in_order(small_buffers):
    x = np.random.default_rng(0).choice([-1, -0.0, 0.0, 1, np.nan], 3 * BLOCK)
    for descending in (False, True):
        result = OPS["sort"].kernel(x, descending=descending)
        np.testing.assert_array_equal(result, np.sort(x)[:: -1 if descending else 1])
        assert result[result == 0].tobytes() == x[x == 0].tobytes()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_the_unique_values_of_many_small_integers(dtype):
    values = [np.iinfo(dtype).min, 1, 100, np.iinfo(dtype).max]
    result = OPS["unique_values"].kernel(np.tile(np.array(values, dtype), (20_000, 1)).T[::-1])
    assert (result.dtype, result.tolist()) == (dtype, values)
