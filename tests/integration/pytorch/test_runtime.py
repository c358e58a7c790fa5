"""Torch's ops obey Farside's rules: errors, memory limits, lost workers, threads and signatures."""

import gc
import os
import re
import signal
import sys
import threading

import pytest
import torch
import transformers
from support.doc_blocks import run_python
from support.harness import W0, eventually, in_thread
from support.torch_checks import profiled
from torch import nn

import farside as far
import farside.torch
from farside import errors
from farside.ops.aten.calls import Invocation
from farside.runtime.execution.queue import Queue


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def fail_later(device="farside"):
    """An op that fails on the worker, on any device, without a CUDA assertion."""
    gradient, index = torch.ones(1, 2, device=device), torch.full((1,), 9, device=device)
    return torch.ops.aten.embedding_dense_backward(gradient, index, 3, -1, False)


def test_a_failure_names_the_users_line_and_can_be_cleared(cpu_workers):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2Model(config).to("farside").eval()
    good, bad = torch.tensor([[1]], device="farside"), torch.tensor([[99]], device="farside")
    expected = model(good)[0].tolist()
    with pytest.raises(errors.OutOfRangeError) as caught:
        line = next_line()
        model(bad)[0].tolist()
    assert (caught.value.op, caught.value.call_site) == ("aten::embedding", line)
    assert caught.value.device == "/job:worker/replica:0/task:0/device:CPU:0"
    with pytest.raises(errors.OutOfRangeError):
        good + 1
    assert far.clear_error().error.call_site == line
    assert model(good)[0].tolist() == expected


def test_a_mistake_raises_at_the_call_as_torchs_and_as_ours(workers):
    x = torch.ones(2, 3, device="farside")
    with pytest.raises(RuntimeError) as caught:
        line = next_line()
        x @ x
    assert isinstance(caught.value, errors.InvalidArgumentError)
    assert (caught.value.op, caught.value.call_site) == ("aten::mm", line)
    for other in (torch.ones(3), torch.ones(3, device="farside:1")):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x + other
    with pytest.raises(errors.UnimplementedError, match=r"aten::_to_sparse.* with \.cpu\(\)"):
        x.to_sparse()
    with pytest.raises(errors.InvalidArgumentError, match="there is no device farside:2"):
        x.to("farside:2")
    assert far.clear_error() is None


def test_writes_that_did_not_run_are_reported(cpu_workers, monkeypatch):
    written, missed, untouched = (torch.zeros(n, device="farside") for n in (2, 3, 4))
    written += 1
    missed[1:].add_(0).cpu()
    with monkeypatch.context() as patch:  # so that the client does not hear of the failure at once
        patch.setattr(type(handle_queue(written).session), "collect", lambda self: None)
        failed = fail_later()
        missed[1:].add_(1)
        (untouched + 1).relu_()
    with pytest.raises(errors.OutOfRangeError):
        missed.tolist()
    report = far.clear_error()
    assert [x in report.missed_updates for x in (written, missed, untouched)] == [False, True, False]
    assert "missed updates: a torch.float32 tensor of shape (2,) on farside:0" in str(report)
    assert len(report.missed_updates) == 1
    assert (written.tolist(), missed.tolist()) == ([1, 1], [0, 0, 0])
    for use in (failed.tolist, failed.t().sum, lambda: farside.torch.to_tensor(failed)):
        with pytest.raises(errors.OutOfRangeError, match="this tensor failed"):
            use()


def handle_queue(tensor):
    return tensor.untyped_storage().handle.epoch.queue


def test_a_synchronous_executor_raises_at_each_op(torch_workers):
    with far.connect(torch_workers, asynchronous=False):
        for _ in range(2):
            with pytest.raises(errors.OutOfRangeError):
                fail_later()
            assert torch.ones(2, device="farside").sum().item() == 2


def test_use_takes_the_current_executor(torch_workers):
    with far.connect(torch_workers):
        with far.Executor() as executor:
            farside.torch.use("/job:worker/task:1")
        fail_later()
        with pytest.raises(errors.OutOfRangeError, match="task:1"):
            farside.torch.synchronize()
        assert far.clear_error() is None
        assert executor.clear_error() is not None


