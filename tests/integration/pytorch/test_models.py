"""Unchanged models give on a worker what they give on the CPU."""

import copy
import runpy
import sys

import pytest
import torch
import transformers
from support.doc_blocks import ROOT, blocks
from support.torch_checks import client_bytes, profiled
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import farside as far
import farside.torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def small_gpt(dropout=0.0):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 64, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


def language_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def train(model, device, loss_of, batches, optimizer=torch.optim.AdamW, autocast=False, **options):
    model = copy.deepcopy(model).to(device).train()
    stepper, losses = optimizer(model.parameters(), **options), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, len(batches))
    torch.manual_seed(1)
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = loss_of(model, *[x.to(device) for x in batch])
        loss.backward()
        losses += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        stepper.step()
        schedule.step()
        stepper.zero_grad()
    return torch.stack(losses).cpu(), model.cpu().state_dict()


def assert_trains_alike(model, *args, tolerance=1e-4, **options):
    (expected, weights), (losses, trained) = (train(model, device, *args, **options) for device in ("cpu", "farside"))
    assert expected[-2] < expected[0]
    assert_close(losses, expected, rtol=tolerance, atol=0)
    assert_close(trained, weights, rtol=tolerance, atol=10 * tolerance)


def ops_in(work):
    return [event["name"] for event in profiled(work)]


@pytest.mark.model
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", SMOL])
def test_generation(workers, model_folder, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(name), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(name), dtype=torch.float32)
    prompts = tokenizer(
        ["The capital of France is", "Once upon a time, in a far land,"], return_tensors="pt", padding=True
    )
    options = {"max_new_tokens": 16, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    expected = model.generate(**prompts, **options)
    tokens = model.to("farside").generate(**prompts.to("farside"), **options)
    assert tokens.device.type == "farside"
    assert tokens.tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 9, "top_p": 0.9}, {"num_beams": 3}], ids=str)
def test_sampling_and_beam_search(cpu_workers, options):
    model, found = small_gpt().eval(), []
    for device in ("cpu", "farside"):
        torch.manual_seed(2)
        with torch.inference_mode():
            prompt = torch.tensor([[5, 6, 7]], device=device)
            found.append(model.to(device).generate(prompt, max_new_tokens=8, min_new_tokens=8, **options).tolist())
    assert found[0] == found[1]


@pytest.mark.model
def test_weights_that_the_worker_read_never_pass_through_the_client(workers, model_folder):
    folder = model_folder(SMOL)
    local = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded = far.load(folder.relative_to(folder.parents[2]), device="/job:worker/task:0")
    with torch.device("farside"):
        model = transformers.AutoModelForCausalLM.from_config(local.config)
    model.load_state_dict({name: farside.torch.from_tensor(x) for name, x in loaded.items()}, strict=False)
    prompt = torch.tensor([[504, 3575, 282, 4649, 314]])
    assert model(prompt.to("farside")).logits[0, -1].argmax().item() == local(prompt).logits[0, -1].argmax().item()
    assert client_bytes(workers) < 2e6


def test_resnet_18(workers):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    assert 11.1e6 < model.num_parameters() < 11.2e6
    batches = [(torch.randn(8, 3, 64, 64), torch.randint(10, (8,)))] * 3
    assert_trains_alike(
        model, lambda model, x, y: model(x, labels=y).loss, batches, torch.optim.SGD, lr=0.01, momentum=0.9
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers(workers, kind, packed):
    def loss_of(model, x, y):
        x = nn.utils.rnn.pack_padded_sequence(x, [6, 5, 2]) if packed else x
        output = model(x)[0]
        return nn.functional.mse_loss(nn.utils.rnn.pad_packed_sequence(output)[0] if packed else output, y)

    batches = [(torch.randn(6, 3, 4), torch.rand(6, 3, 16))] * 4
    assert_trains_alike(kind(4, 8, num_layers=2, bidirectional=True), loss_of, batches, lr=0.01)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": False}], ids=str)
def test_adamw_with_clipping(workers, options):
    assert_trains_alike(small_gpt(), language_loss, [(torch.randint(64, (4, 16)),)] * 4, lr=1e-3, **options)


def test_dropout_draws_what_the_cpu_would(cpu_workers):
    assert_trains_alike(small_gpt(0.1), language_loss, [(torch.randint(64, (4, 16)),)] * 4, lr=1e-3)


def test_a_transformer_encoder(workers):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [4], [2]])
    batches = [(x, padding)] * 3
    assert_trains_alike(model, lambda m, x, pad: m(x, src_key_padding_mask=pad)[..., 0].mean() + 9, batches, lr=1e-4)
    with torch.no_grad():
        expected = model.eval()(x, src_key_padding_mask=padding)[~padding]
        actual = model.to("farside")(x.to("farside"), src_key_padding_mask=padding.to("farside"))[~padding]
    assert_close(actual.cpu(), expected)


