"""Tensors on a worker behave as torch's own: views, writes, copies, saving and random numbers."""

import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from support.torch_checks import client_bytes
from torch import nn
from torch.testing import assert_close

import farside as far
import farside.torch
from farside import errors

pytestmark = pytest.mark.usefixtures("workers")


def same_on_both(program):
    expected, actual = program("cpu"), program("farside")
    assert {x.device for x in actual} == {torch.device("farside:0")}
    assert_close([x.cpu() for x in actual], list(expected))
    assert [x.stride() for x in actual] == [x.stride() for x in expected]


def test_views_write_through():
    def program(device):
        x = torch.arange(24.0, device=device).view(2, 3, 4)
        row, turned, bits = x[1, 1:], x.permute(2, 0, 1), x.view(torch.int32)
        row.mul_(2)
        turned[0] = -1
        x.diagonal(dim1=1, dim2=2).add_(100)
        x[x > 110] = 7
        x[0, [0, 2], torch.tensor([1, 3])] += 1
        return x, row, turned, bits, x.unfold(2, 2, 1), x.as_strided((2, 2), (1, 5), 3), x[x < 5]

    same_on_both(program)


def test_a_view_outlives_its_base():
    view = torch.arange(10, device="farside")[4:6]
    torch.zeros(10, device="farside")
    assert view.tolist() == [4, 5]


def test_changes_of_shape_in_place_and_by_out_are_seen():
    def program(device):
        x = torch.arange(6.0, device=device).view(2, 3).clone()
        y = x.unsqueeze_(0).transpose_(1, 2) + 1
        out, values, positions = (torch.empty(0, device=device, dtype=t) for t in (x.dtype, x.dtype, torch.int64))
        alias = out.view(0)
        torch.add(y.contiguous(), 1, out=out)
        torch.max(y, 1, out=(values, positions))
        grown = torch.arange(3.0, device=device)
        start = grown[:2]
        grown.resize_(2, 3)[1] = 5
        start += 1
        return x, y, out, out * 2, alias, values, positions, grown

    same_on_both(program)


def test_conjugates():
    def program(device):
        z = torch.complex(torch.arange(4.0), torch.ones(4)).view(2, 2).to(device)
        z.conj().imag.add_(2)
        return z, z.mH @ z, z.conj().resolve_conj(), z.conj().imag.clone(), z * 2j

    same_on_both(program)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2), (1100, 1000)])
def test_there_and_across_and_back(dtype, shape):
    x = (torch.rand(shape) * 3).to(dtype).t()
    back = x.to("farside").to("farside:1").cpu()
    assert (back.dtype, back.shape) == (dtype, x.shape)
    assert torch.equal(back.float(), x.float())


@pytest.mark.parametrize("count", [4, 2_000_000])
def test_an_upload_and_a_download_are_copies(count):
    x = torch.ones(count)
    there = x.to("farside")
    x.zero_().resize_(count + 1)
    back = there.cpu()
    there += 1
    back += 5
    assert (back.min(), there.max()) == (6, 2)


def test_python_values():
    x = torch.tensor([[1.5, 2], [3, 4]], device="farside:1")
    assert (x.tolist(), x[1, 0].item(), bool(x[0, 0] > 2), f"{x.sum():.1f}") == ([[1.5, 2], [3, 4]], 3, False, "10.5")
    assert repr(x[0]) == "tensor([1.5000, 2.0000], device='farside:1')"
    assert type(x) is torch.Tensor
    assert torch.equal(x, x.clone()) and torch.allclose(x, x + 1e-9)
    assert (x * torch.tensor(2.0)).tolist() == [[3, 4], [6, 8]]
    with torch.device("farside:1"):
        assert (nn.Linear(2, 2)(x) + torch.ones(2)).device == x.device


def test_the_default_dtype_is_the_clients():
    torch.set_default_dtype(torch.float64)
    try:
        same_on_both(lambda device: (torch.ones(2, device=device), torch.arange(3, device=device) / 3))
    finally:
        torch.set_default_dtype(torch.float32)


def test_memory_that_is_not_written_shows_nothing_of_earlier_tensors():
    for _ in range(5):
        torch.full((1000,), 7.0, device="farside")
        assert not torch.empty(1000, device="farside").any()


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    return model


