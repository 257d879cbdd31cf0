"""A language model that is read once, however many workers run it. Needs torch and transformers.

Start gpumemd, then run this as often as you like, also side by side:

    python share_model.py [--check]

The first run downloads distilgpt2 and loads it into the daemon. The others only attach to it.
`gpumemctl rm distilbert/distilgpt2` frees it.
"""

from __future__ import annotations

import argparse

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gpumemd
import gpumemd.torch

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a model whose weights gpumemd holds.")
    parser.add_argument("--check", action="store_true", help="compare with from_pretrained")
    check = parser.parse_args().check
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])

    with gpumemd.connect() as client:
        # A daemon with the cache as a --model-root needs no upload, and reads much faster.
        bundle = client.open_or_build(MODEL, lambda: client.load(MODEL, folder, upload=True))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        gpumemd.torch.attach(model, bundle)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("Ten workers need only", return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))
    if check:
        reference = AutoModelForCausalLM.from_pretrained(folder).to(model.device)
        with torch.no_grad():
            identical = model(**prompt).logits.equal(reference(**prompt).logits)
        print(f"the logits are identical to from_pretrained's: {identical}")


if __name__ == "__main__":
    main()
