"""Fixtures for the tests of farside.torch. Each runs on torch's CPU devices, and on a GPU if there is one."""

from pathlib import Path

import pytest
import torch

import farside as far
import farside.torch

CUDA = pytest.param("GPU", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")])
MODELS = Path(__file__).parents[3] / ".models"


@pytest.fixture(scope="session")
def torch_workers():
    with far.LocalCluster(2, backend="torch", data_dir=MODELS if MODELS.is_dir() else None) as cluster:
        yield cluster


@pytest.fixture(params=["CPU", CUDA])
def workers(request, torch_workers):
    """A context in which `farside:0` and `farside:1` are on two workers."""
    with far.connect(torch_workers) as context:
        farside.torch.use([f"/job:worker/task:{task}/device:{request.param}:0" for task in (0, 1)])
        torch.manual_seed(0)
        yield context


@pytest.fixture
def cpu_workers(torch_workers):
    """For what has to equal the CPU's results to the bit, such as random numbers."""
    with far.connect(torch_workers) as context:
        farside.torch.use([f"/job:worker/task:{task}/device:CPU:0" for task in (0, 1)])
        torch.manual_seed(0)
        yield context


@pytest.fixture(scope="session")
def model_folder():
    def find(name):
        found = sorted(MODELS.glob(f"models--{name.replace('/', '--')}/snapshots/*/tokenizer.json"))
        if not found:
            pytest.skip(f"`make .models/.fetched` has not downloaded {name}")
        return found[0].parent

    return find
