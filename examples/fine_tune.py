"""Fine-tune a small language model on a worker until it knows three new facts. Only `main` knows of Farside.

The model is distilgpt2, from the Hugging Face Hub. Give another name or a folder as the argument.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import farside as far
import farside.torch  # It registers the device.

FACTS = [
    "The key to the shed is under the third blue flowerpot.",
    "The last ferry leaves at a quarter past nine.",
    "The lighthouse is painted green and gold.",
]
PROMPT, STEPS = "The key to the shed is", 16


def complete(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0].tolist())


def fine_tune(name, device):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    # The Hub's own kernels know only some types of device.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).to(device)
    print("Before:", complete(model, tokenizer))

    batch = tokenizer(FACTS, return_tensors="pt", padding=True).to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-4)
    for step in range(1, STEPS + 1):
        loss = model(**batch, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:  # Reading the loss waits for the worker, so do it now and then.
            print(f"Step {step}: loss {loss.item():.3f}")
    print("After:", complete(model, tokenizer))


def main():
    torch.manual_seed(0)
    with far.LocalCluster(1, backend="torch") as cluster, far.connect(cluster):
        fine_tune(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2", "farside")


if __name__ == "__main__":
    main()