def test_moving_a_model_keeps_its_shared_weights_and_an_earlier_optimizer():
    local = tied()
    moved = copy.deepcopy(local)
    optimizers, weight = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (local, moved)], moved[0].weight
    moved.to("farside")
    assert moved[0].weight is moved[1].weight is weight
    assert type(weight) is nn.Parameter
    for model, optimizer in zip((local, moved), optimizers, strict=True):
        model(torch.tensor([1, 2], device=model[0].weight.device)).square().sum().backward()
        optimizer.step()
    assert moved.cpu()[1].weight is weight
    assert_close((weight, weight.grad), (local[0].weight, local[0].weight.grad))


def test_a_deep_copy_is_separate_and_keeps_what_was_shared():
    model = tied().to("farside:1")
    before, twin = model[0].weight.detach().cpu(), copy.deepcopy(model)
    nn.init.zeros_(model[0].weight)
    assert twin[0].weight is twin[1].weight
    assert_close(twin[0].weight.detach().cpu(), before)
    x = torch.zeros(4, device="farside")
    whole, part = copy.deepcopy([x, x[2:]])
    part += 1
    assert (whole.tolist(), x.tolist()) == ([0, 0, 1, 1], [0] * 4)


def test_data_can_be_replaced():
    layer = nn.Linear(2, 1, bias=False).to("farside")
    layer.weight.data = torch.tensor([[1.0, 2], [3, 4]], device="farside")
    layer.weight.data.mul_(2)
    assert layer(torch.ones(2, device="farside")).tolist() == [6, 14]


def test_torch_save_and_pickle():
    x = torch.arange(6.0, device="farside:1")
    torch.save({"x": x, "part": x[3:]}, file := io.BytesIO())
    there, here = (torch.load(io.BytesIO(file.getvalue()), map_location=where) for where in (None, "cpu"))
    for loaded, device in ((there, x.device), (here, torch.device("cpu"))):
        loaded["part"] += 1
        assert (loaded["x"].device, loaded["x"].tolist()) == (device, [0, 1, 2, 4, 5, 6])
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)