def test_tensors_stay_where_they_are_when_the_devices_change(cpu_workers):
    old = torch.ones(2, device="farside")
    farside.torch.use("/job:worker/task:1")
    new = torch.ones(2, device="farside")
    assert [farside.torch.to_tensor(x + 1).device.spec.task for x in (old, new)] == [0, 1]
    with pytest.raises(RuntimeError, match="same device"):
        old + new
    assert new.copy_(old * 3).tolist() == [3, 3]


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        fail_later(gradient.device).cpu()


@pytest.mark.parametrize("device", ["farside:0", "farside:1"])
def test_a_failure_during_backward_keeps_its_cause(workers, device):
    x = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(errors.OutOfRangeError, match="the index 9"):
        Failing.apply(x).sum().backward()
    far.clear_error()
    loss = (x * x).sum()
    with pytest.raises(errors.OutOfRangeError, match="the index 9"):
        fail_later(device).cpu()
    with pytest.raises(errors.OutOfRangeError, match="the index 9"):
        loss.backward(x.detach()[0])
    far.clear_error()
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_may_raise(workers, register):
    x = torch.ones(2, device="farside", requires_grad=True)
    with getattr(x, register)(lambda _: {}["mine"]), pytest.raises(KeyError, match="mine"):
        (x * 2).sum().backward()
    x.grad = None
    (x * 2).sum().backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_whose_handler_raises_at_any_moment_of_training(cpu_workers, cleanup, number):
    cleanup.callback(signal.signal, number, signal.getsignal(number))
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(30)]).to("farside")
    x = torch.ones(2, 4, device="farside")
    expected = torch.autograd.grad(model(x)[0].sum(), model[-1].weight)[0].tolist()
    for turn in range(60):
        signal.signal(number, signal.default_int_handler)  # as a notebook does for each cell
        model(x)
        assert signal.getsignal(number) is signal.default_int_handler
        sender = threading.Timer(0.02 + turn * 0.0004, os.kill, (os.getpid(), number))
        with pytest.raises(KeyboardInterrupt):
            sender.start()
            while True:
                model(x)[0].sum().backward()
        sender.join()
    assert torch.autograd.grad(model(x)[0].sum(), model[-1].weight)[0].tolist() == expected


def test_threads_share_tensors_and_one_order(workers):
    total = torch.zeros(1, device="farside")

    def work():
        x = torch.ones(1, device="farside", requires_grad=True)
        for _ in range(300):
            total.add_(torch.autograd.grad((x * x).sum(), x)[0])

    for thread in [in_thread(work) for _ in range(4)]:
        thread.result()
    assert total.item() == 2400

    def fail_and_clear():
        with pytest.raises(errors.OutOfRangeError):
            fail_later().cpu()
        return far.clear_error()

    assert in_thread(fail_and_clear).result() is not None
    assert total.item() == 2400


