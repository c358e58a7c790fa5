"""Torch's tensors are made on the device that is meant, and a failure leaves them and their optimizers usable."""

import pytest
import torch

import farside as far
import farside.torch
from farside import errors


def task_of(tensor):
    return farside.torch.to_tensor(tensor).device.spec.task


def test_a_resize_that_is_refused_memory_changes_nothing():
    with far.LocalCluster(1, backend="torch", memory_limit="64MiB") as cluster, far.connect(cluster):
        x = torch.arange(4.0, device="farside")
        view, huge = x[2:], torch.ones(1, device="farside").expand(1 << 28)
        for grow in (lambda: x.resize_(1 << 28), lambda: view.resize_as_(huge), lambda: torch.neg(huge, out=x[:0])):
            with pytest.raises(errors.ResourceExhaustedError, match="memory limit"):
                grow()
            far.clear_error()
            assert (x.tolist(), view.tolist(), x.untyped_storage().nbytes()) == ([0, 1, 2, 3], [2, 3], 16)
        assert x.resize_(6)[:4].tolist() == [0, 1, 2, 3]


def test_a_resize_that_is_discarded_changes_nothing(cpu_workers):
    x, index = torch.arange(4.0, device="farside"), torch.tensor([9], device="farside")
    with pytest.raises(errors.OutOfRangeError):
        x[index]
        x.resize_(8)
    far.clear_error()
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("task", [0, 1])
def test_new_tensors_are_made_beside_the_old_one(workers, task):
    for make in (
        lambda x: x.new_tensor([1, 2]),
        lambda x: x.new_tensor(data=3, dtype=torch.int8, device=None),
        lambda x: x.new_tensor(torch.ones(2)),
        lambda x: x.new_tensor(x),
        lambda x: x.new(),
        lambda x: x.new(2, 3).zero_(),
        lambda x: x.new(x.shape).zero_(),
        lambda x: x.new([1.0, 5.0]),
        lambda x: x.new(x),
        lambda x: x.new(x.untyped_storage()),
    ):
        local = torch.arange(3.0, dtype=torch.float64)
        made = make(local.to(f"farside:{task}"))
        assert (made.device.index, task_of(made)) == (task, task)
        torch.testing.assert_close(made.cpu(), make(local))
    x = torch.ones(1, device=f"farside:{task}")
    assert x.new_tensor([1], device="cpu").is_cpu
    assert task_of(x.new_tensor([1], device=f"farside:{1 - task}")) == 1 - task