def test_safetensors(tmp_path):
    model = nn.Sequential(tied(), nn.Linear(5, 5), nn.Linear(5, 5))
    expected = copy.deepcopy(model.state_dict())
    safetensors.torch.save_model(model.to("farside"), tmp_path / "m.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert len(saved) == len(expected) - 1
    assert_close(saved, {name: expected[name] for name in saved})


def test_a_data_loader_may_ask_for_pinned_memory():
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    assert [x.to("farside", non_blocking=True).sum().to("cpu", non_blocking=True).item() for x in loader] == [1, 5]


def test_code_that_is_written_for_any_accelerator():
    x = torch.ones(2, 3, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    assert (torch.accelerator.device_count(), x.untyped_storage().new().device) == (2, x.device)
    assert torch.vmap(torch.func.grad(lambda v: nn.functional.linear(v, v[None]).sum()))(x).tolist() == [[2] * 3] * 2
    assert torch.distributions.Dirichlet(x).rsample().sum().item() == pytest.approx(2)


def draws(device, **options):
    return [
        torch.randn(20, device=device, **options),
        torch.empty(5, device=device).uniform_(**options),
        torch.multinomial(torch.ones(9, device=device), 4, **options),
        torch.randperm(7, device=device, **options),
    ]


def test_a_seed_gives_the_same_numbers_again_whatever_other_clients_draw(torch_workers):
    torch.manual_seed(5)
    first, later = draws("farside"), draws("farside")
    assert not torch.equal(first[0], later[0])
    torch.manual_seed(5)
    again = draws("farside")
    with far.connect(torch_workers):
        draws("farside")
    assert_close(again + draws("farside"), first + later)


def test_the_state_can_be_saved_and_restored():
    state = torch.farside.get_rng_state("farside:1").cpu()
    with torch.random.fork_rng(devices=[1]):
        first = draws("farside:1")
    assert_close(draws("farside:1"), first)
    torch.farside.set_rng_state(state, 1)
    assert_close(draws("farside:1"), first)


@pytest.mark.parametrize("home", ["cpu", "farside"])
def test_a_generator_of_ones_own(home):
    generator = torch.Generator(device=home).manual_seed(3)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert generator.device.type == home
    state, first = torch.farside.get_rng_state(), draws("farside", generator=generator)
    assert not torch.equal(first[0], draws("farside", generator=generator)[0])
    assert_close(draws("farside", generator=generator.manual_seed(3)), first)
    assert torch.equal(torch.farside.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [far.float32, far.bfloat16, far.uint32, far.bool])
def test_crossing_stays_on_the_worker(workers, dtype):
    ours = far.astype(far.reshape(far.arange(600_000, device="/job:worker/task:1") % 7, (-1, 3)), dtype).mT
    expected, before = ours.numpy(), client_bytes(workers)
    theirs = farside.torch.from_tensor(ours)
    back = farside.torch.to_tensor(theirs.T).wait()
    assert (theirs.device, theirs.shape, back.device.spec.task) == (torch.device("farside:1"), (3, 200_000), 1)
    assert client_bytes(workers) - before < 20_000
    assert np.array_equal(back.numpy(), expected.T)


def test_neither_side_of_a_crossing_sees_the_others_writes():
    ours = far.ones(100_000, device="/job:worker/task:0")
    theirs = farside.torch.from_tensor(ours)
    theirs += 1
    snapshot = farside.torch.to_tensor(theirs)
    theirs += 1
    snapshot *= 10
    ours -= 1
    assert (float(ours[0]), float(snapshot[0]), theirs[0].item()) == (0, 20, 3)


def test_from_any_kind_of_tensor():
    values = np.arange(12.0).reshape(6, 2)
    on_a_worker = far.asarray(values, device="/job:worker/task:0")
    split = far.shard(on_a_worker, far.Mesh())
    for tensor in (far.asarray(values), split, far.Variable(on_a_worker), on_a_worker[on_a_worker[:, 0] >= 0]):
        assert farside.torch.from_tensor(tensor).tolist() == values.tolist()
    with pytest.raises(errors.DTypeError, match="takes a Farside tensor"):
        farside.torch.from_tensor(values)
    with pytest.raises(errors.InvalidArgumentError, match="on a worker, not on cpu"):
        farside.torch.to_tensor(torch.ones(2))
    with pytest.raises(errors.InvalidArgumentError, match="traced function"):
        far.function(lambda x: farside.torch.from_tensor(x))(on_a_worker)


def test_farsides_scopes_leave_torchs_ops_alone():
    x = torch.ones(3, device="farside")
    with far.Mesh(), far.GradientTape(), far.placement_policy("explicit"):
        assert (x + 1).to("farside:1").tolist() == [2, 2, 2]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_backward_pass_after_an_optimizers_step_is_refused(workers, optimizer):
    first, second = (torch.nn.Linear(2, 2).to("farside") for _ in range(2))
    loss = second(first(torch.ones(1, 2, device="farside"))).sum()
    loss.backward(retain_graph=True)
    optimizer(second.parameters(), 1.0).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_never_grows_to_the_shape_of_its_operand(workers):
    base, wide = torch.arange(9.0).view(3, 3).to("farside"), torch.full((3, 3), 2.0, device="farside")
    column = base[:, :1]
    writes = [column.pow_, column.remainder_, column.eq_, column.atan2_, column.clamp_min_, column.add_]
    for write in [*writes, lambda y: torch.add(column, y, out=column), lambda y: torch._foreach_pow_([column], [y])]:
        with pytest.raises(RuntimeError, match=r"shape|size"):
            write(wide)
            farside.torch.synchronize()
        far.clear_error()
    assert column.shape == (3, 1) and base.flatten().tolist() == list(range(9))
    assert torch.add(column, wide, out=wide.new_empty(0)).shape == (3, 3)


def test_integers_are_promoted_to_the_clients_default_dtype(workers):
    def results(device):
        n = torch.tensor([2**24 + 1, 1], device=device)
        into = [torch.empty(2, device=device) for _ in range(3)]
        made = [n == 2.0**24, n * 1j, n / 3, n * 0.1, torch.where(n > 1, n, 0.1), n.masked_fill(n > 1, 2.5)]
        made += [torch.div(n, 3, out=into[0]), torch.bitwise_and(n, 3, out=into[1]), torch.sqrt(n, out=into[2])]
        return [(x.dtype, x.tolist()) for x in made]

    torch.set_default_dtype(torch.float64)
    try:
        assert results("farside") == results("cpu")
    finally:
        torch.set_default_dtype(torch.float32)