def test_a_mixture_of_experts(workers):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=64))
    assert_trains_alike(model, language_loss, [(torch.randint(64, (2, 8)),)] * 3, lr=1e-3)


def test_autocast(cpu_workers):
    batches = [(torch.randint(64, (4, 16)),)] * 4
    assert_trains_alike(small_gpt(), language_loss, batches, autocast=True, lr=1e-3, tolerance=1e-3)
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.GroupNorm(1, 3), nn.LayerNorm(4), nn.Flatten())
    batches = [(torch.randn(4, 2, 6, 6), torch.randint(48, (4,)))] * 3
    loss_of = lambda model, x, y: nn.functional.cross_entropy(model(x), y)  # noqa: E731
    assert_trains_alike(model, loss_of, batches, autocast=True, lr=1e-2, tolerance=1e-3)


def test_autocast_with_a_scaler(workers):
    model, scaler = nn.Linear(4, 2).to("farside"), torch.amp.GradScaler("farside", init_scale=2.0**17)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model.bias.tolist()
    changed = []
    for _ in range(3):
        with torch.autocast("farside"):
            output = model(torch.ones(1, 4, device="farside"))
        assert output.dtype is torch.float16
        scaler.scale(output.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        changed.append(model.bias.tolist() != before)
    assert (changed, scaler.get_scale()) == ([False, False, True], 2.0**15)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("device", ["cpu", "farside:1"])
def test_checkpointing_repeats_dropout_and_autocast(workers, device, reentrant):
    model, gradients = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2)).to(device), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x = torch.ones(4, 8, device=device, requires_grad=True)
        with torch.autocast(x.device.type, torch.bfloat16):
            output = run(x)
        output.float().square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_a_models_own_checkpointing(cpu_workers):
    model = small_gpt(0.1)
    model.gradient_checkpointing_enable()
    assert_trains_alike(model, language_loss, [(torch.randint(64, (4, 16)),)] * 3, lr=1e-3)


def test_layers_on_two_workers(workers):
    local = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 1))
    model, x = copy.deepcopy(local), torch.randn(500, 4)
    model[0].to("farside:0"), model[2].to("farside:1")
    local(x).square().mean().backward()
    before = client_bytes(workers)
    model[2](model[:2](x.to("farside:0")).to("farside:1")).square().mean().backward()
    torch.optim.AdamW(model.parameters()).step()
    farside.torch.synchronize()
    assert client_bytes(workers) - before < 100_000
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in local.parameters()])


def test_save_pretrained(workers, tmp_path):
    model = small_gpt()
    expected = copy.deepcopy(model.state_dict())
    model.to("farside").save_pretrained(tmp_path)
    assert_close(transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), expected)


@pytest.mark.model
def test_a_pretrained_model_can_be_put_in_training_mode(workers, model_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("distilbert/distilgpt2"), use_kernels=False)
    assert model.to("farside").train().training


def test_attention_is_one_op_each_way(workers):
    q, k, v = (torch.randn(2, 2, 8, 4, device="farside", requires_grad=True) for _ in range(3))
    attend = nn.functional.scaled_dot_product_attention
    ops = ops_in(lambda: torch.autograd.grad(attend(q, k, v, is_causal=True), (q, k, v), q))
    assert ops == ["aten::scaled_dot_product_attention", "aten::scaled_dot_product_attention_backward"]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
        assert torch.autograd.grad(gradient.square().sum(), k)[0].any()


def test_adamw_takes_a_few_ops_for_all_parameters(workers):
    parameters = [nn.Parameter(torch.ones(3, device="farside")) for _ in range(76)]
    optimizer = torch.optim.AdamW(parameters)
    sum(parameters).sum().backward()
    optimizer.step()
    assert 0 < len(ops_in(optimizer.step)) <= 8


@pytest.mark.model
def test_the_example(model_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", str(model_folder("distilbert/distilgpt2"))])
    runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")
    assert "After: The key to the shed is under the third blue flowerpot" in capsys.readouterr().out


def test_the_manual(torch_workers, tmp_path):
    names = {}
    safe = torch.nn.Linear(64, 1).state_dict()
    with far.LocalCluster(2, backend="torch", data_dir=tmp_path) as cluster, far.connect(cluster):
        far.save("head", {k: far.asarray(v.numpy(), device="/task:0") for k, v in safe.items()}, format="safetensors")
        for source in blocks("pytorch.md", "python"):
            exec(source, names)
        assert_close(names["head"].weight.cpu(), safe["weight"])
