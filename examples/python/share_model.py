"""A language model that is read once, however many workers run it. Needs torch and transformers.

Start gpumemd, then run this as often as you like, also side by side:

    python share_model.py [--check]

The first run downloads distilgpt2 and gives it to the daemon. The others only attach to it.
`gpumemctl ls` shows its bundle, and `gpumemctl rm` frees that.
"""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpumemd.torch

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a model whose weights gpumemd holds.")
    parser.add_argument("--check", action="store_true", help="compare with transformers' own")
    check = parser.parse_args().check

    model = gpumemd.torch.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer("Ten workers need only", return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))
    if check:
        reference = AutoModelForCausalLM.from_pretrained(MODEL).to(model.device)
        with torch.no_grad():
            identical = model(**prompt).logits.equal(reference(**prompt).logits)
        print(f"the logits are identical to from_pretrained's: {identical}")


if __name__ == "__main__":
    main()
