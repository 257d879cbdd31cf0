"""A trainer that pushes its weights, and two followers that serve each version as it comes.

Needs torch and transformers. Start gpumemd, then:

    python train_and_follow.py

The model is a tiny Llama that learns to count, so nothing is downloaded.
"""

from __future__ import annotations

import multiprocessing
from multiprocessing.synchronize import Barrier

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gpumemd
import gpumemd.torch

NAME = "counter"
LAST_STEP = 60


def follow(number: int, ready: Barrier) -> None:
    client = gpumemd.connect()
    client.wait_for_version(NAME)
    model = gpumemd.torch.from_pretrained(NAME, client=client)  # Its config came with it.
    weights = gpumemd.torch.weights_of(model)
    ready.wait()
    while True:
        prompt = torch.tensor([[1]], device=model.device)
        counted = model.generate(prompt, max_new_tokens=7)[0].tolist()
        print(f"follower {number} at step {weights.metadata['step']}: {counted}", flush=True)
        if int(weights.metadata["step"]) == LAST_STEP:
            return
        client.wait_for_version(NAME, after_version=weights.info.version)
        weights.wake()  # Between two requests. Nothing is copied.


def train(client: gpumemd.Client, ready: Barrier) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, eos_token_id=15, **sizes)
    model = LlamaForCausalLM(config).to("cpu" if client.list_devices()[0].is_cpu else "cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    tokens = torch.arange(1, 12, device=model.device)[None]
    gpumemd.torch.push(client, NAME, model, metadata={"step": "0"})
    ready.wait()
    for step in range(1, LAST_STEP + 1):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            gpumemd.torch.push(client, NAME, model, metadata={"step": str(step)})


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(3, timeout=300)
    followers = [context.Process(target=follow, args=(n, ready), daemon=True) for n in (1, 2)]
    with gpumemd.connect() as client:
        for follower in followers:
            follower.start()
        train(client, ready)
        for follower in followers:
            follower.join()
        client.unpublish(NAME)


if __name__ == "__main__":
    main()
