import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_THREAD = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}


def run(name):
    result = subprocess.run(
        [sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=55, check=False, env=ONE_THREAD
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.thorough
def test_training_matches_one_device_and_outlives_a_worker():
    output = run("data_parallel.py")
    assert "lost /job:worker/replica:0/task:0" in output
    assert "epoch 3 on 3 workers" in output
    assert "epoch 8 on 2 workers" in output
    assert float(re.search(r"match one device's, and ([\d.]+)%", output)[1]) > 92


def test_pca_and_least_squares_on_more_than_a_worker_holds():
    output = run("larger_than_a_worker.py")
    assert "120 MB on workers of 100 MB" in output and "features [0 1 2]" in output
    assert float(re.search(r"to within ([\d.]+)", output)[1]) < 0.01


@pytest.mark.thorough
def test_the_heat_equation_moves_only_edges():
    assert int(re.search(r"each other (\d+) rows", run("heat_equation.py"))[1]) <= 12


@pytest.mark.thorough
def test_the_climatology_finds_the_trend():
    assert "rises by 0.050 degrees" in run("climatology.py")


def test_conjugate_gradients():
    assert float(re.search(r"residual is (\S+)", run("conjugate_gradients.py"))[1]) < 2e-9


def test_kmeans():
    output = run("kmeans.py")
    assert "[33334, 33333, 33333]" in output
    assert "match one device's" in output


def test_the_logging_device():
    output = run("logging_device.py")
    assert "matmul(float64[2, 3], float64[3, 2]) -> float64[2, 2]\n" in output
    assert output.endswith("83.0 on /job:localhost/replica:0/task:0/device:LOG:0\n")
