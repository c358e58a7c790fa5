"""Unchanged PyTorch on Farside's device, on rgpu's and on the CPU of the client."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.job import Figure, Job
from benchmarks.pytorch import device_of
from benchmarks.runner.catalog import LANGUAGE_MODEL
from benchmarks.runner.environments import MODELS
from benchmarks.tools.timing import Loop, expect, timed

_DELAY = 0.020
_CHECKED_STEPS = 3


def _is_ours(job: Job) -> bool:
    return job.peer == "pytorch-farside"


def chain(job: Job) -> Iterator[Figure]:
    with device_of(job.peer) as device:
        step = torch.arange(4.0).to(device)

        def run(count: int) -> list[float]:
            x = torch.zeros(4, device=device)
            for _ in range(count):
                x = x + step
            return x.cpu().tolist()

        loop = Loop(run, lambda count, result: expect(result, [0, count, 2 * count, 3 * count], "the chain's sum"))
        count = loop.count_for(job.seconds)
        rates = [loop.rate(count) for _ in range(job.repeats)]
        yield Figure("torch chain", "ops/s", rates, at_least=50_000 if _is_ours(job) else None)


def tokens(job: Job) -> Iterator[Figure]:
    import transformers

    slow = job.peer == "pytorch-rgpu"  # The whole job would take it over ten minutes.
    count, options = job.size(8 if slow else 64, 4), {"cache_dir": MODELS, "local_files_only": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, **options)
    prompt = tokenizer("Once upon a time, in a town by the sea,", return_tensors="pt")

    def generate(device: str) -> list[int]:
        inputs = {name: tensor.to(device) for name, tensor in prompt.items()}
        return model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)[0].cpu().tolist()

    expected = generate("cpu")
    with device_of(job.peer) as device:
        model.to(device)
        rates = []
        for _ in range(2 if slow else 1 + job.repeats):
            seconds, result = timed(generate, device)
            expect(result, expected, "the tokens")
            rates.append(count / seconds)
        yield Figure("torch tokens", "tokens/s", rates[1:], f"the first run made {rates[0]:.3g} tokens/s")


def _training(device: str) -> Loop:
    """Each step uploads a batch. The losses are read at the end, and the first few must be the CPU's."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(2)]
    initial = nn.Sequential(nn.Embedding(256, 128), *layers, nn.Linear(128, 256))
    batches = torch.randint(256, (16, 8, 32))

    def train(device: str, count: int) -> list[float]:
        model, losses = copy.deepcopy(initial).to(device), []
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(count):
            batch = batches[step % len(batches)].to(device)
            loss = nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        next(model.parameters()).sum().item()  # which waits for the last update
        return torch.stack(losses[:_CHECKED_STEPS]).cpu().tolist()

    expected = train("cpu", _CHECKED_STEPS)
    return Loop(functools.partial(train, device), lambda count, x: expect(x, expected[:count], "the losses", 1e-3))


def _rates(job: Job, device: str) -> list[float]:
    loop = _training(device)
    count = loop.count_for(3 * job.seconds)
    return [loop.rate(count) for _ in range(job.size(3, 1))]


def training(job: Job) -> Iterator[Figure]:
    with device_of(job.peer) as device:
        yield Figure("torch training", "steps/s", _rates(job, device))


def delay(job: Job) -> Iterator[Figure]:
    with device_of(job.peer, _DELAY) as device:
        one = torch.ones(1, device=device)
        if (trip := min(timed(one.item)[0] for _ in range(3))) < 2 * _DELAY:
            raise AssertionError(f"the proxy does not delay: a round trip took {trip:.4f} s")
        yield Figure("torch training, delayed", "steps/s", _rates(job, device))
