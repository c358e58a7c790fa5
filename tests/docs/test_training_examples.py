"""The training examples and the manual's code for training, run as a reader would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ONE_THREAD = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=110, env=ONE_THREAD)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


def figure(label, output):
    return float(re.search(rf"{label}: ([-+.\de]+)", output)[1])


@pytest.mark.timeout(120)
@pytest.mark.thorough
def test_digits_are_learnt_as_in_a_local_run():
    output = run(ROOT / "examples" / "train_digits.py")
    assert figure("accuracy", output) > 95 and figure("losses", output) < 1e-9


@pytest.mark.timeout(120)
@pytest.mark.thorough
def test_two_clients_train_one_model_and_lose_no_update():
    output = run(ROOT / "examples" / "async_training.py")
    assert figure("applied", output) == 500 and figure("accuracy", output) > 90


@pytest.mark.parametrize("page", ["training.md", "functions.md"])
def test_the_manuals_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert len(blocks) == 3 and run("-c", "\n".join(blocks)) == ""
