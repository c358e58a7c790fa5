"""Torch's tensors are made on the device that is meant, and a failure leaves them and their optimizers usable."""

import copy
import pickle

import psutil
import pytest
import torch
from support.harness import eventually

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


OPTIMIZERS = {"Adam": {}, "AdamW": {"fused": True}, "RMSprop": {"foreach": False}, "SGD": {"momentum": 0.9}}


def trainer(device, name):
    weight = torch.arange(3.0).to(device).requires_grad_()
    optimizer = getattr(torch.optim, name)([weight], lr=0.1, **OPTIMIZERS[name])

    def step(meanwhile=lambda: None):
        optimizer.zero_grad()
        weight.square().sum().backward()
        meanwhile()
        optimizer.step()

    return weight, optimizer, step


@pytest.fixture(params=["at its first op", "after it has returned", "on another device"])
def spoil(request, cpu_workers, torch_workers):
    """What runs a step with an op that fails just before the optimizer's. The parameter is when that hears of it."""
    device = "farside:1" if request.param == "on another device" else "farside:0"
    table, index = torch.ones(1, device=device), torch.tensor([9], device=device)
    processes = [psutil.Process(process.pid) for process in torch_workers._workers.values()]

    def fail_now():
        with pytest.raises(errors.OutOfRangeError):
            table[index].cpu()

    def early(step):
        with pytest.raises(errors.OutOfRangeError):
            step(fail_now)
        far.clear_error()

    def late(step):
        try:
            for process in processes:
                process.suspend()
            eventually(lambda: all(x.status() == psutil.STATUS_STOPPED for x in processes), "the workers to stop")
            step(lambda: table[index])
        finally:
            for process in processes:
                process.resume()
        assert isinstance(far.clear_error().error, errors.OutOfRangeError)

    return late if request.param == "after it has returned" else early


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_whose_first_step_is_discarded_starts_again(spoil, name):
    (weight, _, step), (expected, _, local_step) = trainer("farside", name), trainer("cpu", name)
    for _ in range(2):
        spoil(step)
    for _ in range(3):
        step(), local_step()
    torch.testing.assert_close(weight.cpu(), expected)


def test_an_optimizer_keeps_the_state_of_steps_that_ran(spoil):
    (weight, _, step), (expected, _, local_step) = trainer("farside", "SGD"), trainer("cpu", "SGD")
    step(), local_step()
    spoil(step)
    step(), local_step()
    torch.testing.assert_close(weight.cpu(), expected)


def test_an_optimizer_keeps_a_state_that_is_loaded_after_a_failure(spoil):
    (weight, optimizer, step), (expected, local, local_step) = trainer("farside", "Adam"), trainer("cpu", "Adam")
    local_step()
    spoil(step)
    optimizer.load_state_dict(copy.deepcopy(local.state_dict()))
    weight.data.copy_(expected.data)
    step(), local_step()
    torch.testing.assert_close(weight.cpu(), expected)


@pytest.mark.parametrize("way", ["back", "move"])
def test_the_advice_for_a_model_from_before_another_use_works(cpu_workers, way):
    model, x = torch.nn.Linear(2, 1).to("farside"), torch.ones(2)
    farside.torch.use("/job:worker/task:1")
    with pytest.raises(RuntimeError, match=r"Go back to the earlier choice, or .* \.cpu\(\)\.to\(device\)"):
        model(x.to("farside"))
    if way == "back":
        farside.torch.use("/job:worker/task:0")
    else:
        model.cpu().to("farside")
    model(x.to("farside")).sum().backward()
    assert (model.weight.grad.tolist(), task_of(model.weight.grad)) == ([[1, 1]], int(way == "move"))


def test_the_accelerator_has_no_cache_no_figures_and_one_current_device(workers):
    accelerator = torch.accelerator
    for name in ("empty_cache", "empty_host_cache", "reset_peak_memory_stats", "reset_accumulated_memory_stats"):
        assert getattr(accelerator.memory, name)() is None
    for ask in (accelerator.memory_allocated, accelerator.memory_stats, accelerator.get_memory_info):
        with pytest.raises(errors.UnimplementedError, match=r"call memory\(\)"):
            ask()
    accelerator.set_device_index(0)
    with pytest.raises(errors.UnimplementedError, match="always means 'farside:0'"):
        accelerator.set_device_index(1)


def test_a_copy_of_a_generator_keeps_its_device_and_its_place(workers):
    generator = torch.Generator("farside:1").manual_seed(3)
    torch.rand(2, generator=generator, device="farside:1")
    copies = [copy.copy(generator), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    copies.append(generator.clone_state())
    expected = torch.rand(2, generator=generator, device="farside:1").tolist()
    for each in copies:
        assert (each.device, each.initial_seed()) == (generator.device, 3)
        assert torch.rand(2, generator=each, device=each.device).tolist() == expected