def test_numbers_that_change_cost_no_signature_and_no_meta_kernel(workers, monkeypatch):
    model, data = nn.Linear(4, 4).to("farside"), torch.randn(40, 2, 4, device="farside")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(n):
        optimizer.param_groups[0]["lr"] = 0.1 / n
        rows = data[n] * torch.tensor(n / 7) + torch.arange(n, n + 4, device="farside") + n
        (model(rows).clamp(max=n / 3).tril(n)[n % 2] ** (1 + n % 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for n in range(1, 5):
        step(n)
    monkeypatch.setattr(Invocation, "predict", None)
    monkeypatch.setattr(Queue, "define", None)
    for n in range(5, 40):
        step(n)
    farside.torch.synchronize()


def test_more_signatures_than_a_queue_keeps(cpu_workers):
    x = torch.ones(2200, device="farside")
    assert [torch.stack([x[:n].sum() for n in range(2200)]).sum().item() for _ in range(2)] == [2199 * 1100] * 2


def test_profiles_and_accounts_of_memory_name_ops_and_lines(workers):
    model, x = nn.Linear(512, 256).to("farside"), torch.ones(1000, 512, device="farside")
    kept, line = [], next_line()
    (event,) = profiled(torch.no_grad()(lambda: kept.append(model(x[:900]))))
    assert (event["name"], event["args"]["call_site"]) == ("aten::linear", line)
    assert re.findall(r"\d+", str(event["args"]["shapes"])) == ["900", "512", "256", "512", "256"]
    assert line in str(workers.memory())


def test_training_leaves_no_tensor_behind(cpu_workers):
    def live():
        farside.torch.synchronize()
        return cpu_workers.worker_status(W0).live_tensors

    gc.collect()
    gc.disable()
    try:
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(inplace=True)).to("farside")
        for _ in range(3):
            model(torch.ones(3, 2, 5).to("farside")).max(1).values.nonzero().sum().cpu()
            model(torch.ones(3, 2, 5).to("farside")).sum().backward()
        assert live() > 0
        del model
        eventually(lambda: live() == 0, lambda: f"{live()} tensors to be freed")
    finally:
        gc.enable()


def test_the_memory_limit(fleet):
    context = fleet.connect(fleet.worker("--backend", "torch", "--memory-limit", "64MiB", CUDA_VISIBLE_DEVICES=""))
    kept = torch.ones(10 << 20, device="farside")
    views = [kept[n:].view(-1, 1).expand(-1, 1000) for n in range(5)]
    for _ in range(20):
        views[3][:, 0].add_(1)
    assert kept[-1].item() == 21
    assert 40 << 20 <= context.worker_status(W0).live_bytes < 41 << 20
    one = torch.ones(1, device="farside")
    for too_much in (
        lambda: kept + 1,
        lambda: torch.ones(10 << 20).to("farside"),
        lambda: kept.nonzero(),
        lambda: one.expand(1 << 40).median(),
        lambda: one.expand(1 << 40).nonzero(),
        lambda: torch.bincount(one.long() << 40),
        lambda: one.repeat_interleave(one.long() << 40),
        lambda: nn.functional.scaled_dot_product_attention(*[kept[:100_000].view(-1, 1)] * 3),
    ):
        with pytest.raises(errors.ResourceExhaustedError, match="memory limit") as caught:
            too_much()
            farside.torch.synchronize()
        assert (caught.value.call_site or __file__).startswith(__file__)  # An upload is refused at the call.
        far.clear_error()
    kept = views = caught = None
    assert sum(torch.ones(10 << 20, device="farside")[:1] * 1 for _ in range(5)).item() == 5


def test_a_broken_connection_resumes_and_a_lost_worker_raises(fleet):
    first, second = fleet.workers(2, "--backend", "torch", CUDA_VISIBLE_DEVICES="")
    proxy = fleet.proxy(second)
    fleet.connect(first, proxy)
    count, doomed = torch.zeros((), device="farside:1"), torch.ones((), device="farside:0")
    for _ in range(3):
        for _ in range(500):
            count += 1
        proxy.cut()
    assert count.item() == 1500
    torch.rand(1, device="farside:0")
    first.kill()
    with pytest.raises(errors.UnavailableError):
        (doomed + 1).item()
    far.clear_error()
    assert (count + 1).item() == 1501
    first.restart()

    def is_back():
        try:
            return torch.rand((), device="farside:0").item() < 1
        except errors.UnavailableError:
            far.clear_error()

    eventually(is_back, "the worker to come back")
    with pytest.raises(errors.UnavailableError, match="lost"):
        doomed + 1


def test_a_closed_context_and_none(torch_workers):
    with far.connect(torch_workers):
        x = torch.ones(2, device="farside") + 1
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        x + 1
    assert not torch.farside.is_available()
    with pytest.raises(errors.FailedPreconditionError, match=r"call farside\.connect"):
        torch.ones(2, device="farside")


def test_a_worker_without_torch_or_with_another_is_refused(fleet, torch_workers, monkeypatch):
    with fleet.connect(fleet.worker("--backend", "numpy")):
        for use in (lambda: torch.ones(1).to("farside"), lambda: farside.torch.use("/job:worker")):
            with pytest.raises(errors.UnimplementedError, match="--backend torch"):
                use()
        with pytest.raises(errors.InvalidArgumentError, match="one device of a worker"):
            farside.torch.use("/job:localhost")
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with far.connect(torch_workers), pytest.raises(errors.UnimplementedError, match=r"has torch 2\..* 2\.99\.0"):
        torch.ones(1, device="farside")


def test_a_torch_without_the_hooks_is_refused():
    program = """if True:
        import torch
        del torch.utils.backend_registration._setup_privateuseone_for_python_backend
        try:
            import farside.torch
        except RuntimeError as error:
            print(error)
    """
    assert "lacks a hook that farside.torch needs" in run_python(program)
