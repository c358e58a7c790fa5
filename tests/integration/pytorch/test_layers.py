"""Bags of embeddings, attention, generators and torch's switches, each against torch on the CPU."""

import math
import warnings

import psutil
import pytest
import torch
from support.harness import eventually
from torch.nn import functional
from torch.testing import assert_close

import farside as far
from farside import errors


def longs(values, device):
    return torch.tensor(values, dtype=torch.int64, device=device)


def bagged(device, weight, indices, offsets, **options):
    weight = weight.to(device, copy=True).requires_grad_()
    output = functional.embedding_bag(longs(indices, device), weight, longs(offsets, device), **options)
    output.backward(torch.arange(1, output.numel() + 1).view(output.shape).to(output))
    return output.detach().cpu(), weight.grad.cpu()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"include_last_offset": True}], ids=str)
def test_bags_with_ties_zeros_and_nans(workers, mode, options):
    inf, nan = math.inf, math.nan
    weight = torch.tensor([[0, 1, -inf, nan], [-1, 1, -inf, 2], [0, -3, nan, inf], [-2, 1, -inf, nan]])
    bags = [0, 1, 2, 1, 0, 1, 3, 3, 0, 1, 2, 3], [0, 2, 2, 5, 6, 9, 12]
    expected = bagged("cpu", weight, *bags, mode=mode, **options)
    assert_close(bagged("farside", weight, *bags, mode=mode, **options), expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_nothing(workers, mode):
    weight = torch.ones(3, 2)
    assert_close(bagged("farside", weight, [], [0, 0], mode=mode), bagged("cpu", weight, [], [0, 0], mode=mode))
    assert bagged("farside", weight, [1, 2], [], mode=mode)[0].shape == (0, 2)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_long_bag_in_16_bits(workers, mode):
    case = torch.ones(1024, 2, dtype=torch.bfloat16), list(range(1024)), [0]
    assert_close(bagged("farside", *case, mode=mode), bagged("cpu", *case, mode=mode))


@pytest.mark.parametrize("offsets", [[0, 20], [0, 4], [1, 2], [-1, 2], [0, 2, 1]], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_bad_offsets_fail(workers, offsets, last):
    case = torch.ones(3, 2), [1, 2, 0], offsets
    if offsets == sorted(offsets):  # With others, the CPU's kernel may read past the indices.
        with pytest.raises(RuntimeError, match="offsets"):
            bagged("cpu", *case, mode="sum")
    with pytest.raises(errors.FarsideError, match="offsets of embedding_bag"):
        bagged("farside", *case, mode="sum", include_last_offset=last)
    far.clear_error()
    assert bagged("farside", *case[:2], [0, 3], mode="sum")[0].tolist() == [[3, 3], [0, 0]]


@pytest.mark.parametrize(
    "change",
    [
        {"offsets": torch.tensor([0.0])},
        {"offsets": torch.tensor([[0]])},
        {"offsets": torch.tensor([], dtype=torch.int64), "include_last_offset": True},
        {"weight": torch.ones(3, 2, dtype=torch.int64)},
        {"per_sample_weights": torch.ones(2, dtype=torch.float64)},
        {"per_sample_weights": torch.ones(1)},
    ],
)
def test_other_bad_arguments_of_a_bag_raise_at_the_call(workers, change):
    given = {"weight": torch.ones(3, 2), "indices": torch.tensor([0, 1]), "offsets": torch.tensor([0])} | change
    for device in ("cpu", "farside"):
        with pytest.raises(RuntimeError):
            torch.embedding_bag(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()})


# ---- Attention ----


def attended(device, inputs, wanted, **options):
    inputs = [x.to(device, copy=True).requires_grad_(n in wanted) for n, x in enumerate(inputs)]
    torch.manual_seed(3)
    output = functional.scaled_dot_product_attention(*inputs, **options)
    return [x.detach().cpu() for x in (output, *torch.autograd.grad(output.sum(), [inputs[n] for n in wanted]))]


@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,), (3,), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_both_passes_of_attention_take_the_kernel_that_torch_would(cpu_workers, wanted, dropout_p):
    """The CPU takes another kernel for a mask that needs a gradient, and its last bits differ."""
    inputs = [*torch.randn(3, 2, 2, 16, 8), torch.randn(16, 16)]
    ours, theirs = (attended(device, inputs, wanted, dropout_p=dropout_p) for device in ("farside", "cpu"))
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("width", [8, 224])
def test_both_passes_of_attention_drop_the_same_weights(workers, width):
    """The output is linear in the values, so their gradient gives its sum back only if the weights were the same."""
    inputs = torch.rand(3, 1, 2, width, 16).transpose(-1, -2)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        output, gradient = attended("farside", inputs, [2], dropout_p=0.5)
    assert_close((gradient * inputs[2]).sum(), output.sum(), rtol=1e-4, atol=0)


# ---- Generators ----


def draw(device="farside"):
    return torch.rand(4, device=device)


def expected_draw(seed, number):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(4, generator=generator) for _ in range(number)][-1]


@pytest.fixture
def discarding(cpu_workers, torch_workers):
    """Runs a function whose ops are all issued behind one that fails."""
    worker = psutil.Process(next(iter(torch_workers._workers.values())).pid)

    def run(function):
        table, index = torch.ones(2, 2, device="farside"), longs([9], "farside")
        far.wait()
        worker.suspend()
        try:
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")
            functional.embedding(index, table)
            function()
        finally:
            worker.resume()
        with pytest.raises(IndexError):
            far.wait()
        far.clear_error()

    return run


@pytest.mark.parametrize("seed", [torch.manual_seed, lambda n: torch.farside.manual_seed(n)], ids=["all", "one"])
def test_a_seed_outlives_discarded_ops(discarding, seed):
    discarding(lambda: (seed(5), draw()))
    discarding(draw)
    assert_close(draw().cpu(), expected_draw(5, 1))
    discarding(draw)
    assert_close(draw().cpu(), expected_draw(5, 2))


@pytest.mark.parametrize("kept_on", ["cpu", "farside"])
def test_a_state_that_was_set_outlives_discarded_ops(discarding, kept_on):
    torch.manual_seed(5)
    draw()
    state = torch.farside.get_rng_state().to(kept_on)
    torch.manual_seed(6)
    discarding(lambda: (torch.farside.set_rng_state(state), draw()))
    assert_close([draw().cpu(), draw().cpu()], [expected_draw(5, 2), expected_draw(5, 3)])


@pytest.mark.parametrize("drawn", [0, 1])
def test_a_discarded_fork_leaves_the_stream_as_it_was(discarding, drawn):
    def fork():
        with torch.random.fork_rng(devices=[0]):
            draw()

    torch.manual_seed(5)
    for _ in range(drawn):
        draw()
    discarding(fork)
    assert_close(draw().cpu(), expected_draw(5, drawn + 1))


# ---- Switches ----

CUDNN = torch.backends.cudnn
SWITCHES = {
    "use_deterministic_algorithms": (torch.use_deterministic_algorithms, True, False),
    "cudnn.deterministic": (lambda on: setattr(CUDNN, "deterministic", on), True, False),
    "cudnn.benchmark": (lambda on: setattr(CUDNN, "benchmark", on), True, False),
    "cuDNN off": (lambda on: setattr(CUDNN, "enabled", on), False, True),
    "TF32 off": (lambda on: setattr(CUDNN, "allow_tf32", on), False, True),
    "float32 matmul": (torch.set_float32_matmul_precision, "high", "highest"),
    "lower precision": (lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on), True, False),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_that_stays_on_the_client_warns(cpu_workers, monkeypatch, name):
    # Importing torch's own test samples forbids setting cuDNN's flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)

    def product(device, size):
        return (torch.ones(1, size, device=device) @ torch.ones(size, 1, device=device)).cpu()

    switch, value, default = SWITCHES[name]
    size = 3
    product("farside", size)
    switch(value)
    try:
        with pytest.warns(UserWarning, match=f"{name}.* has no effect on the device 'farside'"):
            ours = product("farside", size)
    finally:
        switch(default)
    assert_close(ours, product("cpu", size))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        product("farside", size)
